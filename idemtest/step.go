package idemtest

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/repository"
)

func (l ledger) transactor(instance int) repository.Transactor {
	repo, _ := l.on[instance].Repository.(repository.Transactor)
	return repo
}

// txBeforeSwap is beforeSwap for a repository with transactions.
type txBeforeSwap struct {
	repository.Transactor
	run func()
}

func (r txBeforeSwap) Swap(ctx context.Context, changes []repository.Change) ([]repository.Entry, error) {
	return beforeSwap{r.Transactor, r.run}.Swap(ctx, changes)
}

// lostReplies makes every commit, and every Swap for which lose is true, seem to have failed.
type lostReplies struct {
	repository.Transactor
	lose func() bool
}

func (r lostReplies) Swap(ctx context.Context, changes []repository.Change) ([]repository.Entry, error) {
	entries, err := r.Transactor.Swap(ctx, changes)
	if r.lose() {
		return nil, repository.ErrUnavailable
	}
	return entries, err
}

func (r lostReplies) Begin(ctx context.Context, o repository.TxOptions) (repository.Tx, error) {
	tx, err := r.Transactor.Begin(ctx, o)
	return lostCommit{tx}, err
}

type lostCommit struct{ repository.Tx }

func (tx lostCommit) Commit(ctx context.Context, changes ...repository.Change) error {
	return errors.Join(tx.Tx.Commit(ctx, changes...), repository.ErrUnavailable)
}

// mail is a flow of one StepOnce, which answers as then does. It reports an abandoned step.
func mail(then func() (string, error)) *flow {
	return newFlow(func(ctx context.Context, _ int) (string, error) {
		id, err := idempotency.StepOnce(ctx, "mail", func(context.Context) (string, error) { return then() })
		if errors.Is(err, idempotency.ErrAbandoned) {
			return "perhaps sent", nil
		}
		return id, err
	})
}

func stepTests() ledgerTests {
	return ledgerTests{
		"AStepReturnsWhatAReplayWould": func(t *testing.T, l ledger) {
			type receipt struct {
				ID     int
				Secret string `json:"-"`
			}
			var seen []string
			f := func(end error) *flow {
				return newFlow(func(ctx context.Context, _ int) (string, error) {
					got, _ := idempotency.Step(ctx, "charge", func(context.Context, string) (receipt, error) { return receipt{len(seen), "s"}, nil })
					_, err := l.write(ctx, "refused", returns("", idempotency.Final(errWork)))
					seen = append(seen, fmt.Sprint(got, err, errors.Is(err, errWork)))
					return "", end
				})
			}
			l.interrupted(f(errWork), errWork.Error())
			assert.Equal(t, errWork.Error(), l.flowRecord("k").Flow.Steps[1].Error)
			l.finishes(f(nil), l.b, ran(""))
			assert.Equal(t, []string{"{0 } the work failed true", "{0 } the work failed true"}, seen)
			l.holds()
		},
		"Step_KeyDependsOnScopesKeyInputPositionAndName": func(t *testing.T, l ledger) {
			keys := map[string]bool{}
			f := newFlow(func(ctx context.Context, _ int) (string, error) {
				for _, name := range []string{"charge", "charge", "refund"} {
					_, _ = idempotency.Step(ctx, name, func(_ context.Context, key string) (int, error) {
						keys[key] = true
						return 0, nil
					})
				}
				return "", nil
			})
			_, plain := f.Do(l.ctx, l.a, "k", 500)
			_, other := f.Do(l.ctx, l.a, "other", 500)
			_, scoped := f.Do(l.ctx, l.a.Scope("s"), "k", 500)
			require.NoError(t, errors.Join(plain, other, scoped, l.a.Scope("checkout").Free(l.ctx, "k")))
			_, err := f.Do(l.ctx, l.a, "k", 501)
			require.NoError(t, err)
			assert.Len(t, keys, 12)
		},
		"AStepsWindowCountsFromItsStart": func(_ *testing.T, l ledger) {
			var p provider
			l.startFlow(l.ctx, newFlow(nil), l.a, "k")
			l.interrupted(newFlow(func(context.Context, int) (string, error) { return "", errWork }), errWork.Error())
			for range 2 {
				l.clock.Advance(20 * time.Hour)
				l.interrupted(l.checkout(&p, returns("", errWork)), errWork.Error())
			}
			l.clock.Advance(4 * time.Hour)
			assert.Equal(l.t, idempotency.StatusAbandoned, l.flowRecord("k").Status)
		},
		"AStepOnceRunsAgainOnlyAfterRetryable": func(_ *testing.T, l ledger) {
			l.interrupted(mail(returns("", idempotency.Retryable(errWork))), errWork.Error())
			l.finishes(mail(returns("", errWork)), l.b, ran("perhaps sent"))
		},
		"AStepOnceThatDiedIsAbandoned": func(_ *testing.T, l ledger) {
			l.start(func(pause func() (string, error)) (result, error) {
				return mail(pause).Do(l.ctx, l.store(0, idempotency.Options{Lease: time.Hour}), "k", 500)
			})
			l.clock.Advance(2 * time.Hour)
			l.finishes(mail(nil), l.b, ran("perhaps sent"))
		},
		"AWriteWhoseReplyIsLostRepeatsAndLosesNothing": func(t *testing.T, l ledger) {
			var swaps, lost, mails int
			s, err := idempotency.New(lostReplies{l.transactor(0), func() bool { swaps++; return swaps == lost }}, nil)
			require.NoError(t, err)
			f := newFlow(func(ctx context.Context, _ int) (string, error) {
				_, _ = l.write(ctx, "order", returns("", nil))
				return idempotency.StepOnce(ctx, "mail", func(context.Context) (string, error) { mails++; return "sent", nil })
			})
			// The first reply is to the order's commit. After each takeover come the mail's start and its end.
			for _, lost = range []int{0, 2, 3} {
				swaps = 0
				_, err := f.Do(l.ctx, s, "k", 500)
				require.ErrorIs(t, err, idempotency.ErrInProgress)
				require.ErrorContains(t, err, "was interrupted")
			}
			l.finishes(f, l.b, ran("sent"))
			l.holds("order")
			assert.Equal(t, 1, mails)
		},
		"CodeThatDiffersFromTheJournalRunsNothing": func(_ *testing.T, l ledger) {
			var p provider
			l.interrupted(l.checkout(&p, returns("", errWork)), errWork.Error())
			for reason, step := range map[string]func(context.Context) error{
				`the journal has StepTx "order"`: func(ctx context.Context) error { _, err := l.write(ctx, "renamed", nil); return err },
				`calls Step "order"`:             func(ctx context.Context) error { _, err := idempotency.Step[int](ctx, "order", nil); return err },
				"does not decode":                func(ctx context.Context) error { _, err := idempotency.StepTx[int](ctx, "order", nil); return err },
				"returned before step 1":         func(context.Context) error { return nil },
			} {
				err := l.interruption(newFlow(func(ctx context.Context, _ int) (string, error) { return "", step(ctx) }), reason)
				assert.Equal(l.t, idempotency.Redeliver, idempotency.ActionFor(err))
			}
			l.finishes(l.checkout(&p, returns("paid", nil)), l.b, ran("paid 500"))
			l.holds("order", "record")
		},
		"StepsDoNotNestAndNeedAFlow": func(t *testing.T, l ledger) {
			_, err := idempotency.StepOnce[int](l.ctx, "mail", nil)
			require.ErrorContains(t, err, "flow's function")
			var kept context.Context
			l.startFlow(l.ctx, newFlow(nil), l.a, "k")
			l.interrupted(newFlow(func(ctx context.Context, _ int) (string, error) {
				kept = context.WithoutCancel(ctx)
				return idempotency.StepTx(ctx, "outer", func(ctx context.Context, _ *gorm.DB) (string, error) {
					return idempotency.Step[string](ctx, "inner", nil)
				})
			}), "cannot nest or overlap")
			_, err = idempotency.Step[int](kept, "late", nil)
			require.ErrorContains(t, err, "after its flow had returned")
		},
	}
}
