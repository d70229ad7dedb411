package layers

import (
	"context"
	"database/sql"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

const skewCallerCount = 4

// runWriteSkew lets concurrent calls each delete their own order, unless it is the last. On a
// server, every call reads before any writes. It returns the calls' errors and the count of fn's runs.
func runWriteSkew(t *testing.T, f *fixture, s *idempotency.Store, call txCall) (errs []error, runCount int) {
	require.NoError(t, f.db.Where("id>0").Delete(&order{}).Error)
	for id := range int64(skewCallerCount) {
		require.NoError(t, f.db.Create(&order{ID: id + 1}).Error)
	}
	errs = make([]error, skewCallerCount)
	var totalRuns atomic.Int32
	var callers, readers sync.WaitGroup
	readers.Add(skewCallerCount)
	for index := range skewCallerCount {
		markRead := sync.OnceFunc(readers.Done)
		callers.Go(func() {
			defer markRead()
			errs[index] = call.run(t.Context(), s, fmt.Sprint(t.Name(), index), func(_ context.Context, tx *gorm.DB) error {
				totalRuns.Add(1)
				var orderCount int64
				err := tx.Model(&order{}).Count(&orderCount).Error
				markRead()
				if f.place.Backend != "sqlite" {
					readers.Wait()
				}
				if err != nil || orderCount == 1 {
					return err
				}
				return tx.Delete(&order{}, index+1).Error
			})
		})
	}
	callers.Wait()
	return errs, int(totalRuns.Load())
}

var runnableServers = []string{"mysql", "mariadb", "postgres"}

func TestIsolation_SerializableWithRetriesPreventsWriteSkew(t *testing.T) {
	t.Parallel()
	testdb.Each(t, append(runnableServers, "sqlite"), func(t *testing.T, p testdb.Place) {
		f := newFixture(t, p)
		requireSerialOutcome := func(s *idempotency.Store, call txCall) {
			t.Run(call.name, func(t *testing.T) {
				errs, _ := runWriteSkew(t, f, s, call)
				assert.Equal(t, make([]error, skewCallerCount), errs)
				assert.Equal(t, 1, f.countOrders())
			})
		}
		for _, call := range storeCalls {
			requireSerialOutcome(f.newStore(idempotency.Options{Isolation: sql.LevelSerializable, MaxTxRetries: 100}), call)
		}
		requireSerialOutcome(f.newStore(idempotency.Options{Isolation: sql.LevelReadCommitted, MaxTxRetries: 100}), txCall{
			"Request.Isolation", func(ctx context.Context, s *idempotency.Store, key string, fn txFunc) error {
				return runRequest(ctx, s, idempotency.Request{Key: key, Isolation: sql.LevelSerializable}, fn)
			},
		})
	})
}

func TestIsolation_DefaultLevelAllowsWriteSkew(t *testing.T) {
	t.Parallel()
	testdb.Each(t, runnableServers, func(t *testing.T, p testdb.Place) {
		f := newFixture(t, p)
		runWriteSkew(t, f, f.newStore(idempotency.Options{}), storeCalls[0])
		assert.Zero(t, f.countOrders())
	})
}

func TestMaxTxRetries_DoesNotRerunByDefaultOrInAdapter(t *testing.T) {
	t.Parallel()
	testdb.Each(t, runnableServers, func(t *testing.T, p testdb.Place) {
		f := newFixture(t, p)
		t.Run("default", func(t *testing.T) {
			errs, runCount := runWriteSkew(t, f, f.newStore(idempotency.Options{Isolation: sql.LevelSerializable}), storeCalls[0])
			assert.Equal(t, skewCallerCount, runCount)
			failureCount := 0
			for _, err := range errs {
				if err != nil {
					failureCount++
					assert.ErrorIs(t, err, idempotency.ErrTxAborted)
				}
			}
			assert.Positive(t, failureCount)
			assert.Equal(t, failureCount, f.countOrders())
		})
		t.Run("adapter", func(t *testing.T) {
			_, runCount := runWriteSkew(t, f, f.newStore(idempotency.Options{Isolation: sql.LevelSerializable, MaxTxRetries: 100}), httpCall)
			assert.Equal(t, skewCallerCount, runCount)
			assert.Positive(t, f.countOrders())
		})
	})
}

func TestMaxTxRetries_BoundsRerunsAndIgnoresOtherErrors(t *testing.T) {
	t.Parallel()
	f := newFixture(t, testdb.New(t, "postgres"))
	s := f.newStore(idempotency.Options{MaxTxRetries: 2})
	for _, test := range []struct {
		state            string
		expectedRunCount int
	}{{"40001", 3}, {"40P01", 3}, {"23505", 1}} {
		runCount := 0
		require.ErrorContains(t, runDoTx(t.Context(), s, "k", func(_ context.Context, tx *gorm.DB) error {
			runCount++
			return tx.Exec("DO $$BEGIN RAISE SQLSTATE '" + test.state + "'; END$$").Error
		}), test.state)
		assert.Equal(t, test.expectedRunCount, runCount, test.state)
	}
}

func TestIsolation_RejectsLevelThatCannotApply(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		f, ctx := newFixture(t, p), t.Context()
		_, err := idempotency.New(f.repo, &idempotency.Options{Isolation: sql.LevelLinearizable})
		require.ErrorContains(t, err, "does not support the isolation level Linearizable")
		s := f.newBoundStore()
		err = runRequest(ctx, s, idempotency.Request{Key: "k", Isolation: sql.LevelWriteCommitted}, createThroughTx)
		require.ErrorContains(t, err, "does not support the isolation level Write Committed")

		serializable := idempotency.Request{Key: "k", Isolation: sql.LevelSerializable}
		err = f.runInTx(ctx, func(ctx context.Context) error { return runRequest(ctx, s, serializable, createThroughTx) })
		if p.Backend == "sqlite" {
			require.NoError(t, err)
			return
		}
		require.ErrorContains(t, err, "begin that transaction at Serializable")
		require.NoError(t, runRequest(ctx, s, idempotency.Request{Key: "outer", Isolation: sql.LevelSerializable},
			func(ctx context.Context, _ *gorm.DB) error { return runRequest(ctx, s, serializable, createThroughTx) }))
		assert.Equal(t, 1, f.countOrders())
	})
}
