package idemtest

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/repository"
)

// beforeSwap runs a function between a caller's read and its Swap.
type beforeSwap struct {
	repository.Repository
	run func()
}

func (r beforeSwap) Swap(ctx context.Context, changes []repository.Change) ([]repository.Entry, error) {
	r.run()
	return r.Repository.Swap(ctx, changes)
}

// stalled starts work whose lease has lapsed, as if its process were paused.
func (e *env) stalled(key string) ending {
	end := e.hold(e.store(0, idempotency.Options{Lease: time.Hour}), request{Key: key})
	e.clock.Advance(time.Hour)
	e.refused(e.b, request{Key: key, Rerun: true}, idempotency.ErrInProgress)
	e.clock.Advance(time.Microsecond)
	return end
}

func leaseTests() tests {
	k, rerun := request{Key: "k"}, request{Key: "k", Rerun: true}
	return tests{
		"AbandonedKeyNeverExpires": func(t *testing.T, e *env) {
			e.configure(idempotency.Options{TTL: time.Hour})
			e.abandon("k")
			e.clock.Advance(year)
			_, err := e.b.Purge(e.ctx)
			require.NoError(t, err)
			e.refused(e.b, k, idempotency.ErrAbandoned)
			assert.False(t, e.reserve(e.b, "k"))
			require.NoError(t, e.a.MarkDone(e.ctx, "k", nil))
			assert.Equal(t, e.clock.Now().Add(time.Hour), e.record("k").ExpiresAt, "the TTL counts from the outcome")
		},
		"OneOf20TakesOver": func(t *testing.T, e *env) {
			e.configure(idempotency.Options{Wait: time.Minute})
			var downstream string
			_, err := idempotency.Do(e.ctx, e.a, k, func(ctx context.Context) (string, error) {
				downstream = idempotency.DeriveKey(ctx, "charge")
				return "", idempotency.Unknown(errWork)
			})
			require.ErrorIs(t, err, errWork)
			var runs atomic.Int32
			e.race(20, func(_ int, s *idempotency.Store) {
				got, err := idempotency.Do(e.ctx, s, rerun, func(ctx context.Context) (string, error) {
					runs.Add(1)
					return fmt.Sprint(idempotency.Attempt(ctx), " ", idempotency.DeriveKey(ctx, "charge")), nil
				})
				assert.NoError(t, err)
				assert.Equal(t, "2 "+downstream, got.Value)
			})
			assert.EqualValues(t, 1, runs.Load())
		},
		"AFailedRerunLeavesItAbandoned": func(t *testing.T, e *env) {
			e.abandon("k")
			_, err := e.do(e.a, rerun, "", idempotency.Retryable(errWork))
			require.ErrorIs(t, err, errWork)
			e.refused(e.b, k, idempotency.ErrAbandoned)
			e.gets(e.b, rerun, ran("again"))
			assert.Equal(t, 3, e.record("k").Attempt)
		},
		"ACancelledTakeoverGoesBackToAbandoned": func(t *testing.T, e *env) {
			e.abandon("k")
			ctx, cancel := context.WithCancel(e.ctx)
			defer cancel()
			s, err := idempotency.New(cancelAfterSwap{e.on[0].Repository, cancel}, nil)
			require.NoError(t, err)
			_, err = idempotency.Do(ctx, s, rerun, func(context.Context) (string, error) { return "", errWork })
			require.ErrorIs(t, err, context.Canceled)
			for e.record("k").Status != idempotency.StatusAbandoned {
				time.Sleep(5 * time.Millisecond)
			}
			assert.Equal(t, 1, e.record("k").Attempt)
		},
		"AReplacedHolderChangesNothing": func(t *testing.T, e *env) {
			for i, failure := range []error{nil, idempotency.Retryable(errWork), errWork, idempotency.Final(errWork)} {
				r := request{Key: fmt.Sprint(i), Rerun: true}
				wake := e.stalled(r.Key)
				successor := e.hold(e.b, r)
				got, err := wake("stale", failure)
				require.ErrorIs(t, err, idempotency.ErrLeaseLost)
				assert.False(t, got.Stored)
				e.refused(e.a, r, idempotency.ErrInProgress)
				e.succeeds(successor, "fresh")
				e.gets(e.a, r, replayed("fresh"))
			}
		},
		"ALostLeaseCancelsTheWork": func(t *testing.T, e *env) {
			// Renewals block until the takeover has committed, because an earlier one would prevent it.
			renewalGate, allowRenewals := context.WithCancel(e.ctx)
			defer allowRenewals()
			e.on[0].Repository = beforeSwap{e.on[0].Repository, func() { <-renewalGate.Done() }}
			s := e.store(0, idempotency.Options{Lease: 3 * time.Second})
			_, err := idempotency.Do(e.ctx, s, k, func(ctx context.Context) (string, error) {
				e.clock.Advance(time.Minute)
				e.gets(e.b, rerun, ran("again"))
				allowRenewals()
				<-ctx.Done()
				assert.ErrorIs(t, context.Cause(ctx), idempotency.ErrLeaseLost)
				return "", ctx.Err()
			})
			require.ErrorIs(t, err, idempotency.ErrLeaseLost)
			e.gets(e.b, k, replayed("again"))
		},
		"ALateResultStandsIfItComesFirst": func(t *testing.T, e *env) {
			wake := e.stalled("k")
			s, err := idempotency.New(beforeSwap{e.on[1].Repository, func() { e.succeeds(wake, "late") }}, nil)
			require.NoError(t, err)
			e.gets(s, rerun, replayed("late"))
		},
	}
}

type cancelAfterSwap struct {
	repository.Repository
	cancel func()
}

func (r cancelAfterSwap) Swap(ctx context.Context, changes []repository.Change) ([]repository.Entry, error) {
	defer r.cancel()
	return r.Repository.Swap(ctx, changes)
}
