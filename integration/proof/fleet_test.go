package proof

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

// entry is a row of the ledger. Nothing but the store keeps it from being written twice.
type entry struct {
	Nonce  string `gorm:"primaryKey;size:40"`
	N      int
	Kind   string `gorm:"size:10"`
	Detail string `gorm:"size:100"`
}

// run is one execution of a key's work.
type run struct {
	Attempt int
	Nonce   string
	Drained bool // Its process lived until Drain had returned.
}

// worker is a process that runs runWorker. It is started again whenever it is killed.
type worker struct {
	*exec.Cmd
	url, log string
	in       io.Writer

	keys          []int  // These are the keys that it was last given.
	runs          []*run // These are its runs since it last drained.
	idle, trapped bool
}

// report is a line from a worker, or "killed" when it has ended.
type report struct {
	from *worker
	line string
}

// fleet is the worker processes of one test, and what they have reported.
type fleet struct {
	t        *testing.T
	place    testdb.Place
	provider string // This is the provider's URL, if the workers run flows.
	random   *rand.Rand
	workers  []*worker
	reports  chan report

	keys   int // Every key below this has been assigned.
	sent   map[int]bool
	runs   map[int][]*run
	acks   map[int][]string
	killed map[int]bool // These are the keys that a worker had when it was killed.
}

// newFleet creates the tables, and returns a fleet with no workers yet.
func newFleet(t *testing.T, p testdb.Place) *fleet {
	if _, b := p.Store(t, idempotency.Options{}); b.DB != nil {
		ledger := p
		ledger.Name += "_ledger"
		require.NoError(t, b.DB.Table(ledger.Name).AutoMigrate(&entry{}))
		t.Cleanup(func() { assert.NoError(t, ledger.Remove(context.Background())) })
	}
	return &fleet{
		t: t, place: p, random: rand.New(rand.NewPCG(*seed, 0)), reports: make(chan report, 100_000),
		sent: map[int]bool{}, runs: map[int][]*run{}, acks: map[int][]string{}, killed: map[int]bool{},
	}
}

// add starts a worker that connects to url.
func (f *fleet) add(url string) *worker {
	if f.ownsServer() {
		url = strings.Replace(url, "mysql://root@", "mysql://app@", 1) // MariaDB lets root write when it is read-only.
	}
	w := &worker{url: url, log: filepath.Join(f.t.TempDir(), "log"), idle: true}
	f.workers = append(f.workers, w)
	f.start(w)
	f.t.Cleanup(func() {
		if log, _ := os.ReadFile(w.log); f.t.Failed() {
			f.t.Logf("a worker's log ends with:\n%s", log[max(0, len(log)-2000):])
		}
	})
	return w
}

// addThreeBehind adds three workers, and returns the proxy through which each reaches the
// server. On SQLite they have none.
func addThreeBehind[P interface{ Stop() }](f *fleet, start func(url string) (P, error), urlOf func(P) string) map[*worker]P {
	proxies := map[*worker]P{}
	for range 3 {
		if f.place.Backend == "sqlite" {
			f.add(f.place.URL)
			continue
		}
		link, err := start(f.place.URL)
		require.NoError(f.t, err)
		f.t.Cleanup(link.Stop)
		proxies[f.add(urlOf(link))] = link
	}
	return proxies
}

func (f *fleet) start(w *worker) {
	cmd := exec.CommandContext(f.t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), "WORKER_URL="+w.url, "WORKER_TABLE="+f.place.Name, "WORKER_PROVIDER="+f.provider,
		"GORACE=halt_on_error=1", "GOMAXPROCS=1") // A dozen workers share the machine with the servers.
	in, err := cmd.StdinPipe()
	require.NoError(f.t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(f.t, err)
	log, err := os.OpenFile(w.log, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	require.NoError(f.t, err)
	defer log.Close()
	cmd.Stderr = log
	require.NoError(f.t, cmd.Start())
	w.Cmd, w.in, w.runs, w.trapped = cmd, in, nil, false
	go func() {
		for lines := bufio.NewScanner(out); lines.Scan(); {
			f.reports <- report{w, lines.Text()}
		}
		if _ = cmd.Wait(); cmd.ProcessState.Exited() {
			f.reports <- report{w, "a worker exited by itself"}
		}
		f.reports <- report{w, "killed"}
	}()
}

// tell sends a worker a command. An error means that it was killed, which note deals with.
func (w *worker) tell(words ...any) { _, _ = fmt.Fprintln(w.in, words...) }

// assign gives an idle worker keys, in a random order. It leaves out the flows that were sent.
func (f *fleet) assign(w *worker, keys []int) {
	w.keys, w.idle, f.keys = keys, false, max(f.keys, slices.Max(keys)+1)
	command := []any{"keys"}
	for _, i := range f.random.Perm(len(keys)) {
		if !f.sent[keys[i]] {
			command = append(command, keys[i])
		}
	}
	w.tell(command...)
}

// span returns n keys, of which the first is from.
func span(from, n int) []int {
	keys := make([]int, n)
	for i := range keys {
		keys[i] = from + i
	}
	return keys
}

// next waits for a report and notes it.
func (f *fleet) next() *worker {
	select {
	case r := <-f.reports:
		return f.note(r)
	case <-time.After(2 * time.Minute):
		require.FailNow(f.t, "the workers are stuck")
		return nil
	}
}

// note takes in a report, and returns its worker if it says that work has begun.
func (f *fleet) note(r report) *worker {
	var kind, text string
	var key, attempt int
	_, _ = fmt.Sscan(r.line, &kind, &key, &attempt, &text)
	switch w := r.from; kind {
	case "sent":
		f.sent[key] = true
	case "ran":
		began := &run{Attempt: attempt, Nonce: text}
		f.runs[key], w.runs = append(f.runs[key], began), append(w.runs, began)
		return w
	case "acked":
		f.acks[key] = append(f.acks[key], text)
	case "trapped":
		w.trapped = true
	case "idle":
		for _, r := range w.runs {
			r.Drained = true
		}
		w.idle, w.runs = true, nil
	case "killed":
		for _, key := range w.keys {
			f.killed[key] = true
		}
		f.start(w)
		f.assign(w, w.keys)
	default:
		require.FailNow(f.t, r.line)
	}
	return nil
}

func (f *fleet) allIdle() bool {
	return !slices.ContainsFunc(f.workers, func(w *worker) bool { return !w.idle })
}

func (f *fleet) awaitIdle() {
	for !f.allIdle() {
		f.next()
	}
}

// kill kills a worker, and waits until its successor has been started.
func (f *fleet) kill(w *worker) {
	killed := w.Cmd
	require.NoError(f.t, w.Process.Kill())
	for w.Cmd == killed {
		f.next()
	}
}

// pause stops a worker for a while.
func (f *fleet) pause(w *worker, d time.Duration) {
	require.NoError(f.t, w.Process.Signal(syscall.SIGSTOP))
	time.Sleep(d)
	require.NoError(f.t, w.Process.Signal(syscall.SIGCONT))
}

// ownsServer reports whether scripts/servers.sh started the server. No other may be disturbed.
func (f *fleet) ownsServer() bool {
	_, err := os.Stat(filepath.Join(os.Getenv("IDEMPOTENCY_TEST_SERVERS"), f.place.Backend+".started"))
	return err == nil
}

// disturbServer injects one of the faults of scripts/servers.sh, and returns when it is over.
// It is not cancelled with the test, because that would leave the server broken.
func (f *fleet) disturbServer(fault string, seconds int) error {
	out, err := exec.Command("../../scripts/servers.sh", fault, f.place.Backend, fmt.Sprint(seconds)).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%s: %w\n%s", fault, err, out)
	}
	return nil
}

// results opens the database for an audit, and returns the ledger's rows by key.
func (f *fleet) results() (*idempotency.Store, *backend.Backend, map[int][]entry) {
	p := f.place
	if p.Backend == "galera" {
		p = p.With("wsrep_sync_wait=1") // This reads what the other nodes have committed.
	}
	s, b := p.Store(f.t, idempotency.Options{})
	rows := map[int][]entry{}
	if b.DB != nil {
		var entries []entry
		require.NoError(f.t, b.DB.Table(p.Name+"_ledger").Order("kind").Find(&entries).Error)
		for _, e := range entries {
			rows[e.N] = append(rows[e.N], e)
		}
	}
	return s, b, rows
}

// violations lists the keys that broke each guarantee.
type violations map[string][]string

func (v violations) check(holds bool, guarantee string, key int, evidence ...any) {
	if !holds {
		v[guarantee] = append(v[guarantee], fmt.Sprintf("key %d: %+v", key, evidence))
	}
}

// report fails the test if there are any, and shows the first few of each kind.
func (v violations) report(t *testing.T) {
	for guarantee, keys := range v {
		t.Errorf("%d keys broke the rule that %s:\n%s", len(keys), guarantee, strings.Join(keys[:min(len(keys), 5)], "\n"))
	}
}
