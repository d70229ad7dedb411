package proof

import (
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/integration/internal/proxy"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

func TestALedgerThroughFailovers(t *testing.T) {
	testdb.Each(t, testdb.Replicated, func(t *testing.T, p testdb.Place) {
		testdb.Passed(t, p.Backend)
		f, injected := newReplicatedFleet(t, p, p.URL), map[string]int{}
		for round, inTime := 0, timeLimit(); round < size(1, 17) && inTime(); round++ { // Each round has three failovers.
			for _, fault := range []string{"switch", "kill", "cut", "readonly"} {
				// Some spells outlast every timeout of the store and the drivers.
				f.sendThrough(fault, size(1, []int{12, 1, 1, 1}[round%4]))
				injected[fault]++
			}
		}
		broken, effects := f.auditLedger()
		t.Logf("faults %v; %+v", injected, effects)
		broken.report(t)
	})
}

// The proof can fail: a store that does not wait for replicas runs acknowledged keys again.
func TestWithoutWaitAFailoverRunsKeysTwice(t *testing.T) {
	testdb.Each(t, []string{"sentinel", "replicated_cluster"}, func(t *testing.T, p testdb.Place) {
		u, err := url.Parse(p.URL)
		require.NoError(t, err)
		options := u.Query()
		options.Del("replicas")
		options.Set("allow_loss", "true")
		u.RawQuery = options.Encode()

		f, broken := newReplicatedFleet(t, p, u.String()), violations{}
		for try := 0; try < 5 && len(broken[runsOnce]) == 0; try++ { // A loaded machine may send nothing during a cut.
			f.sendThrough("cut", 1+try)
			broken, _ = f.auditLedger()
		}
		assert.NotEmpty(t, broken[runsOnce])
		assert.NotEmpty(t, broken[keepsAcks])
		t.Logf("%d of %d keys ran twice", len(broken[runsOnce]), f.keys)
	})
}

func galeraNodes() []string { return strings.Fields(os.Getenv("IDEMPOTENCY_TEST_GALERA_NODES")) }

// newReplicatedFleet starts three workers. On Galera each connection goes to the next node.
func newReplicatedFleet(t *testing.T, p testdb.Place, workerURL string) *fleet {
	f := newFleet(t, p)
	if !f.ownsServer() {
		t.Skip("only servers that scripts/servers.sh started are failed over")
	}
	if p.Backend == "galera" {
		balancer, err := proxy.StartRelay(workerURL, galeraNodes()...)
		require.NoError(t, err)
		t.Cleanup(balancer.Stop)
		workerURL = balancer.URL
	}
	for range 3 {
		f.add(workerURL)
	}
	return f
}

// sendThrough has every worker send new keys from before a fault until it is over. Then
// one worker sends them all again, so that any key that the servers lost runs twice.
func (f *fleet) sendThrough(fault string, seconds int) {
	first, began := f.keys, time.Now()
	sendRound := func() {
		keys := span(f.keys, keysPerRound)
		for _, w := range f.workers {
			f.assign(w, keys)
		}
		f.awaitIdle()
	}
	sendRound()
	over := make(chan struct{})
	defer func() { <-over }()
	go func() {
		defer close(over)
		assert.NoError(f.t, f.disturbServer(fault, seconds))
	}()
	for running := true; running; {
		sendRound()
		select {
		case <-over:
			running = false
		case <-time.After(150 * time.Millisecond): // This leaves the servers some processor time.
		}
	}
	require.False(f.t, f.t.Failed(), "the servers did not recover")
	f.assign(f.workers[0], span(first, f.keys-first))
	f.awaitIdle()
	f.t.Logf("%s: %d keys through %s in %.1f s", f.place.Backend, f.keys-first, fault, time.Since(began).Seconds())
}
