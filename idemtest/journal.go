package idemtest

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

const (
	longFlowStepCount = 12
	largeResultSize   = 6000
)

// newLongFlow returns a flow whose journal does not fit in its record. It counts the steps
// that run in runCount, and ends by calling last.
func (l ledger) newLongFlow(runCount *int, last func(context.Context) (string, error)) *flow {
	return newFlow(func(ctx context.Context, _ int) (string, error) {
		for i := range longFlowStepCount {
			expected := fmt.Sprint(i, strings.Repeat("x", largeResultSize))
			run := func() (string, error) {
				*runCount++
				return expected, nil
			}
			var got string
			var err error
			if i < longFlowStepCount/2 {
				got, err = idempotency.Step(ctx, "call", func(context.Context, string) (string, error) { return run() })
			} else {
				got, err = idempotency.StepTx(ctx, "write", func(context.Context, *gorm.DB) (string, error) { return run() })
			}
			if err != nil {
				return "", err
			}
			assert.Equal(l.t, expected, got)
		}
		return last(ctx)
	})
}

// measureValues returns the total size of the values of all stored records, live or not.
func (l ledger) measureValues() (size int) {
	repo := l.on[0].Repository
	for listed, err := range repo.Scan(l.ctx, repository.All) {
		require.NoError(l.t, err)
		found, err := repo.Get(l.ctx, []model.ID{listed.ID})
		require.NoError(l.t, err)
		size += len(found[0].Result)
	}
	return size
}

func awaitString(ctx context.Context) (string, error) {
	return idempotency.Await[string](ctx, "confirm", time.Hour)
}

// newPatchedFlow returns a flow of the steps "order" and "charge". If isPatched, it has the
// step "screen" between them. Its step failingStep fails.
func (l ledger) newPatchedFlow(isPatched bool, failingStep string) *flow {
	return newFlow(func(ctx context.Context, _ int) (string, error) {
		var path []string
		runStep := func(name string) {
			path = append(path, name)
			_, _ = idempotency.Step(ctx, name, func(context.Context, string) (int, error) {
				if name == failingStep {
					return 0, errWork
				}
				return 0, nil
			})
		}
		runStep("order")
		if isPatched && idempotency.Patched(ctx, "screening") {
			runStep("screen")
		}
		runStep("charge")
		if isPatched && idempotency.Patched(ctx, "screening") {
			runStep("report")
		}
		return strings.Join(path, " "), nil
	})
}

func journalTests() ledgerTests {
	return ledgerTests{
		"LongFlow_ResumesFromStepRowsAndErasesThem": func(t *testing.T, l ledger) {
			l.a, l.b = l.encrypting(0, 1), l.encrypting(1, 1)
			var runCount int
			f := l.newLongFlow(&runCount, awaitString)
			l.requireWaiting(f)
			assert.Less(t, len(l.stored([]string{"checkout"}, "k").Result), 3*largeResultSize)
			assert.Greater(t, l.measureValues(), longFlowStepCount*largeResultSize)
			assert.Equal(t, []string{"checkout|k"}, l.listed(l.b))
			assert.Len(t, l.flowRecord("k").Flow.Steps, longFlowStepCount+1)
			require.ErrorIs(t, f.CompleteStep(l.ctx, l.b, "k", "call", ""), idempotency.ErrConflict)

			require.NoError(t, f.CompleteStep(l.ctx, l.b, "k", "confirm", "paid"))
			l.finishes(f, l.b, ran("paid"))
			assert.Equal(t, longFlowStepCount, runCount)
			assert.Less(t, l.measureValues(), 100)
			assert.Equal(t, []string{"checkout|k"}, l.listed(l.b))
		},
		"MarkDone_EndsFlowBetweenAttemptsAndErasesStepRows": func(t *testing.T, l ledger) {
			f := l.newLongFlow(new(int), func(context.Context) (string, error) { panic("boom") })
			require.Panics(t, func() { _, _ = f.Do(l.ctx, l.a, "k", 500) })
			require.NoError(t, l.b.Scope("checkout").MarkDone(l.ctx, "k", idempotency.Raw(`"resolved"`)))
			l.requireFlowResult("resolved")
			assert.Less(t, l.measureValues(), 100)
		},
		"LongFlow_ReplacedAttemptLeavesNoStepRow": func(t *testing.T, l ledger) {
			newSlowFlow := func(first func() (string, error)) *flow {
				return newFlow(func(ctx context.Context, _ int) (string, error) {
					_, _ = idempotency.Step(ctx, "charge", func(context.Context, string) (string, error) { return first() })
					return idempotency.Step(ctx, "record", func(context.Context, string) (string, error) { return "done", nil })
				})
			}
			finish := l.start(func(pause func() (string, error)) (result, error) {
				return newSlowFlow(pause).Do(l.ctx, l.store(0, idempotency.Options{Lease: time.Hour}), "k", 500)
			})
			l.clock.Advance(2 * time.Hour)
			l.finishes(newSlowFlow(returns("", nil)), l.b, ran("done"))
			_, err := finish(strings.Repeat("x", 10*largeResultSize), nil)
			requireCause(t, err, idempotency.ErrLeaseLost)
			assert.Less(t, l.measureValues(), 100)
		},
		"Do_LimitsInputAndEachResultSeparately": func(t *testing.T, l ledger) {
			const limit = 50_000
			l.configure(idempotency.Options{MaxResult: limit})
			f := idempotency.NewFlow("checkout", func(ctx context.Context, input string) (int, error) {
				echo, _ := idempotency.Step(ctx, "charge", func(context.Context, string) (string, error) { return input, nil })
				_, err := awaitString(ctx)
				return len(input) + len(echo), err
			})
			input := strings.Repeat("x", limit-100)
			_, err := f.Do(l.ctx, l.a, "k", input)
			require.ErrorIs(t, err, idempotency.ErrWaiting)
			assert.Less(t, len(l.stored([]string{"checkout"}, "k").Result), 1000)
			require.NoError(t, f.CompleteStep(l.ctx, l.b, "k", "confirm", ""))
			got, err := f.Do(l.ctx, l.b, "k", input)
			require.NoError(t, err)
			assert.Equal(t, 2*len(input), got.Value)
		},
		"Patched_IsFalseForRunPastThatPoint": func(_ *testing.T, l ledger) {
			l.interrupted(l.newPatchedFlow(false, "charge"), errWork.Error())
			l.finishes(l.newPatchedFlow(true, ""), l.b, ran("order charge"))
		},
		"Patched_StaysTrueOnEveryAttempt": func(_ *testing.T, l ledger) {
			l.interrupted(l.newPatchedFlow(false, "order"), errWork.Error())
			l.interrupted(l.newPatchedFlow(true, "screen"), errWork.Error())
			l.interrupted(l.newPatchedFlow(true, "report"), errWork.Error())
			l.finishes(l.newPatchedFlow(true, ""), l.b, ran("order screen charge report"))
		},
	}
}
