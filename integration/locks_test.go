package integration

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

func numbered(prefix string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprint(prefix, i)
	}
	return keys
}

// How soon they are let through is for the benchmark; here the lock outlasts them all.
func TestALockedKeyHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	testdb.Each(t, withDistributed(append([]string{"pgbouncer"}, testdb.Servers...)), func(t *testing.T, p testdb.Place) {
		for _, size := range []int{1, 16} {
			scope := fmt.Sprint(size)
			holder, holderDB := p.Store(t, idempotency.Options{})
			s, b := p.Store(t, idempotency.Options{})
			holder, s = holder.Scope(scope), s.Scope(scope)
			pool, err := b.DB.DB()
			require.NoError(t, err)
			pool.SetMaxOpenConns(size)
			tx := holderDB.DB.Begin()
			defer tx.Rollback()
			require.True(t, reserve(t, holder.WithTx(tx), "locked"))

			// These share a statement with the locked key, which takes locks on about half.
			var waiters sync.WaitGroup
			mates := numbered("mate", 40)
			waiters.Go(func() {
				outcomes, err := s.ReserveAll(t.Context(), append(mates[:40:40], "locked"))
				if assert.NoError(t, err) {
					assert.NotContains(t, outcomes[:40], idempotency.OutcomeConflict)
					assert.Equal(t, idempotency.OutcomeConflict, outcomes[40])
				}
			})
			time.Sleep(50 * time.Millisecond)
			for range 20 {
				waiters.Go(func() {
					won, err := s.TryReserve(t.Context(), "locked")
					assert.NoError(t, err)
					assert.False(t, won)
				})
			}
			for _, key := range mates {
				require.Eventually(t, func() bool {
					found, _ := holder.Exists(t.Context(), key)
					return found
				}, 40*time.Second, 5*time.Millisecond)
			}
			require.True(t, reserve(t, s, "newcomer"))
			require.NoError(t, tx.Commit().Error)
			waiters.Wait()
		}
	})
}

func TestWaitersOnARolledBackKeyHaveOneWinner(t *testing.T) {
	t.Parallel()
	testdb.Each(t, withDistributed(testdb.SQL), func(t *testing.T, p testdb.Place) {
		holder, b := p.Store(t, idempotency.Options{})
		tx := b.DB.Begin()
		require.True(t, reserve(t, holder.WithTx(tx), "k"))
		var wins atomic.Int32
		var wg sync.WaitGroup
		for range 8 { // Each has its own store, so they meet in the database, where MySQL deadlocks them.
			s, _ := p.Store(t, idempotency.Options{})
			wg.Go(func() {
				won, err := s.TryReserve(t.Context(), "k")
				if assert.NoError(t, err) && won {
					wins.Add(1)
				}
			})
		}
		time.Sleep(100 * time.Millisecond)
		require.NoError(t, tx.Rollback().Error)
		wg.Wait()
		assert.EqualValues(t, 1, wins.Load())
	})
}

func TestAWaitDoesNotUseUpAShortTTL(t *testing.T) {
	t.Parallel()
	testdb.Each(t, withDistributed(testdb.SQL), func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{TTL: time.Minute})
		tx := b.DB.Begin()
		require.True(t, reserve(t, s.WithTx(tx), "k"))
		freed := make(chan time.Time, 1)
		time.AfterFunc(3*time.Second, func() {
			freed <- time.Now()
			tx.Rollback()
		})
		require.True(t, reserve(t, s, "k"))
		r, err := s.Get(t.Context(), "k")
		require.NoError(t, err)
		assert.Greater(t, r.ExpiresAt.Sub(<-freed), 58*time.Second)
	})
}

func TestADeadlockedTransactionIsToldToRestart(t *testing.T) {
	t.Parallel()
	testdb.Each(t, withDistributed(testdb.Servers), func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		txs, failures := []*gorm.DB{b.DB.Begin(), b.DB.Begin()}, make([]error, 2)
		var wg sync.WaitGroup
		for i, tx := range txs {
			require.True(t, reserve(t, s.WithTx(tx), fmt.Sprint(i)))
		}
		for i, tx := range txs {
			wg.Go(func() {
				if failures[i] = s.WithTx(tx).Store(t.Context(), fmt.Sprint(1-i)); failures[i] != nil {
					assert.Error(t, tx.Exec("DELETE FROM "+p.Name).Error, "on MySQL this would commit by itself")
				}
				tx.Commit()
			})
		}
		wg.Wait()
		require.ErrorIs(t, errors.Join(failures...), idempotency.ErrTxAborted)
		assert.Contains(t, failures, nil)
		assert.True(t, exists(t, s, "0") && exists(t, s, "1"))
	})
}

func TestAKeyNewerThanTheSnapshotIsNeverWon(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		backend, options string
		want             error
	}{
		{"mysql", "transaction_isolation='REPEATABLE-READ'", nil},
		{"mariadb", "innodb_snapshot_isolation=OFF", nil},
		{"mariadb", "innodb_snapshot_isolation=ON", idempotency.ErrTxAborted},
		{"postgres", "default_transaction_isolation=serializable", idempotency.ErrTxAborted},
		{"sqlite", "_journal_mode=WAL", idempotency.ErrTxAborted},
	} {
		t.Run(c.backend, func(t *testing.T) {
			s, b := testdb.New(t, c.backend).With(c.options).Store(t, idempotency.Options{})
			tx := b.DB.Begin()
			defer tx.Rollback()
			require.False(t, exists(t, s.WithTx(tx), "k"))
			require.True(t, reserve(t, s, "k"))
			won, err := s.WithTx(tx).TryReserve(t.Context(), "k")
			require.ErrorIs(t, err, c.want)
			assert.False(t, won)
		})
	}
}

func TestTheClockMovesInsideATransaction(t *testing.T) {
	t.Parallel()
	testdb.Each(t, withDistributed(testdb.SQL), func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{TTL: time.Millisecond})
		tx := b.DB.Begin()
		defer tx.Rollback()
		require.True(t, reserve(t, s.WithTx(tx), "k"))
		time.Sleep(20 * time.Millisecond)
		assert.False(t, exists(t, s.WithTx(tx), "k"))
	})
}

func TestWorkThatIgnoresAnAbortIsNotStored(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		s, _ := p.Store(t, idempotency.Options{})
		_, err := idempotency.DoTx(t.Context(), s, idempotency.Request{Key: "k"}, func(_ context.Context, tx *gorm.DB) (int, error) {
			tx.Exec("ROLLBACK") // MySQL does this after a deadlock, and the driver does not notice.
			return 1, nil
		})
		require.Error(t, err)
		assert.False(t, exists(t, s, "k"))
	})
}

func TestABlockedSQLiteCommitIsNoWin(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "sqlite").With("_busy_timeout=10")
	s, b := p.Store(t, idempotency.Options{})
	reader := b.DB.Begin()
	require.False(t, exists(t, s.WithTx(reader), "k")) // The reader's shared lock stops every commit.
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	won, err := s.TryReserve(ctx, "k")
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.False(t, won)
	require.NoError(t, reader.Rollback().Error)
	assert.True(t, reserve(t, s, "k"))
}

// A writer that polls SQLite's lock can be overtaken without end, so none may reach it.
func TestSQLiteWritersWaitForTheirTurnAndNotForTheLock(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "sqlite").With("_busy_timeout=1")
	b, log := connectWithLog(t, p)
	s := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{ManualPurge: true})
	doTx := func(ctx context.Context, key string, work func()) error {
		_, err := idempotency.DoTx(ctx, s, idempotency.Request{Key: key}, func(context.Context, *gorm.DB) (int, error) {
			work()
			return 1, nil
		})
		return err
	}
	var others sync.WaitGroup
	require.NoError(t, doTx(t.Context(), "first", func() {
		others.Go(func() { assert.NoError(t, doTx(t.Context(), "second", func() {})) })
		others.Go(func() { assert.True(t, reserve(t, s, "third")) })
		time.Sleep(200 * time.Millisecond)
	}))
	others.Wait()
	assert.Empty(t, log.take("is locked"))
}

func TestTwoPurgersUnderTraffic(t *testing.T) {
	t.Parallel()
	testdb.Each(t, withDistributed(testdb.Main), func(t *testing.T, p testdb.Place) {
		clock, keys := idemtest.NewClock(), numbered("k", 30_000)
		store := func() *idempotency.Store {
			return testdb.Wrap(t, p.Repository(t, p.Connect(t), clock.Now), idempotency.Options{TTL: time.Hour, ManualPurge: true})
		}
		s := store()
		_, err := s.ReserveAll(t.Context(), keys)
		require.NoError(t, err)
		clock.Advance(2 * time.Hour)

		var wg sync.WaitGroup
		var deleted atomic.Int64
		for _, purger := range []*idempotency.Store{store(), store()} {
			wg.Go(func() {
				n, err := purger.Purge(t.Context())
				assert.NoError(t, err)
				deleted.Add(n)
			})
		}
		for i := range 8 {
			wg.Go(func() {
				for n := i; n < 600; n += 8 {
					won, err := s.TryReserve(t.Context(), keys[n*50])
					assert.NoError(t, err)
					assert.True(t, won)
				}
			})
		}
		wg.Wait()
		assert.GreaterOrEqual(t, deleted.Load(), int64(30_000-600))
		assert.LessOrEqual(t, deleted.Load(), int64(30_000))
		counts, err := s.Stats(t.Context())
		require.NoError(t, err)
		assert.Equal(t, []int64{600, 0}, []int64{counts[idempotency.StatusDone], counts[idempotency.StatusExpired]})
	})
}

func TestPurgePassesOverALockedRow(t *testing.T) {
	t.Parallel()
	testdb.Each(t, withDistributed([]string{"mysql", "mariadb", "postgres"}), func(t *testing.T, p testdb.Place) {
		clock, b := idemtest.NewClock(), p.Connect(t)
		s := testdb.Wrap(t, p.Repository(t, b, clock.Now), idempotency.Options{TTL: time.Hour, ManualPurge: true})
		_, err := s.ReserveAll(t.Context(), numbered("k", 10))
		require.NoError(t, err)
		clock.Advance(2 * time.Hour)
		require.NoError(t, b.DB.Transaction(func(tx *gorm.DB) error {
			require.True(t, reserve(t, s.WithTx(tx), "k3"))
			deleted, err := s.Purge(t.Context())
			assert.EqualValues(t, 9, deleted)
			return err
		}))
		assert.True(t, exists(t, s, "k3"))
	})
}
