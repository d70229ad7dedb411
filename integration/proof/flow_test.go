package proof

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/proxy"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

// points are the places in the checkout at which a fault can be aimed.
var points = []string{"start", "in-order", "ordered", "before-charge", "after-charge", "charged", "in-record", "recorded"}

// checkout writes an order, charges for it, and records the charge.
func (a *application) checkout(ctx context.Context, n int, provider string) (string, error) {
	insert := func(kind, detail string) (string, error) {
		return idempotency.StepTx(ctx, kind, func(_ context.Context, tx *gorm.DB) (string, error) {
			row := entry{Nonce: rand.Text(), N: n, Kind: kind, Detail: detail}
			err := tx.Table(a.table + "_ledger").Create(&row).Error
			a.reach("in-" + kind)
			return row.Nonce, err
		})
	}
	fmt.Println("ran", n, idempotency.Attempt(ctx))
	a.reach("start")
	order, err := insert("order", "")
	if err != nil {
		return "", err
	}
	a.reach("ordered")
	charge, err := idempotency.Step(ctx, "charge", func(ctx context.Context, key string) (string, error) {
		a.reach("before-charge")
		defer a.reach("after-charge")
		return post(ctx, fmt.Sprintf("%s?n=%d&key=%s", provider, n, key))
	})
	if err != nil {
		return "", err
	}
	a.reach("charged")
	_, err = insert("record", order+"/"+charge)
	a.reach("recorded")
	return order + "/" + charge, err
}

func post(ctx context.Context, url string) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, nil)
	if err != nil {
		return "", err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return "", errors.New(response.Status)
	}
	body, err := io.ReadAll(response.Body)
	return string(body), err
}

// startFlows starts a worker's recoverer, and returns what the worker does with a key: it
// calls the flow once, and never again whatever the answer.
func (a *application) startFlows(ctx context.Context, provider string) func(context.Context, int) {
	if strings.HasSuffix(provider, outboxPath) {
		return a.startOutbox(ctx, provider)
	}
	flow := idempotency.NewFlow("checkout", func(ctx context.Context, n int) (string, error) { return a.checkout(ctx, n, provider) })
	go func() { fmt.Println("failed to recover:", a.store.Recover(ctx, flow)) }()
	return func(ctx context.Context, key int) {
		fmt.Println("sent", key)
		if got, _ := flow.Do(ctx, a.store, strconv.Itoa(key), key); got.Stored {
			fmt.Println("acked", key, 0, got.Value)
		}
	}
}

// provider is a payment service that makes one charge for each idempotency key.
type provider struct {
	mu      sync.Mutex
	byKey   map[string]string
	charges map[int][]string // The key is the order's number.
	repeats int
}

func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	key := r.FormValue("key")
	if charge, known := p.byKey[key]; known {
		p.repeats++
		fmt.Fprint(w, charge)
		return
	}
	n, _ := strconv.Atoi(r.FormValue("n"))
	p.byKey[key] = rand.Text()
	p.charges[n] = append(p.charges[n], p.byKey[key])
	if n%50 == 0 {
		w.WriteHeader(http.StatusInternalServerError) // It fails although it has charged.
	}
	fmt.Fprint(w, p.byKey[key])
}

// flowFault is a fault, and the point at which a flow waits until it has been injected.
type flowFault struct{ kind, point string }

// flowFaults lists each kind of fault at each point where it applies.
func flowFaults(f *fleet) (faults []flowFault) {
	for _, point := range points {
		faults = append(faults, flowFault{"kill", point}, flowFault{"pause", point})
	}
	if slices.Contains(proxy.SeesCommits, f.place.Backend) {
		for _, point := range []string{"in-order", "in-record"} {
			faults = append(faults, flowFault{"lost commit reply", point}, flowFault{"late commit", point}, flowFault{"kill in commit", point})
		}
	}
	return faults
}

// Each key is sent once, by one of three workers. All three recover what a fault interrupts.
func TestFlowsUnderFaults(t *testing.T) {
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		payments := &provider{byKey: map[string]string{}, charges: map[int][]string{}}
		server := httptest.NewServer(payments)
		t.Cleanup(server.Close)
		f := newFleet(t, p)
		f.provider = server.URL
		faults := flowFaults(f)
		injected := f.injectFlowFaults(faults, size(len(faults)+1, 1000), size(0, 20_000))
		broken, effects := f.auditFlows(payments)
		t.Logf("faults %v; %+v", injected, effects)
		broken.report(t)
		require.Positive(t, effects.Recovered)
		require.Positive(t, effects.RepeatedCharges)
	})
}

// injectFlowFaults adds three workers and injects the faults in turn, until both minimums are
// reached. It returns the number of faults of each kind.
func (f *fleet) injectFlowFaults(faults []flowFault, minFaultCount, minKeyCount int) map[string]int {
	start := func(url string) (*proxy.Relay, error) { return proxy.StartRelay(url) }
	relays := addThreeBehind(f, start, func(r *proxy.Relay) string { return r.URL })

	injected, inTime := map[string]int{}, timeLimit()
	for round := 0; (round < minFaultCount || f.keys < minKeyCount) && inTime(); round++ {
		fault, victim := faults[round%len(faults)], f.workers[f.random.IntN(len(f.workers))]
		if round%49 == len(faults) && f.ownsServer() {
			fault = flowFault{"restart", faults[f.random.IntN(len(faults))].point}
		}
		victim.tell("trap", fault.point)
		for deadline := time.Now().Add(2 * time.Minute); !victim.trapped; f.next() {
			require.True(f.t, time.Now().Before(deadline), "no flow reached %s", fault.point)
			if f.allIdle() {
				for _, w := range f.workers {
					f.assign(w, span(f.keys, 7))
				}
			}
		}
		f.injectIntoFlow(fault.kind, victim, relays[victim])
		injected[fault.kind]++
		logProgress(f.t, round)
		f.awaitIdle()
	}
	return injected
}

// injectIntoFlow strikes a worker in which a flow is trapped, and lets that flow go on.
func (f *fleet) injectIntoFlow(kind string, w *worker, relay *proxy.Relay) {
	w.trapped = false
	switch kind {
	case "kill":
		f.kill(w)
	case "pause":
		f.pause(w, lease*3/2)
		w.tell("proceed")
	case "restart":
		require.NoError(f.t, f.disturbServer(kind, 0))
		w.tell("proceed")
	default:
		f.injectIntoCommit(kind, w, relay)
	}
}

// injectIntoCommit strikes while a worker's next COMMIT is on its way to the server.
func (f *fleet) injectIntoCommit(kind string, w *worker, relay *proxy.Relay) {
	held, release := make(chan struct{}), make(chan struct{})
	relay.OnNextCommit(func() (loseReply bool) {
		close(held)
		<-release
		return kind == "lost commit reply"
	})
	w.tell("proceed")
	for waiting, deadline := true, time.Now().Add(2*time.Minute); waiting; {
		require.True(f.t, time.Now().Before(deadline), "no COMMIT was sent")
		select {
		case <-held:
			waiting = false
		case r := <-f.reports:
			f.note(r)
		case <-time.After(time.Second):
			if w.idle { // The trapped step failed, so another has to commit.
				f.assign(w, span(f.keys, 1))
			}
		}
	}
	switch kind {
	case "kill in commit":
		f.kill(w)
	case "late commit":
		// The recoverers read the old journal and wait for the row's lock. The commit then
		// lands with a lease that has already lapsed, and its holder cannot renew it.
		require.NoError(f.t, w.Process.Signal(syscall.SIGSTOP))
		time.Sleep(lease * 3 / 2)
		defer f.pause(w, lease/3)
	}
	close(release)
}

// The guarantees that the audit of flows checks, besides keepsAcks.
const (
	finishes     = "every flow that began finishes"
	ordersOnce   = "each StepTx commits once"
	chargesOnce  = "the provider charges once"
	stepsAgree   = "the result and the recorded charge name the real order and charge"
	leavesNoMark = "a flow that has no record has had no effect"
)

// flowEffects says how often the faults mattered.
type flowEffects struct{ Flows, NeverBegan, Recovered, RepeatedCharges int }

// waitForFlows waits until no flow is unfinished, and processes the remaining reports.
func (f *fleet) waitForFlows() {
	s, _ := f.place.Store(f.t, idempotency.Options{})
	assert.Eventually(f.t, func() bool {
		backlog, err := s.Backlog(f.t.Context())
		return err == nil && backlog.UnfinishedFlows == 0
	}, 2*time.Minute, lease, "the recoverers did not finish")
	for len(f.reports) > 0 {
		f.next()
	}
}

func (f *fleet) auditFlows(payments *provider) (violations, flowEffects) {
	f.waitForFlows()
	s, _, rows := f.results()
	payments.mu.Lock()
	defer payments.mu.Unlock()
	broken, effects := violations{}, flowEffects{RepeatedCharges: payments.repeats}
	for key := range f.keys {
		record, err := s.Scope("checkout").Get(f.t.Context(), strconv.Itoa(key))
		stored, charges := strings.Trim(string(record.Result), `"`), payments.charges[key]
		check := func(holds bool, guarantee string) bool {
			broken.check(holds, guarantee, key, "rows", rows[key], "charges", charges, "acknowledged", f.acks[key], "stored", record.Status, stored, record.Cause)
			return holds
		}
		if errors.Is(err, idempotency.ErrNotFound) { // The fault came before its first step was recorded.
			check(len(f.acks[key])+len(rows[key])+len(charges) == 0, leavesNoMark)
			effects.NeverBegan++
			continue
		}
		require.NoError(f.t, err)
		effects.Flows++
		if record.Attempt > 1 {
			effects.Recovered++
		}
		for _, acked := range f.acks[key] {
			check(acked == stored, keepsAcks)
		}
		if check(record.Status == idempotency.StatusDone, finishes) &&
			check(len(rows[key]) == 2 && rows[key][0].Kind == "order" && rows[key][1].Kind == "record", ordersOnce) &&
			check(len(charges) == 1, chargesOnce) {
			want := rows[key][0].Nonce + "/" + charges[0]
			check(stored == want && rows[key][1].Detail == want, stepsAgree)
		}
	}
	return broken, effects
}
