package idemtest

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// recovering runs Recover until stop is called.
func (l ledger) recovering(s *idempotency.Store, flows ...idempotency.Recoverable) (stop func()) {
	ctx, cancel := context.WithCancel(l.ctx)
	returned := make(chan error)
	go func() { returned <- s.Recover(ctx, flows...) }()
	return func() {
		cancel()
		require.NoError(l.t, <-returned)
	}
}

// recoverUntilDone runs Recover on both instances until the keys have finished.
func (l ledger) recoverUntilDone(keys []string, f *flow) {
	defer l.recovering(l.a, f)()
	defer l.recovering(l.b, f)()
	for _, key := range keys {
		for l.flowRecord(key).Status != idempotency.StatusDone {
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// interruptAll starts flows that fail at once, each with its index as its input.
func (l ledger) interruptAll(s *idempotency.Store, keys []string) {
	f := newFlow(func(context.Context, int) (string, error) { return "", errWork })
	l.race(len(keys), func(i int, _ *idempotency.Store) {
		_, err := f.Start(l.ctx, s, keys[i], i)
		assert.NoError(l.t, err)
		_, err = f.Do(l.ctx, s, keys[i], i)
		assert.ErrorContains(l.t, err, errWork.Error())
	})
}

func recoverTests() ledgerTests {
	return ledgerTests{
		"RecoverFinishesACrashedFlowWithItsInput": func(t *testing.T, l ledger) {
			var p provider
			l.start(func(pause func() (string, error)) (result, error) {
				return l.checkout(&p, pause).Do(l.ctx, l.store(0, idempotency.Options{Lease: time.Hour}), "k", 500)
			})
			l.clock.Advance(2 * time.Hour)
			l.recoverUntilDone([]string{"k"}, l.checkout(&p, returns("paid", nil)))
			l.finishes(newFlow(nil), l.a, replayed("paid 500"))
			l.holds("order", "record")
			assert.Len(t, p.calls(), 2)
			assert.Len(t, slices.Compact(p.calls()), 1)
		},
		"RecoverersShareTheFlowsWithBoundedConcurrency": func(t *testing.T, l ledger) {
			keys := numbered(50)
			l.interruptAll(l.a, keys)
			var runs, running atomic.Int32
			l.recoverUntilDone(keys, newFlow(func(context.Context, int) (string, error) {
				runs.Add(1)
				defer running.Add(-1)
				assert.LessOrEqual(t, running.Add(1), int32(2*16))
				time.Sleep(200 * time.Millisecond)
				return "", nil
			}))
			assert.EqualValues(t, len(keys), runs.Load())
		},
		"FlowsThatFailOrPanicNeitherSpinNorStarveTheOthers": func(t *testing.T, l ledger) {
			keys := numbered(40)
			l.interruptAll(l.a, keys)
			var failures atomic.Int32
			f := newFlow(func(_ context.Context, i int) (string, error) {
				if i < 5 {
					return "", nil
				}
				if failures.Add(1); i%2 == 0 {
					panic("boom")
				}
				return "", errWork
			})
			defer l.recovering(l.b, f)()
			reaches := func(want int32) {
				require.Eventually(t, func() bool { return failures.Load() >= want }, time.Minute, 10*time.Millisecond)
				time.Sleep(1500 * time.Millisecond) // This allows one more poll.
				require.Equal(t, want, failures.Load())
			}
			reaches(35)
			assert.Len(t, l.listed(l.b, idempotency.StatusDone), 5)
			l.clock.Advance(300 * time.Millisecond)
			reaches(70)
			l.clock.Advance(300 * time.Millisecond) // The pause has grown.
			reaches(70)
		},
		"RecoverKeepsToItsScopeItsFlowsAndTheWindow": func(t *testing.T, l ledger) {
			l.interruptAll(l.a.Scope("ann"), []string{"old"})
			l.clock.Advance(24 * time.Hour)
			l.interruptAll(l.a.Scope("bob"), []string{"k"})
			l.startFlow(l.ctx, idempotency.NewFlow[int, string]("refund", nil), l.a.Scope("ann"), "k")
			l.interruptAll(l.a.Scope("ann").Scope("inner"), []string{"k"})

			f := newFlow(func(context.Context, int) (string, error) { return "", nil })
			stop := l.recovering(l.b.Scope("ann"), f)
			require.Eventually(t, func() bool { return len(l.listed(l.b, idempotency.StatusDone)) > 0 }, time.Minute, 10*time.Millisecond)
			stop()
			assert.Equal(t, []string{"ann|inner|checkout|k"}, l.listed(l.b, idempotency.StatusDone))
			require.ErrorContains(t, l.a.Recover(l.ctx, f, f), "two flows")
		},
	}
}
