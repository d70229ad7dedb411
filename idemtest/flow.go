package idemtest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
)

type flow = idempotency.Flow[int, string]

func newFlow(fn func(ctx context.Context, cents int) (string, error)) *flow {
	return idempotency.NewFlow("checkout", fn)
}

// write is a step that adds a row with its own name to the ledger, and then returns what then does.
func (l ledger) write(ctx context.Context, name string, then func() (string, error)) (string, error) {
	return idempotency.StepTx(ctx, name, func(_ context.Context, tx *gorm.DB) (string, error) {
		if err := l.add(tx, name); err != nil {
			return "", err
		}
		return then()
	})
}

// provider notes the keys that it is called with.
type provider struct {
	mu   sync.Mutex
	keys []string
}

func (p *provider) calls() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return append([]string{}, p.keys...)
}

// checkout writes an order, charges p, which answers as then does, and records the charge.
// It ignores the errors of its steps, as careless code would.
func (l ledger) checkout(p *provider, then func() (string, error)) *flow {
	return newFlow(func(ctx context.Context, cents int) (string, error) {
		_, _ = l.write(ctx, "order", returns("", nil))
		receipt, err := idempotency.Step(ctx, "charge", func(_ context.Context, key string) (string, error) {
			p.mu.Lock()
			p.keys = append(p.keys, key)
			p.mu.Unlock()
			return then()
		})
		if err != nil {
			_, _ = l.write(ctx, "cancel", returns("", nil))
			return "", err
		}
		_, _ = l.write(ctx, "record", returns("", nil))
		return fmt.Sprint(receipt, " ", cents), nil
	})
}

func (l ledger) finishes(f *flow, s *idempotency.Store, want result) {
	l.t.Helper()
	got, err := f.Do(l.ctx, s, "k", 500)
	require.NoError(l.t, err)
	require.Equal(l.t, want, got)
}

// interrupted requires the flow to be left for later, with a cause that contains text.
func (l ledger) interrupted(f *flow, text string) {
	l.t.Helper()
	_ = l.interruption(f, text)
}

// interruption is interrupted for a test that also looks at the error.
func (l ledger) interruption(f *flow, text string) error {
	l.t.Helper()
	got, err := f.Do(l.ctx, l.a, "k", 500)
	require.ErrorIs(l.t, err, idempotency.ErrInProgress)
	require.ErrorContains(l.t, err, text)
	require.Zero(l.t, got)
	require.Contains(l.t, l.flowRecord("k").Cause, text)
	return err
}

// requireCause requires err to be an InterruptedError that has cause and does not match it.
func requireCause(t *testing.T, err, cause error) {
	t.Helper()
	interrupted, ok := errors.AsType[*idempotency.InterruptedError](err)
	require.True(t, ok, "got %v", err)
	require.ErrorIs(t, interrupted.Cause, cause)
	require.NotErrorIs(t, err, cause)
}

func (l ledger) flowRecord(key string) idempotency.Record {
	l.t.Helper()
	r, err := l.b.Scope("checkout").Get(l.ctx, key)
	require.NoError(l.t, err)
	return r
}

func flowTests() ledgerTests {
	return ledgerTests{
		"OneRecordRunsOnceAndReplays": func(t *testing.T, l ledger) {
			var p provider
			f := l.checkout(&p, returns("paid", nil))
			l.configure(idempotency.Options{Wait: time.Minute, TTL: time.Hour})
			l.race(10, func(_ int, s *idempotency.Store) {
				got, err := f.Do(l.ctx, s.Scope("ann"), "k", 500)
				assert.NoError(t, err)
				assert.Equal(t, "paid 500", got.Value)
			})
			l.holds("order", "record")
			assert.Len(t, p.calls(), 1)
			assert.Equal(t, []string{"ann|checkout|k"}, l.listed(l.b))
			_, err := f.Do(l.ctx, l.b.Scope("ann"), "k", 501)
			require.ErrorIs(t, err, idempotency.ErrMismatch)
			r, err := l.b.Scope("ann").Scope("checkout").Get(l.ctx, "k")
			require.NoError(t, err)
			assert.Equal(t, `"paid 500"`, string(r.Result))
			assert.Equal(t, l.clock.Now().Add(time.Hour), r.ExpiresAt)
		},
		"AFailedStepStopsEveryLaterOneUntilARetry": func(t *testing.T, l ledger) {
			var p provider
			for _, failure := range []error{errWork, idempotency.Retryable(errWork), idempotency.ErrConflict} {
				err := l.interruption(l.checkout(&p, returns("", failure)), failure.Error())
				assert.Equal(t, idempotency.Redeliver, idempotency.ActionFor(err))
				l.holds("order")
			}
			r := l.flowRecord("k")
			assert.Equal(t, idempotency.StatusRunning, r.Status)
			assert.Equal(t, &idempotency.FlowState{Stuck: "charge", Steps: []idempotency.StepState{
				{Name: "order", Kind: "StepTx", Done: true}, {Name: "charge", Kind: "Step", Key: p.calls()[0]},
			}}, r.Flow)

			l.finishes(l.checkout(&p, returns("paid", nil)), l.b, ran("paid 500"))
			l.holds("order", "record")
			const pinned = "cd08d400c0d44dd6b2d49b6e497f4187" // Providers hold these keys, so they must never change.
			assert.Equal(t, []string{pinned, pinned, pinned, pinned}, p.calls())
		},
		"AFinalErrorIsCompensatedAndStored": func(t *testing.T, l ledger) {
			var p provider
			for i := range 2 {
				got, err := l.checkout(&p, returns("", idempotency.Final(errWork))).Do(l.ctx, l.a, "k", 500)
				require.ErrorIs(t, err, errWork)
				assert.Equal(t, result{Stored: true, Replayed: i == 1}, got)
			}
			l.holds("order", "cancel")
		},
		"ItsOwnErrorOrPanicOrACancelledCallerLeavesItToBeResumed": func(t *testing.T, l ledger) {
			ctx, cancel := context.WithCancel(l.ctx)
			defer cancel()
			afterOrder := func(then func() error) *flow {
				return newFlow(func(ctx context.Context, _ int) (string, error) {
					_, _ = l.write(ctx, "order", returns("", nil))
					if err := then(); err != nil {
						return "", err
					}
					return l.write(ctx, "record", returns("done", nil))
				})
			}
			l.interrupted(afterOrder(func() error { return errWork }), errWork.Error())
			l.interrupted(afterOrder(func() error { return idempotency.Retryable(errWork) }), errWork.Error())
			require.Panics(t, func() { _, _ = afterOrder(func() error { panic("boom") }).Do(l.ctx, l.a, "k", 500) })
			_, err := afterOrder(func() error { cancel(); return nil }).Do(ctx, l.a, "k", 500)
			require.ErrorIs(t, err, idempotency.ErrInProgress)
			requireCause(t, err, context.Canceled)
			l.holds("order")
			l.finishes(afterOrder(func() error { return nil }), l.b, ran("done"))
			l.holds("order", "record")
		},
		"EveryJournalWriteTakesANewToken": func(t *testing.T, l ledger) {
			tokens := map[model.Token]bool{}
			note := func() { tokens[l.stored([]string{"checkout"}, "k").Owner] = true }
			l.finishes(newFlow(func(ctx context.Context, _ int) (string, error) {
				note()
				_, _ = l.write(ctx, "order", returns("", nil))
				note()
				_, _ = idempotency.StepOnce(ctx, "mail", func(context.Context) (int, error) { note(); return 0, nil })
				note()
				return "", nil
			}), l.a, ran(""))
			assert.Len(t, tokens, 4)
		},
		"ATakeoverThatReadAnOlderJournalDoesNotRepeatAStep": func(t *testing.T, l ledger) {
			var pause func() (string, error)
			var once sync.Once
			f := newFlow(func(ctx context.Context, _ int) (string, error) {
				first := idempotency.Attempt(ctx) == 1
				if first {
					_, _ = pause()
				}
				if _, err := l.write(ctx, "order", returns("", nil)); err != nil || first {
					return "", errWork
				}
				return "done", nil
			})
			wake := l.start(func(p func() (string, error)) (result, error) {
				pause = p
				return f.Do(l.ctx, l.store(0, idempotency.Options{Lease: time.Hour}), "k", 500)
			})
			l.clock.Advance(2 * time.Hour)
			late, err := idempotency.New(txBeforeSwap{l.transactor(1), func() { once.Do(func() { _, _ = wake("", nil) }) }}, nil)
			require.NoError(t, err)
			l.finishes(f, late, ran("done"))
			l.holds("order")
		},
		"AReplacedHolderCommitsNothing": func(t *testing.T, l ledger) {
			var p provider
			wake := l.start(func(pause func() (string, error)) (result, error) {
				return l.checkout(&p, pause).Do(l.ctx, l.store(0, idempotency.Options{Lease: time.Hour}), "k", 500)
			})
			l.clock.Advance(2 * time.Hour)
			l.finishes(l.checkout(&p, returns("paid", nil)), l.b, ran("paid 500"))
			_, err := wake("stale", nil)
			require.ErrorIs(t, err, idempotency.ErrInProgress)
			l.holds("order", "record")
			l.finishes(newFlow(nil), l.a, replayed("paid 500"))
		},
		"ItNeverExpiresAndIsAbandonedAfterTheWindowUntilResolved": func(t *testing.T, l ledger) {
			var p provider
			l.configure(idempotency.Options{TTL: time.Minute})
			failing, scoped := l.checkout(&p, returns("", errWork)), l.b.Scope("checkout")
			l.interrupted(failing, errWork.Error())
			_, _ = failing.Do(l.ctx, l.a, "other", 500)
			l.clock.Advance(22 * time.Hour)
			l.interrupted(failing, errWork.Error())
			l.refused(scoped, request{Key: "k", Payload: 500, Rerun: true}, idempotency.ErrInProgress)

			l.clock.Advance(year)
			_, err := l.a.Purge(l.ctx)
			require.NoError(t, err)
			_, err = failing.Do(l.ctx, l.a, "k", 500)
			require.ErrorIs(t, err, idempotency.ErrAbandoned)
			require.ErrorContains(t, scoped.Free(l.ctx, "k"), "unfinished flow")
			assert.Len(t, l.listed(l.b, idempotency.StatusAbandoned), 2)
			backlog, err := l.b.Backlog(l.ctx)
			require.NoError(t, err)
			age := year + 22*time.Hour
			assert.Equal(t, idempotency.Backlog{Abandoned: 2, UnfinishedFlows: 2, OldestAbandoned: age, OldestFlow: age}, backlog)

			require.NoError(t, scoped.MarkDone(l.ctx, "other", idempotency.Raw(`"by hand"`)))
			require.NoError(t, scoped.Resume(l.ctx, "k"))
			assert.Equal(t, []string{"checkout|k"}, l.listed(l.b, idempotency.StatusRunning))
			l.recoverUntilDone([]string{"k"}, l.checkout(&p, returns("paid", nil)))
			l.holds("order", "order", "record")
			require.ErrorIs(t, scoped.Resume(l.ctx, "k"), idempotency.ErrConflict)
			l.abandon("plain")
			require.ErrorContains(t, l.b.Resume(l.ctx, "plain"), "not a flow")
		},
		"ItIsRefusedInsideOtherWork": func(t *testing.T, l ledger) {
			refused := func(ctx context.Context, s *idempotency.Store) (int, error) {
				_, err := newFlow(nil).Do(ctx, s, "k", 0)
				require.ErrorContains(t, err, "idemhttp.Key and idemhttp.Error")
				return 0, nil
			}
			_, do := idempotency.Do(l.ctx, l.a, request{Key: "do"}, func(ctx context.Context) (int, error) { return refused(ctx, l.a) })
			_, doTx := idempotency.DoTx(l.ctx, l.a, request{Key: "tx"}, func(ctx context.Context, tx *gorm.DB) (int, error) {
				_, _ = refused(l.ctx, l.a.WithTx(tx))
				return refused(ctx, l.a)
			})
			require.NoError(t, errors.Join(do, doTx))
			assert.ElementsMatch(t, []string{"do", "tx"}, l.listed(l.b))
		},
		"WhatCannotBeStoredIsRefusedBeforeAnythingActsOnIt": func(t *testing.T, l ledger) {
			type hidden struct{ cents int }
			l.configure(idempotency.Options{MaxResult: 100})
			_, err := idempotency.NewFlow[string, int]("checkout", nil).Do(l.ctx, l.a, "k", strings.Repeat("x", 100))
			require.ErrorIs(t, err, idempotency.ErrResultTooLarge)
			_, err = idempotency.NewFlow[hidden, int]("checkout", nil).Do(l.ctx, l.a, "k", hidden{1})
			require.ErrorContains(t, err, "cents")
			_, err = idempotency.NewFlow[int, hidden]("checkout", nil).Do(l.ctx, l.a, "k", 1)
			require.ErrorContains(t, err, "cents")
			assert.Empty(t, l.listed(l.b))

			l.startFlow(l.ctx, newFlow(nil), l.a, "k")
			l.interrupted(newFlow(func(ctx context.Context, _ int) (string, error) {
				_, err := idempotency.Step[hidden](ctx, "charge", nil)
				return "", err
			}), "cents")
			err = l.interruption(newFlow(func(ctx context.Context, _ int) (string, error) {
				_, _ = l.write(ctx, "order", returns(strings.Repeat("x", 60), nil))
				return l.write(ctx, "record", returns(strings.Repeat("x", 100), nil))
			}), "Options.MaxResult is 100")
			requireCause(t, err, idempotency.ErrResultTooLarge)
			l.holds("order")
			assert.Equal(t, "record", l.flowRecord("k").Flow.Stuck)
		},
		"ItsJournalIsEncrypted": func(t *testing.T, l ledger) {
			var p provider
			_, err := l.checkout(&p, returns("", errWork)).Do(l.ctx, l.encrypting(0, 1), "k", 500)
			requireCause(t, err, errWork)
			assert.NotContains(t, string(l.stored([]string{"checkout"}, "k").Result), "charge")
			_, err = newFlow(nil).Do(l.ctx, l.b, "k", 500)
			require.ErrorIs(t, err, idempotency.ErrUnavailable)
			l.finishes(l.checkout(&p, returns("paid", nil)), l.encrypting(1, 2, 1), ran("paid 500"))
			l.holds("order", "record")
		},
	}
}

func flowOwnClockTests() ledgerTests {
	return ledgerTests{
		"AStepTxMayOutlastTheLease": func(t *testing.T, l ledger) {
			const lease = 3 * time.Second
			var runs atomic.Int32
			l.configure(idempotency.Options{Lease: lease})
			f := newFlow(func(ctx context.Context, _ int) (string, error) {
				_, _ = l.write(ctx, "order", func() (string, error) {
					runs.Add(1)
					time.Sleep(lease * 3 / 2)
					return "", ctx.Err()
				})
				return l.write(ctx, "record", returns("done", nil))
			})
			defer l.recovering(l.b, f)()
			l.finishes(f, l.a, ran("done"))
			l.holds("order", "record")
			assert.EqualValues(t, 1, runs.Load())
		},
	}
}
