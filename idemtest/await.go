package idemtest

import (
	"context"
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

const confirmTimeout = 72 * time.Hour

type confirmation struct {
	Receipt string `json:"receipt"`
}

// newAwaitingFlow returns a flow that writes an order, and then awaits the step "confirm".
func (l ledger) newAwaitingFlow() *flow {
	return newFlow(func(ctx context.Context, _ int) (string, error) {
		_, _ = l.write(ctx, "order", returns("", nil))
		confirmed, err := idempotency.Await[confirmation](ctx, "confirm", confirmTimeout)
		if err != nil {
			_, _ = l.write(ctx, "cancel", returns("", nil))
			return "", err
		}
		return l.write(ctx, "record", returns(confirmed.Receipt, nil))
	})
}

// requireWaiting runs f for the key "k", and requires that it is suspended in Await.
func (l ledger) requireWaiting(f *flow) {
	l.t.Helper()
	_, err := f.Do(l.ctx, l.a, "k", 500)
	require.ErrorIs(l.t, err, idempotency.ErrWaiting)
	require.ErrorIs(l.t, err, idempotency.ErrInProgress)
}

func awaitTests() ledgerTests {
	return ledgerTests{
		"Await_SuspendsUntilCompleteStep": func(t *testing.T, l ledger) {
			f, deadline := l.newAwaitingFlow(), l.clock.Now().Add(confirmTimeout)
			l.requireWaiting(f)
			l.clock.Advance(confirmTimeout - time.Hour) // This is longer than RerunWindow.
			l.requireWaiting(f)
			l.requireFlowError(idempotency.ErrWaiting)
			r := l.flowRecord("k")
			assert.Equal(t, idempotency.StatusWaiting, r.Status)
			assert.Equal(t, 1, r.Attempt)
			assert.Empty(t, r.Cause)
			assert.Equal(t, "confirm", r.Flow.Stuck)
			assert.WithinDuration(t, deadline, r.Flow.Deadline, 2*time.Minute)

			require.NoError(t, f.CompleteStep(l.ctx, l.b, "k", "confirm", confirmation{"paid"}))
			require.ErrorIs(t, f.CompleteStep(l.ctx, l.b, "k", "confirm", confirmation{"again"}), idempotency.ErrConflict)
			assert.Equal(t, idempotency.StatusRunning, l.flowRecord("k").Status)
			l.recoverUntilDone([]string{"k"}, f)
			l.requireFlowResult("paid")
			l.holds("order", "record")
			require.ErrorIs(t, f.FailStep(l.ctx, l.b, "k", "confirm", errWork), idempotency.ErrConflict)
		},
		"Await_RecordsTimeoutAsFinalError": func(t *testing.T, l ledger) {
			f := l.newAwaitingFlow()
			l.requireWaiting(f)
			l.clock.Advance(confirmTimeout + time.Hour)
			l.recoverUntilDone([]string{"k"}, f)
			l.requireFlowError(idempotency.ErrAwaitTimeout)
			l.holds("order", "cancel")
			require.ErrorIs(t, f.CompleteStep(l.ctx, l.b, "k", "confirm", confirmation{"late"}), idempotency.ErrConflict)
		},
		"Await_RejectsTimeoutThatIsNotPositive": func(t *testing.T, l ledger) {
			_, err := newFlow(func(ctx context.Context, _ int) (string, error) {
				return idempotency.Await[string](ctx, "confirm", 0)
			}).Do(l.ctx, l.a, "k", 500)
			require.ErrorContains(t, err, "timeout must be positive")
		},
		"Await_AcceptsForever": func(_ *testing.T, l ledger) {
			f := newFlow(func(ctx context.Context, _ int) (string, error) {
				return idempotency.Await[string](ctx, "confirm", idempotency.Forever)
			})
			l.requireWaiting(f)
			l.clock.Advance(10 * year)
			l.requireWaiting(f)
		},
		"FailStep_RunsCompensation": func(t *testing.T, l ledger) {
			f := l.newAwaitingFlow()
			l.requireWaiting(f)
			require.ErrorContains(t, f.FailStep(l.ctx, l.b, "k", "confirm", nil), "cause")
			require.NoError(t, f.FailStep(l.ctx, l.b, "k", "confirm", fmt.Errorf("support: %w", errWork)))
			l.recoverUntilDone([]string{"k"}, f)
			l.requireFlowError(errWork)
			l.holds("order", "cancel")
		},
		"CompleteStep_RejectsBadInputAndChangesNothing": func(t *testing.T, l ledger) {
			l.configure(idempotency.Options{MaxResult: 100})
			f, scoped := l.newAwaitingFlow(), l.b.Scope("checkout")
			require.ErrorIs(t, f.CompleteStep(l.ctx, l.b, "k", "confirm", confirmation{}), idempotency.ErrNotFound)
			l.requireWaiting(f)
			before := l.stored([]string{"checkout"}, "k")

			require.ErrorContains(t, f.CompleteStep(l.ctx, l.b, "k", "confirm", "paid"), "idemtest.confirmation")
			require.ErrorContains(t, f.CompleteStep(l.ctx, l.b, "k", "confirm", struct{ Cents int }{5}), `unknown member "Cents"`)
			require.ErrorContains(t, scoped.CompleteStep(l.ctx, "k", "confirm", idempotency.Raw(`{"receipt":5}`)), "JSON string")
			require.ErrorIs(t, f.CompleteStep(l.ctx, l.b, "k", "confirm", confirmation{strings.Repeat("x", 100)}), idempotency.ErrResultTooLarge)
			require.ErrorIs(t, f.CompleteStep(l.ctx, l.b, "k", "order", ""), idempotency.ErrConflict)
			err := f.CompleteStep(l.ctx, l.b, "k", "confrim", confirmation{})
			require.ErrorIs(t, err, idempotency.ErrInProgress)
			require.ErrorContains(t, err, `"confirm"`)
			l.abandon("plain")
			require.ErrorContains(t, l.b.FailStep(l.ctx, "plain", "confirm", errWork), "not a flow")
			assert.Equal(t, before, l.stored([]string{"checkout"}, "k"))

			require.NoError(t, scoped.CompleteStep(l.ctx, "k", "confirm", idempotency.Raw(`{"receipt":"paid"}`)))
			l.finishes(f, l.a, ran("paid"))
		},
		"CompleteStep_ReplacesValueThatDoesNotDecode": func(t *testing.T, l ledger) {
			f := newFlow(func(ctx context.Context, _ int) (string, error) {
				amounts, err := idempotency.Await[[]int](ctx, "confirm", confirmTimeout)
				return fmt.Sprint(amounts), err
			})
			l.requireWaiting(f)
			require.NoError(t, l.b.Scope("checkout").CompleteStep(l.ctx, "k", "confirm", idempotency.Raw(`["five"]`)))
			l.interrupted(f, "does not decode")
			require.NoError(t, f.CompleteStep(l.ctx, l.b, "k", "confirm", []int{5}))
			l.finishes(f, l.a, ran("[5]"))
		},
		"CompleteStep_JoinsTransaction": func(t *testing.T, l ledger) {
			f := l.newAwaitingFlow()
			l.requireWaiting(f)
			require.ErrorIs(t, l.db.Transaction(func(tx *gorm.DB) error {
				require.NoError(t, f.FailStep(l.ctx, l.a.WithTx(tx), "k", "confirm", errWork))
				return errWork
			}), errWork)
			for _, outcome := range []error{errWork, nil} {
				l.requireFlowError(idempotency.ErrWaiting)
				_, err := idempotency.DoTx(l.ctx, l.a, request{Key: "webhook"}, func(ctx context.Context, _ *gorm.DB) (int, error) {
					require.NoError(t, f.CompleteStep(ctx, l.a, "k", "confirm", confirmation{"paid"}))
					return 0, outcome
				})
				require.ErrorIs(t, err, outcome)
			}
			l.finishes(f, l.b, ran("paid"))
		},
		"CompleteStep_RejectsRunningAttemptAndFencesExpiredOne": func(t *testing.T, l ledger) {
			var p provider
			finish := l.start(func(pause func() (string, error)) (result, error) {
				return l.checkout(&p, pause).Do(l.ctx, l.store(0, idempotency.Options{Lease: time.Hour}), "k", 500)
			})
			f := l.checkout(&p, nil)
			require.ErrorIs(t, f.CompleteStep(l.ctx, l.b, "k", "charge", "supplied"), idempotency.ErrInProgress)
			l.clock.Advance(2 * time.Hour)
			require.NoError(t, f.CompleteStep(l.ctx, l.b, "k", "charge", "supplied"))
			_, err := finish("stale", nil)
			require.ErrorIs(t, err, idempotency.ErrInProgress)
			l.finishes(f, l.b, ran("supplied 500"))
			l.holds("order", "record")
		},
		"CompleteStep_ResolvesOversizedResultOfAbandonedFlow": func(t *testing.T, l ledger) {
			l.configure(idempotency.Options{MaxResult: 100})
			var p provider
			f := l.checkout(&p, returns(strings.Repeat("x", 100), nil))
			l.interrupted(f, "Options.MaxResult is 100")
			l.clock.Advance(year)
			require.ErrorContains(t, f.CompleteStep(l.ctx, l.b, "k", "charge", 5), "string")
			require.NoError(t, f.CompleteStep(l.ctx, l.b, "k", "charge", "paid"))
			l.recoverUntilDone([]string{"k"}, f)
			l.requireFlowResult("paid 500")
			assert.Len(t, p.calls(), 1)
		},
		"FailStep_ResolvesFailingStepTx": func(t *testing.T, l ledger) {
			f := newFlow(func(ctx context.Context, _ int) (string, error) {
				_, _ = l.write(ctx, "order", returns("", nil))
				_, err := l.write(ctx, "reserve", returns("", errWork))
				_, _ = l.write(ctx, "cancel", returns("", nil))
				return err.Error(), nil
			})
			l.interrupted(f, errWork.Error())
			require.NoError(t, f.FailStep(l.ctx, l.b, "k", "reserve", errors.New("out of stock")))
			l.finishes(f, l.a, ran("out of stock"))
			l.holds("order", "cancel")
		},
		"CompleteStep_AcceptsOneOfConcurrentCalls": func(t *testing.T, l ledger) {
			f := l.newAwaitingFlow()
			l.requireWaiting(f)
			defer l.recovering(l.a, f)()
			var acceptedCount, acceptedIndex atomic.Int32
			l.race(8, func(i int, s *idempotency.Store) {
				if err := f.CompleteStep(l.ctx, s, "k", "confirm", confirmation{fmt.Sprint(i)}); err != nil {
					assert.ErrorIs(t, err, idempotency.ErrConflict)
					return
				}
				acceptedCount.Add(1)
				acceptedIndex.Store(int32(i))
			})
			require.EqualValues(t, 1, acceptedCount.Load())
			l.recoverUntilDone([]string{"k"}, f)
			l.requireFlowResult(fmt.Sprint(acceptedIndex.Load()))
		},
	}
}
