package proof

import (
	"bufio"
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/redis/go-redis/v9/logging"
	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

const (
	lease    = 500 * time.Millisecond
	callers  = 12 // Each worker has this many.
	poolSize = 8  // This is fewer than the callers, so they compete for connections.
)

// application is the inside of a worker process.
type application struct {
	*backend.Backend
	store *idempotency.Store
	table string

	trap    atomic.Pointer[string] // It names the point at which the next work waits.
	proceed chan struct{}
}

// runWorker is the main function of a worker process. With a provider's URL it runs flows,
// and otherwise the ledger's calls. It obeys these lines on its standard input:
//
//	keys KEY...   send these keys, drain the store, and print "idle"
//	trap POINT    make the next work that reaches POINT print "trapped" and wait
//	proceed       let that work go on
//	busy          keep every connection of the pool busy for two leases
//
// It reports what happens to the keys on its standard output:
//
//	sent KEY                before a flow's only call
//	ran KEY ATTEMPT NONCE   when work begins, which returns NONCE unless the process dies
//	acked KEY 0 RESULT      when a caller is told that a result is stored
func runWorker(url, table, provider string) error {
	logging.Disable()
	ctx := context.Background()
	a, err := backoff.Retry(ctx, func() (*application, error) { return openApplication(ctx, url, table) },
		backoff.WithMaxElapsedTime(time.Minute))
	if err != nil {
		return err
	}
	send := a.sendUntilAnswered
	if provider != "" {
		send = a.startFlows(ctx, provider)
	}
	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, 1<<24)
	for lines.Scan() {
		switch words := strings.Fields(lines.Text()); words[0] {
		case "keys":
			go a.sendAll(ctx, words[1:], send)
		case "trap":
			a.trap.Store(&words[1])
		case "proceed":
			a.proceed <- struct{}{}
		case "busy":
			go a.occupyPool(ctx)
		}
	}
	return lines.Err()
}

func openApplication(ctx context.Context, url, table string) (*application, error) {
	if strings.HasPrefix(url, "redis") {
		url = testdb.Place{URL: url}.With(fmt.Sprint("pool_size=", poolSize)).URL
	}
	b, err := backend.Open(url)
	if err != nil {
		return nil, err
	}
	a := &application{Backend: b, table: table, proceed: make(chan struct{})}
	if b.DB != nil {
		a.pool().SetMaxOpenConns(poolSize)
		a.pool().SetMaxIdleConns(poolSize)
	}
	repo, err := b.Repository(ctx, table)
	if err != nil {
		b.Close()
		return nil, err
	}
	a.store, err = idempotency.New(repo, &idempotency.Options{Lease: lease, Wait: lease, Logger: slog.New(slog.NewTextHandler(os.Stderr, nil))})
	return a, err
}

func (a *application) pool() *sql.DB {
	pool, _ := a.DB.DB()
	return pool
}

func (a *application) sendAll(ctx context.Context, keys []string, send func(context.Context, int)) {
	var group errgroup.Group
	group.SetLimit(callers)
	for _, key := range keys {
		group.Go(func() error {
			n, err := strconv.Atoi(key)
			send(ctx, n)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		fmt.Println("failed", err)
	}
	if err := a.store.Drain(ctx); err != nil {
		fmt.Println("failed to drain:", err)
	}
	fmt.Println("idle")
}

// reach marks a point in the work at which a fault can be aimed.
func (a *application) reach(point string) {
	if trap := a.trap.Load(); trap != nil && *trap == point && a.trap.CompareAndSwap(trap, nil) {
		fmt.Println("trapped")
		<-a.proceed
	}
}

// occupyPool uses every connection for something else, as a burst of slow queries would.
func (a *application) occupyPool(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 2*lease)
	defer cancel()
	var wg sync.WaitGroup
	for range poolSize {
		wg.Go(func() {
			if a.DB == nil {
				a.Redis.BLPop(ctx, time.Second, a.table+"_nothing")
			} else if conn, err := a.pool().Conn(ctx); err == nil {
				<-ctx.Done()
				conn.Close()
			}
		})
	}
	wg.Wait()
}
