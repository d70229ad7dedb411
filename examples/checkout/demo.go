package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/stripe/stripe-go/v87"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

// runDemo kills the service between the provider's charge and the record of it. It then shows
// a declined payment, one that a webhook confirms, and one that times out.
func runDemo(ctx context.Context, out io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	d, err := newDemo(ctx)
	if err != nil {
		return err
	}
	defer d.close()

	if err := d.startService(ctx, time.Hour, "/v1/payment_intents"); err != nil {
		return err
	}
	fmt.Fprintln(out, "a purchase gets:", d.sendPurchase(ctx, "cart-1", "pm_card_visa"))
	fmt.Fprintln(out, "killed in mid-payment:", d.formatState())
	if err := d.startService(ctx, time.Hour, ""); err != nil {
		return err
	}
	fmt.Fprintln(out, "restarted, with no retry:", d.waitForFinalState(ctx))
	fmt.Fprintln(out, "a late retry gets:", d.sendPurchase(ctx, "cart-1", "pm_card_visa"))
	fmt.Fprintln(out, "a declined card gets:", d.sendPurchase(ctx, "cart-2", declinedCard))
	fmt.Fprintln(out, "a card with 3-D Secure gets:", d.sendPurchase(ctx, "cart-3", pendingCard))

	if err := d.startService(ctx, time.Second, ""); err != nil {
		return err
	}
	fmt.Fprintln(out, "after another kill, its webhook gets:", d.sendWebhook(ctx, d.provider.confirmIntent("pi_2"), webhookSecret))
	fmt.Fprintln(out, "a payment that is never confirmed gets:", d.sendPurchase(ctx, "cart-4", pendingCard))
	fmt.Fprintln(out, "after its timeout:", d.waitForFinalState(ctx))
	return errors.Join(d.process.Process.Signal(syscall.SIGTERM), d.process.Wait())
}

// demo runs the service as a child process, so that it can be killed.
type demo struct {
	dir      string
	db       *gorm.DB
	store    *idempotency.Store
	provider *fakeProvider
	server   *httptest.Server
	url      string

	mu       sync.Mutex
	process  *exec.Cmd
	killPath string        // The process is killed when the provider has processed a request for this path.
	killed   chan struct{} // It receives a value after that kill.
}

func newDemo(ctx context.Context) (*demo, error) {
	dir, err := os.MkdirTemp("", "checkout")
	if err != nil {
		return nil, err
	}
	d := &demo{dir: dir, killed: make(chan struct{}, 1)}
	d.provider = newFakeProvider(func(path string) {
		d.mu.Lock()
		defer d.mu.Unlock()
		if path == d.killPath {
			d.killPath = ""
			d.killService()
			d.killed <- struct{}{}
		}
	})
	d.server = httptest.NewServer(d.provider)
	d.db, err = openDatabase(filepath.Join(dir, "checkout.db"))
	if err == nil {
		d.store, err = idempotency.Open(ctx, d.db, nil)
	}
	if err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

func (d *demo) killService() {
	if d.process != nil {
		_, _ = d.process.Process.Kill(), d.process.Wait() // Both fail if it has already exited.
	}
}

func (d *demo) close() {
	d.killService()
	d.server.Close()
	_ = os.RemoveAll(d.dir)
}

// startService kills the service if it is running, and starts it again.
func (d *demo) startService(ctx context.Context, confirmTimeout time.Duration, killPath string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	process := exec.CommandContext(ctx, self, "-provider", d.server.URL, //nolint:gosec // It runs itself.
		"-db", filepath.Join(d.dir, "checkout.db"), "-confirm-timeout", confirmTimeout.String())
	process.Stderr = os.Stderr
	stdout, err := process.StdoutPipe()
	if err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.killService()
	if err := process.Start(); err != nil {
		return err
	}
	d.process, d.killPath = process, killPath
	line, err := bufio.NewReader(stdout).ReadString('\n')
	d.url = strings.TrimSpace(line)
	return err
}

// sendPurchase sends Ann's purchase, and returns the status and body of the response.
func (d *demo) sendPurchase(ctx context.Context, key, card string) string {
	return d.sendRequest(ctx, "/checkout", []byte(`{"cents":500,"payment_method":"`+card+`"}`), func(r *http.Request) {
		r.SetBasicAuth("ann", "")
		r.Header.Set("Idempotency-Key", key)
	})
}

// sendWebhook sends event with a signature made from secret, and returns the status and body of the response.
func (d *demo) sendWebhook(ctx context.Context, event []byte, secret string) string {
	signed := stripe.GenerateTestSignedPayload(&stripe.UnsignedPayload{Payload: event, Secret: secret})
	return d.sendRequest(ctx, "/webhook", event, func(r *http.Request) { r.Header.Set("Stripe-Signature", signed.Header) })
}

func (d *demo) sendRequest(ctx context.Context, path string, body []byte, setHeaders func(*http.Request)) string {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, d.url+path, bytes.NewReader(body))
	if err != nil {
		return err.Error()
	}
	setHeaders(request)
	response, err := httpClient.Do(request)
	if err != nil {
		return "no response"
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return strings.TrimSpace(fmt.Sprint(response.StatusCode, " ", string(text)))
}

// waitForFinalState waits until every flow has finished, and returns formatState.
func (d *demo) waitForFinalState(ctx context.Context) string {
	// Stats is not a snapshot: it can see a checkout finish, and miss the flow that it started.
	// A second call sees that flow.
	for wasIdle := false; ; time.Sleep(100 * time.Millisecond) {
		counts, err := d.store.Stats(ctx)
		if err != nil {
			return err.Error()
		}
		isIdle := counts[idempotency.StatusRunning]+counts[idempotency.StatusWaiting] == 0
		if isIdle && wasIdle {
			return d.formatState()
		}
		wasIdle = isIdle
	}
}

// formatState describes the shop's orders and what the provider has done.
func (d *demo) formatState() string {
	var statuses []string
	if err := d.db.Model(&Order{}).Order("id").Pluck("status", &statuses).Error; err != nil {
		return err.Error()
	}
	return fmt.Sprintf("orders %v, %s", statuses, d.provider.formatCounts())
}
