package idemtest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

// ledger is a table of the application's own rows.
type ledger struct {
	*env
	db    *gorm.DB
	table string
}

type line struct {
	Note string `gorm:"column:note;size:50"`
}

func (l ledger) add(tx *gorm.DB, note string) error {
	return tx.Table(l.table).Create(&line{note}).Error
}

func (l ledger) holds(expected ...string) {
	l.t.Helper()
	var notes []string
	require.NoError(l.t, l.db.Table(l.table).Pluck("note", &notes).Error)
	assert.ElementsMatch(l.t, expected, notes)
}

// doTx runs an fn that adds a row for its key and then returns what then does.
func (l ledger) doTx(ctx context.Context, s *idempotency.Store, r request, then func() (string, error)) (result, error) {
	return idempotency.DoTx(ctx, s, r, func(_ context.Context, tx *gorm.DB) (string, error) {
		if err := l.add(tx, r.Key); err != nil {
			return "", err
		}
		return then()
	})
}

func (l ledger) getsTx(s *idempotency.Store, r request, expected result) {
	l.t.Helper()
	got, err := l.doTx(l.ctx, s, r, returns("again", nil))
	require.NoError(l.t, err)
	require.Equal(l.t, expected, got)
}

func (l ledger) holdTx(s *idempotency.Store, r request) ending {
	return l.start(func(pause func() (string, error)) (result, error) { return l.doTx(l.ctx, s, r, pause) })
}

func returns(value string, err error) func() (string, error) {
	return func() (string, error) { return value, err }
}

// ledgerTests are tests that need transactions.
type ledgerTests map[string]func(*testing.T, ledger)

// onLedger runs each test on a ledger, or checks that the backend says it has no transactions.
func onLedger(groups ...ledgerTests) tests {
	all := tests{}
	for _, group := range groups {
		for name, test := range group {
			all[name] = func(t *testing.T, e *env) {
				l := ledger{e, e.on[0].DB, "ledger_" + strings.ToLower(rand.Text())}
				if require.Equal(t, l.db != nil, e.a.Transactional()); l.db == nil {
					_, err := l.doTx(e.ctx, e.a, request{Key: "k"}, nil)
					require.ErrorContains(t, err, "no transactions")
					require.ErrorContains(t, e.a.WithTx(&gorm.DB{}).Store(e.ctx, "k"), "no transactions")
					_, err = newFlow(nil).Do(e.ctx, e.a, "k", 0)
					require.ErrorContains(t, err, "no transactions")
					require.ErrorContains(t, e.a.Recover(e.ctx, newFlow(nil)), "no transactions")
					t.Skip("the backend has no transactions, and says so")
				}
				require.NoError(t, l.db.Table(l.table).Migrator().CreateTable(&line{}))
				t.Cleanup(func() { assert.NoError(t, l.db.Exec("DROP TABLE "+l.table).Error) })
				test(t, l)
			}
		}
	}
	return all
}

func withTxTests() ledgerTests {
	return ledgerTests{
		"KeysCommitAndRollBackWithCallersRows": func(t *testing.T, l ledger) {
			for _, ending := range []error{errWork, nil} {
				require.Equal(t, ending, l.db.Transaction(func(tx *gorm.DB) error {
					s := l.a.WithTx(tx).Scope("s")
					assert.True(t, l.reserve(s, "k"))
					assert.True(t, l.exists(s, "k"))
					outcomes, err := s.ReserveAll(l.ctx, append(numbered(300), "k"))
					require.NoError(t, err)
					assert.Equal(t, []idempotency.Outcome{"new", "conflict"}, outcomes[299:])
					require.NoError(t, l.add(tx, "row"))
					return ending
				}))
				assert.Equal(t, ending == nil, l.exists(l.b.Scope("s"), "k"))
				assert.Equal(t, ending == nil, l.exists(l.b.Scope("s"), "key-0"))
			}
			l.holds("row")
		},
		"DuplicateLeavesTransactionUsable": func(t *testing.T, l ledger) {
			l.reserve(l.b, "k")
			require.NoError(t, l.db.Transaction(func(tx *gorm.DB) error {
				assert.False(t, l.reserve(l.a.WithTx(tx), "k"))
				_, err := l.do(l.a.WithTx(tx), request{Key: "other"}, "v", nil)
				require.ErrorContains(t, err, "use DoTx")
				return l.add(tx, "row")
			}))
			l.holds("row")
		},
		"RejectsHandleThatIsNotTransaction": func(t *testing.T, l ledger) {
			require.ErrorContains(t, l.a.WithTx(l.db).Store(l.ctx, "k"), "not a transaction")
			require.ErrorContains(t, l.a.WithTx(nil).Store(l.ctx, "k"), "nil")
			assert.False(t, l.exists(l.b, "k"))
		},
		"WriteWaitsForOpenTransaction": func(t *testing.T, l ledger) {
			for key, commit := range map[string]bool{"committed": true, "rolled back": false} {
				tx := l.db.Begin()
				require.True(t, l.reserve(l.a.WithTx(tx), key))
				time.AfterFunc(700*time.Millisecond, func() {
					if commit {
						tx.Commit()
					} else {
						tx.Rollback()
					}
				})
				assert.Equal(t, !commit, l.reserve(l.b, key))
			}
		},
		"CancelledWaiterLeavesKeyFree": func(t *testing.T, l ledger) {
			tx := l.db.Begin()
			require.True(t, l.reserve(l.a.WithTx(tx), "k"))
			ctx, cancel := context.WithTimeout(l.ctx, 100*time.Millisecond)
			defer cancel()
			_, err := l.b.TryReserve(ctx, "k")
			require.ErrorIs(t, err, context.DeadlineExceeded)
			require.NoError(t, tx.Rollback().Error)
			assert.True(t, l.reserve(l.b, "k"))
		},
	}
}

func doTxTests() ledgerTests {
	k := request{Key: "k"}
	return ledgerTests{
		"ConcurrentDuplicatesUseOneRowAndOneConnection": func(t *testing.T, l ledger) {
			var runs atomic.Int32
			pool, err := l.db.DB()
			require.NoError(t, err)
			l.race(200, func(_ int, s *idempotency.Store) {
				got, err := l.doTx(l.ctx, s, k, func() (string, error) {
					runs.Add(1)
					time.Sleep(100 * time.Millisecond)
					assert.LessOrEqual(t, pool.Stats().InUse, 1)
					return "v", nil
				})
				assert.NoError(t, err)
				assert.Equal(t, "v", got.Value)
			})
			assert.EqualValues(t, 1, runs.Load())
			l.holds("k")
			l.gets(l.b, k, replayed("v"))
			_, err = l.doTx(l.ctx, l.b, request{Key: "k", Payload: 1}, nil)
			require.ErrorIs(t, err, idempotency.ErrMismatch)
		},
		"OneWaiterRunsAfterRollback": func(t *testing.T, l ledger) {
			end := l.holdTx(l.a, k)
			time.AfterFunc(200*time.Millisecond, func() { _, _ = end("", errWork) })
			l.race(6, func(i int, _ *idempotency.Store) { // Each caller has its own store, so they meet only in the database.
				got, err := l.doTx(l.ctx, l.store(1, idempotency.Options{}), k, returns("v", nil))
				assert.NoError(t, err)
				assert.Equal(t, "v", got.Value, i)
			})
			l.holds("k")
		},
		"FailureRollsBackKeyAndRows": func(t *testing.T, l ledger) {
			for _, failure := range []error{errWork, context.DeadlineExceeded, idempotency.Unknown(errWork)} {
				_, err := l.doTx(l.ctx, l.a, k, returns("", failure))
				require.Equal(t, failure, err)
			}
			require.Panics(t, func() { _, _ = l.doTx(l.ctx, l.a, k, func() (string, error) { panic("boom") }) })
			_, err := l.doTx(l.ctx, l.a, k, returns(strings.Repeat("x", 1<<20), nil))
			require.ErrorContains(t, err, "too large")
			l.holds()
			l.getsTx(l.b, k, ran("again"))
			l.holds("k")
		},
		"FinalErrorIsStoredWithoutRows": func(t *testing.T, l ledger) {
			for i := range 2 {
				got, err := idempotency.DoTx(l.ctx, l.a, k, func(_ context.Context, tx *gorm.DB) (string, error) {
					require.NoError(t, l.add(tx, "partial"))
					require.Error(t, tx.Exec("SELECT no_such_column FROM "+l.table).Error) // PostgreSQL now rejects all but a rollback.
					return "", idempotency.Final(errWork)
				})
				require.EqualError(t, err, errWork.Error())
				assert.Equal(t, result{Stored: true, Replayed: i == 1}, got)
			}
			l.holds()
		},
		"CommitsAfterCancellationIfFnSucceeds": func(t *testing.T, l ledger) {
			ctx, cancel := context.WithCancel(l.ctx)
			got, err := l.doTx(ctx, l.a, k, func() (string, error) {
				cancel()
				return "v", nil
			})
			require.NoError(t, err)
			assert.Equal(t, ran("v"), got)
			l.holds("k")
		},
		"FnMayOutlastLeaseAndTTL": func(_ *testing.T, l ledger) {
			s := l.store(0, idempotency.Options{Lease: time.Millisecond, TTL: time.Millisecond})
			end := l.holdTx(s, k)
			time.Sleep(20 * time.Millisecond)
			l.succeeds(end, "v")
		},
		"RespectsKeysOfDo": func(t *testing.T, l ledger) {
			l.hold(l.a, request{Key: "busy"})
			_, err := l.doTx(l.ctx, l.b, request{Key: "busy"}, nil)
			require.ErrorIs(t, err, idempotency.ErrInProgress)
			l.abandon("k")
			_, err = l.doTx(l.ctx, l.b, k, nil)
			require.ErrorIs(t, err, idempotency.ErrAbandoned)
			l.getsTx(l.b, request{Key: "k", Rerun: true}, ran("again"))
		},
		"UsesSavepointInCallersTransaction": func(t *testing.T, l ledger) {
			require.NoError(t, l.db.Transaction(func(tx *gorm.DB) error {
				s := l.a.WithTx(tx)
				_, err := l.doTx(l.ctx, s, k, returns("", errWork))
				require.ErrorIs(t, err, errWork)
				l.getsTx(s, k, ran("again"))
				l.getsTx(s, k, replayed("again"))
				return l.add(tx, "own")
			}))
			l.holds("k", "own")
		},
		"InnerConflictDoesNotMatchErrConflict": func(t *testing.T, l ledger) {
			l.reserve(l.a, "inner")
			_, err := idempotency.DoTx(l.ctx, l.a, k, func(ctx context.Context, tx *gorm.DB) (int, error) {
				return idempotency.Intercept[command, int](l.a.WithTx(tx), nil)(ctx, "inner")
			})
			require.ErrorContains(t, err, idempotency.ErrConflict.Error())
			require.NotErrorIs(t, err, idempotency.ErrConflict)
			assert.Equal(t, idempotency.Redeliver, idempotency.ActionFor(err))
		},
		"RollsBackOneLeaseAfterCancellation": func(t *testing.T, l ledger) {
			ctx, cancel := context.WithCancel(l.ctx)
			s := l.store(0, idempotency.Options{Lease: 100 * time.Millisecond})
			_, err := l.doTx(ctx, s, k, func() (string, error) {
				cancel()
				l.getsTx(s, k, ran("again")) // This waits for the hung transaction.
				return "late", nil
			})
			require.ErrorIs(t, err, context.Canceled)
			l.holds("k")
		},
		"RejectsNestedCallForOwnKey": func(t *testing.T, l ledger) {
			_, err := idempotency.DoTx(l.ctx, l.a, k, func(ctx context.Context, tx *gorm.DB) (int, error) {
				for _, s := range []*idempotency.Store{l.a, l.a.WithTx(tx)} {
					_, err := idempotency.DoTx[int](ctx, s, k, nil)
					require.ErrorIs(t, err, idempotency.ErrInProgress)
				}
				_, do := idempotency.Do[int](ctx, l.a, k, nil)
				for _, err := range []error{do, l.a.Store(ctx, "k"), l.a.Free(ctx, "k")} {
					require.Error(t, err)
				}
				return 0, ctx.Err()
			})
			require.NoError(t, err)
		},
		"NestedCallsDoNotDeadlock": func(t *testing.T, l ledger) {
			pool, err := l.db.DB()
			require.NoError(t, err)
			for _, size := range []int{1, 2, 4} {
				pool.SetMaxOpenConns(size)
				s := l.a.Scope(fmt.Sprint(size))
				l.race(2*size, func(i int, _ *idempotency.Store) {
					_, err := idempotency.DoTx(l.ctx, s, request{Key: fmt.Sprint(i)}, func(ctx context.Context, _ *gorm.DB) (int, error) {
						time.Sleep(20 * time.Millisecond) // The others take their connections meanwhile.
						_, exists := s.Exists(ctx, "other")
						_, do := idempotency.Do(ctx, s, request{Key: fmt.Sprint("do", i)}, func(context.Context) (int, error) { return 0, nil })
						_, doTx := l.doTx(ctx, s, request{Key: fmt.Sprint("tx", i)}, returns("v", nil))
						for _, err := range []error{exists, do, doTx} {
							assert.True(t, err == nil || errors.Is(err, idempotency.ErrUnavailable), err)
						}
						return 0, ctx.Err()
					})
					assert.NoError(t, err)
				})
			}
		},
		"WorksOnPoolOfOneConnection": func(t *testing.T, l ledger) {
			pool, err := l.db.DB()
			require.NoError(t, err)
			pool.SetMaxOpenConns(1)
			keys := numbered(5)
			l.race(30, func(i int, _ *idempotency.Store) {
				_, err := l.doTx(l.ctx, l.a, request{Key: keys[i%len(keys)]}, returns("v", nil))
				assert.NoError(t, err)
			})
			l.holds(keys...)
		},
	}
}
