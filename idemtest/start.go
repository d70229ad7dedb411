package idemtest

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

// startFlow starts f with the input 500, and requires that the key was free.
func (l ledger) startFlow(ctx context.Context, f *flow, s *idempotency.Store, key string) {
	l.t.Helper()
	isNew, err := f.Start(ctx, s, key, 500)
	require.NoError(l.t, err)
	require.True(l.t, isNew)
}

// requireFlowError requires Get to return expected for the key "k".
func (l ledger) requireFlowError(expected error) {
	l.t.Helper()
	_, err := newFlow(nil).Get(l.ctx, l.b, "k")
	require.ErrorIs(l.t, err, expected)
}

// requireFlowResult requires Get to return expected for the key "k".
func (l ledger) requireFlowResult(expected string) {
	l.t.Helper()
	got, err := newFlow(nil).Get(l.ctx, l.b, "k")
	require.NoError(l.t, err)
	require.Equal(l.t, replayed(expected), got)
}

func startTests() ledgerTests {
	return ledgerTests{
		"Start_RecordsFlowOnceAndRecoverRunsIt": func(t *testing.T, l ledger) {
			var p provider
			f := l.checkout(&p, returns("paid", nil)).WithOptions(idempotency.FlowOptions{TTL: time.Hour})
			l.requireFlowError(idempotency.ErrNotFound)
			var newCount atomic.Int32
			l.race(8, func(_ int, s *idempotency.Store) {
				isNew, err := f.Start(l.ctx, s, "k", 500)
				if assert.NoError(t, err) && isNew {
					newCount.Add(1)
				}
			})
			assert.EqualValues(t, 1, newCount.Load())
			l.requireFlowError(idempotency.ErrInProgress)
			l.holds()

			l.recoverUntilDone([]string{"k"}, f)
			l.requireFlowResult("paid 500")
			l.holds("order", "record")
			r := l.flowRecord("k")
			assert.Equal(t, 1, r.Attempt)
			assert.Equal(t, l.clock.Now().Add(time.Hour), r.ExpiresAt)

			isNew, err := f.Start(l.ctx, l.a, "k", 500)
			require.NoError(t, err)
			assert.False(t, isNew)
			_, err = f.Start(l.ctx, l.a, "k", 501)
			require.ErrorIs(t, err, idempotency.ErrMismatch)
		},
		"Start_JoinsTransaction": func(t *testing.T, l ledger) {
			f := newFlow(func(context.Context, int) (string, error) { return "published", nil })
			for _, outcome := range []error{errWork, nil} {
				err := l.db.Transaction(func(tx *gorm.DB) error {
					l.startFlow(l.ctx, f, l.a.WithTx(tx), "WithTx")
					return outcome
				})
				require.ErrorIs(t, err, outcome)
				_, err = idempotency.DoTx(l.ctx, l.a, request{Key: "outer"}, func(ctx context.Context, _ *gorm.DB) (int, error) {
					l.startFlow(ctx, f, l.a, "DoTx")
					return 0, outcome
				})
				require.ErrorIs(t, err, outcome)
				_, err = idempotency.NewFlow("outer", func(ctx context.Context, _ int) (int, error) {
					return idempotency.StepTx(ctx, "order", func(ctx context.Context, _ *gorm.DB) (int, error) {
						l.startFlow(ctx, f, l.a, "StepTx")
						return 0, outcome
					})
				}).Do(l.ctx, l.a, "k", 0)
				require.ErrorIs(t, err, outcome)
				if outcome != nil {
					require.Empty(t, l.listed(l.b.Scope("checkout")))
				}
			}
			l.recoverUntilDone([]string{"WithTx", "DoTx", "StepTx"}, f)
		},
		"Start_RollsBackWithFinalError": func(t *testing.T, l ledger) {
			_, err := idempotency.DoTx(l.ctx, l.a, request{Key: "outer"}, func(ctx context.Context, _ *gorm.DB) (int, error) {
				l.startFlow(ctx, newFlow(nil), l.a, "k")
				return 0, idempotency.Final(errWork)
			})
			require.ErrorIs(t, err, errWork)
			l.requireFlowError(idempotency.ErrNotFound)
		},
		"Start_FlowSurvivesFailureOfFirstAttempt": func(_ *testing.T, l ledger) {
			f := newFlow(func(context.Context, int) (string, error) { return "", errWork })
			l.startFlow(l.ctx, f, l.a, "k")
			l.interrupted(f, errWork.Error())
		},
		"Start_RejectsKeyThatDoMayStillRelease": func(t *testing.T, l ledger) {
			finish := l.start(func(pause func() (string, error)) (result, error) {
				return newFlow(func(context.Context, int) (string, error) { return pause() }).Do(l.ctx, l.a, "k", 500)
			})
			_, err := newFlow(nil).Start(l.ctx, l.b, "k", 500)
			require.ErrorIs(t, err, idempotency.ErrInProgress)
			_, err = finish("", errWork)
			require.ErrorIs(t, err, errWork)
			l.startFlow(l.ctx, newFlow(nil), l.b, "k")
		},
		"Start_FlowRunsAfterDelayLongerThanRerunWindow": func(_ *testing.T, l ledger) {
			f := newFlow(func(context.Context, int) (string, error) { return "published", nil })
			l.startFlow(l.ctx, f, l.a, "k")
			l.clock.Advance(72 * time.Hour)
			l.recoverUntilDone([]string{"k"}, f)
		},
		"Do_FailureBeforeFirstStepReleasesKey": func(t *testing.T, l ledger) {
			failing := newFlow(func(ctx context.Context, _ int) (string, error) { return l.write(ctx, "order", returns("", errWork)) })
			_, err := failing.Do(l.ctx, l.a, "k", 499)
			require.ErrorIs(t, err, errWork)
			require.NotErrorIs(t, err, idempotency.ErrInProgress)
			require.Panics(t, func() {
				_, _ = newFlow(func(context.Context, int) (string, error) { panic("boom") }).Do(l.ctx, l.a, "k", 498)
			})
			l.finishes(l.checkout(&provider{}, returns("paid", nil)), l.b, ran("paid 500"))
			l.holds("order", "record")
		},
		"Do_InterruptedErrorHidesCause": func(t *testing.T, l ledger) {
			err := l.interruption(l.checkout(&provider{}, returns("", errWork)), errWork.Error())
			requireCause(t, err, errWork)
		},
		"Do_RejectsWriteBetweenSteps": func(t *testing.T, l ledger) {
			l.finishes(newFlow(func(ctx context.Context, _ int) (string, error) {
				assert.ErrorIs(t, l.add(l.db.WithContext(ctx), "between"), idempotency.ErrOutsideTx)
				return idempotency.Step(ctx, "call", func(ctx context.Context, _ string) (string, error) {
					return "", l.add(l.db.WithContext(ctx), "inside")
				})
			}), l.a, ran(""))
			l.holds("inside")
		},
		"Do_RejectsInputWithOmittedField": func(t *testing.T, l ledger) {
			type input struct {
				UserID int `json:"-"`
			}
			f := idempotency.NewFlow("checkout", func(context.Context, input) (int, error) { return 0, nil })
			_, err := f.Do(l.ctx, l.a, "k", input{UserID: 7})
			require.ErrorContains(t, err, "UserID")
			_, err = f.Start(l.ctx, l.a, "k", input{UserID: 7})
			require.ErrorContains(t, err, "UserID")
			_, err = f.Do(l.ctx, l.a, "k", input{})
			require.NoError(t, err)
		},
	}
}
