package main

import (
	"bufio"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency/examples/internal/dburl"
)

// TestMain lets the test binary be the service.
func TestMain(m *testing.M) {
	if os.Getenv("PAYMENTS_SERVE") != "" {
		main()
		return
	}
	m.Run()
}

type process struct {
	*exec.Cmd
	log *bufio.Scanner
	url string
}

func start(t *testing.T, db, delay string) *process {
	p := &process{Cmd: exec.CommandContext(t.Context(), os.Args[0], "-addr", "127.0.0.1:0", "-db", db, "-delay", delay)}
	p.Env = append(os.Environ(), "PAYMENTS_SERVE=1")
	log, err := p.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, p.Start())
	t.Cleanup(func() { _ = p.Wait() })
	p.log = bufio.NewScanner(log)
	p.url = p.waitForLog(t, "listening on ") + "/payments"
	return p
}

// waitForLog returns what follows phrase in the log.
func (p *process) waitForLog(t *testing.T, phrase string) string {
	for p.log.Scan() {
		if _, rest, ok := strings.Cut(p.log.Text(), phrase); ok {
			return rest
		}
	}
	require.FailNow(t, "the service ended without logging", phrase)
	return ""
}

// send returns the status, whether it was replayed, and the body; or "failed".
func (p *process) send(t *testing.T, method, key string) string {
	r, _ := http.NewRequestWithContext(t.Context(), method, p.url, strings.NewReader(`{"cents":500}`))
	r.SetBasicAuth("shop", "")
	r.Header.Set("Idempotency-Key", key)
	response, err := http.DefaultClient.Do(r)
	if err != nil {
		return "failed"
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return strings.Join(strings.Fields(response.Status[:4]+response.Header.Get("Idempotent-Replayed")+" "+string(body)), " ")
}

// interrupt sends a payment, signals the process before its commit, and returns the response.
func (p *process) interrupt(t *testing.T, key string, signal os.Signal) string {
	response := make(chan string, 1)
	go func() { response <- p.send(t, http.MethodPost, key) }()
	p.waitForLog(t, "waiting for its commit")
	require.NoError(t, p.Process.Signal(signal))
	return <-response
}

func TestPayments_KilledPaymentIsRecordedOnce(t *testing.T) {
	const payment = `{"id":1,"account":"shop","cents":500}`
	db := "sqlite:" + filepath.Join(t.TempDir(), "payments.db")
	assert.Equal(t, "failed", start(t, db, "1h").interrupt(t, "order-42", os.Kill))

	graceful := start(t, db, "300ms")
	assert.Equal(t, "201 "+payment, graceful.interrupt(t, "order-42", syscall.SIGTERM))
	require.NoError(t, graceful.Wait())

	last := start(t, db, "0")
	assert.Equal(t, "201 true "+payment, last.send(t, http.MethodPost, "order-42"))
	assert.Equal(t, "200 ["+payment+"]", last.send(t, http.MethodGet, ""))

	dialector, err := dburl.Dialector(db)
	require.NoError(t, err)
	ledger, err := gorm.Open(dialector)
	require.NoError(t, err)
	var cents []int64
	require.NoError(t, ledger.Model(&LedgerEntry{}).Order("id").Pluck("cents", &cents).Error)
	assert.Equal(t, []int64{-500, 500}, cents)
}
