package microbench

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

const (
	poolSize       = 32
	replayKeyCount = 256
)

var (
	sqlBackends = []string{"postgres", "mysql", "mariadb", "sqlite"}
	allBackends = append([]string{"redis"}, sqlBackends...)

	result = strings.Repeat("r", 200)

	errUnexpectedOutcome = errors.New("a new key was a duplicate, or a stored key was not")
)

type payment struct {
	Reference string `gorm:"primaryKey;size:40"`
	Cents     int64
}

// fixture is a store on new tables.
type fixture struct {
	store        *idempotency.Store
	paymentTable string
}

// callFunc makes one call. index is unique within a benchmark.
type callFunc func(ctx context.Context, index int64) error

func BenchmarkTryReserve(b *testing.B) {
	runMatrix(b, allBackends, func(_ *testing.B, f fixture) callFunc {
		return func(ctx context.Context, index int64) error {
			isNew, err := f.store.TryReserve(ctx, formatKey(index))
			return checkOutcome(isNew, err)
		}
	})
}

func BenchmarkDo(b *testing.B) {
	runMatrix(b, allBackends, func(_ *testing.B, f fixture) callFunc {
		return func(ctx context.Context, index int64) error {
			r, err := f.callDo(ctx, index)
			return checkOutcome(r.Stored && !r.Replayed, err)
		}
	})
}

func BenchmarkReplay(b *testing.B) {
	runMatrix(b, allBackends, func(b *testing.B, f fixture) callFunc {
		runConcurrently(b, replayKeyCount, 64, func(ctx context.Context, index int64) error {
			r, err := f.callDo(ctx, index)
			return checkOutcome(r.Stored, err)
		})
		return func(ctx context.Context, index int64) error {
			r, err := f.callDo(ctx, index%replayKeyCount)
			return checkOutcome(r.Replayed, err)
		}
	})
}

func BenchmarkDoTx(b *testing.B) {
	runMatrix(b, sqlBackends, func(_ *testing.B, f fixture) callFunc {
		return func(ctx context.Context, index int64) error {
			request := idempotency.Request{Key: formatKey(index), Payload: 500}
			r, err := idempotency.DoTx(ctx, f.store, request, func(_ context.Context, tx *gorm.DB) (string, error) {
				return result, f.insertPayment(tx, request.Key)
			})
			return checkOutcome(r.Stored && !r.Replayed, err)
		}
	})
}

// BenchmarkFlow runs a StepTx, a Step and a StepTx.
func BenchmarkFlow(b *testing.B) {
	runMatrix(b, sqlBackends, func(_ *testing.B, f fixture) callFunc {
		flow := idempotency.NewFlow("checkout", func(ctx context.Context, key string) (string, error) {
			insertInStep := func(name string) (string, error) {
				return idempotency.StepTx(ctx, name, func(_ context.Context, tx *gorm.DB) (string, error) {
					return result, f.insertPayment(tx, key+name)
				})
			}
			if _, err := insertInStep("order"); err != nil {
				return "", err
			}
			if _, err := idempotency.Step(ctx, "charge", func(context.Context, string) (string, error) { return result, nil }); err != nil {
				return "", err
			}
			return insertInStep("record")
		})
		return func(ctx context.Context, index int64) error {
			r, err := flow.Do(ctx, f.store, formatKey(index), formatKey(index))
			return checkOutcome(r.Stored && !r.Replayed, err)
		}
	})
}

func formatKey(index int64) string { return "key-" + strconv.FormatInt(index, 10) }

func checkOutcome(isExpected bool, err error) error {
	if err == nil && !isExpected {
		return errUnexpectedOutcome
	}
	return err
}

func (f fixture) callDo(ctx context.Context, index int64) (idempotency.Result[string], error) {
	request := idempotency.Request{Key: formatKey(index), Payload: 500}
	return idempotency.Do(ctx, f.store, request, func(context.Context) (string, error) { return result, nil })
}

func (f fixture) insertPayment(tx *gorm.DB, reference string) error {
	return tx.Table(f.paymentTable).Create(&payment{Reference: reference, Cents: 500}).Error
}

// runMatrix measures the call that prepare returns, on each backend, with 1 and 64 callers.
// ns/op is elapsed time divided by calls, so with 64 callers it is the inverse of throughput.
func runMatrix(b *testing.B, backends []string, prepare func(*testing.B, fixture) callFunc) {
	for _, name := range backends {
		b.Run("backend="+name, func(b *testing.B) {
			call := prepare(b, newFixture(b, name))
			// Every run continues from the last index, because the tables are shared.
			var offset int64
			measure := func(b *testing.B, callCount, callerCount int) {
				runConcurrently(b, callCount, callerCount, func(ctx context.Context, index int64) error { return call(ctx, offset+index) })
				offset += int64(callCount)
			}
			measure(b, 64, 64) // This opens connections and prepares statements.
			for _, callerCount := range []int{1, 64} {
				b.Run(fmt.Sprint("callers=", callerCount), func(b *testing.B) {
					b.ReportAllocs()
					measure(b, b.N, callerCount)
				})
			}
		})
	}
}

// runConcurrently makes callCount calls from callerCount goroutines. b.RunParallel cannot,
// because its goroutine count is a multiple of GOMAXPROCS.
func runConcurrently(b *testing.B, callCount, callerCount int, call callFunc) {
	var next atomic.Int64
	var callers sync.WaitGroup
	ctx := b.Context()
	for range callerCount {
		callers.Go(func() {
			for index := next.Add(1) - 1; index < int64(callCount); index = next.Add(1) - 1 {
				if err := call(ctx, index); err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	callers.Wait()
}

// newFixture skips the benchmark if the backend has no URL.
func newFixture(b *testing.B, name string) fixture {
	url, connectionCount := testdb.URL(name), poolSize
	switch {
	case name == "sqlite":
		url, connectionCount = "sqlite:"+filepath.Join(b.TempDir(), "keys.db"), 1
	case url == "":
		b.Skipf("IDEMPOTENCY_TEST_%s is not set", strings.ToUpper(name))
	}
	keyTable, paymentTable := testdb.Unique(), testdb.Unique()
	server, err := backend.Open(url)
	require.NoError(b, err)
	b.Cleanup(func() {
		assert.NoError(b, server.Close())
		for _, table := range []string{keyTable, paymentTable} {
			assert.NoError(b, testdb.Place{URL: url, Name: table}.Remove(context.Background()))
		}
	})
	require.NoError(b, server.Migrate(b.Context(), keyTable))
	if server.DB != nil {
		pool, err := server.DB.DB()
		require.NoError(b, err)
		pool.SetMaxOpenConns(connectionCount)
		pool.SetMaxIdleConns(connectionCount)
		require.NoError(b, server.DB.Table(paymentTable).AutoMigrate(&payment{}))
	}
	repo, err := server.Repository(b.Context(), keyTable)
	require.NoError(b, err)
	store, err := idempotency.New(repo, &idempotency.Options{TTL: 24 * time.Hour})
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, store.Drain(context.Background())) })
	return fixture{store: store, paymentTable: paymentTable}
}
