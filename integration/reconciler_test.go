package integration

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

var (
	errCardDeclined = errors.New("card declined")
	errNoSuchCharge = errors.New("no such charge")
)

// chargeLedger is a payment provider's record of charges, by idempotency key.
type chargeLedger struct{ outcomes sync.Map }

// FindCharge returns the receipt, errCardDeclined or errNoSuchCharge.
func (l *chargeLedger) FindCharge(_ context.Context, key string) (receipt string, err error) {
	switch outcome, _ := l.outcomes.Load(key); outcome := outcome.(type) {
	case string:
		return outcome, nil
	case error:
		return "", outcome
	}
	return "", errNoSuchCharge
}

// reconcileCharges is the code that docs/operating.md shows.
func reconcileCharges(ctx context.Context, store *idempotency.Store, provider *chargeLedger) (int64, error) {
	filter := idempotency.Filter{Label: "charge", OlderThan: 10 * time.Minute}
	return store.Reconcile(ctx, filter, func(ctx context.Context, r idempotency.Record) (idempotency.Resolution, error) {
		receipt, err := provider.FindCharge(ctx, r.DeriveKey("charge"))
		switch {
		case err == nil:
			return idempotency.ResolveDone(receipt), nil
		case errors.Is(err, errCardDeclined):
			return idempotency.ResolveFinal(err), nil
		case errors.Is(err, errNoSuchCharge):
			return idempotency.ResolveFree(), nil
		}
		return idempotency.Resolution{}, err // The key stays abandoned until the next run.
	})
}

func TestReconcile_RecoversFromProviderOutage(t *testing.T) {
	t.Parallel()
	const keyCount = 3000
	testdb.Each(t, []string{"postgres", "redis"}, func(t *testing.T, p testdb.Place) {
		clock, provider := idemtest.NewClock(), &chargeLedger{}
		store := testdb.Wrap(t, p.Repository(t, p.Connect(t), clock.Now), idempotency.Options{TTL: time.Hour})
		payAll := func(charge func(ctx context.Context, index int) (string, error), check func(index int, receipt string, err error)) {
			var group errgroup.Group
			group.SetLimit(256)
			for i := range keyCount {
				group.Go(func() error {
					request := idempotency.Request{Key: "order", Payload: i, Label: "charge"}
					got, err := idempotency.Do(t.Context(), store.Scope(fmt.Sprint("user", i)).Scope("pay"), request,
						func(ctx context.Context) (string, error) { return charge(ctx, i) })
					check(i, got.Value, err)
					return nil
				})
			}
			require.NoError(t, group.Wait())
		}
		// Of each three requests, one is charged, one is declined and one never arrives.
		payAll(func(ctx context.Context, index int) (string, error) {
			provider.outcomes.Store(idempotency.DeriveKey(ctx, "charge"), []any{fmt.Sprint("receipt", index), errCardDeclined, nil}[index%3])
			return "", errHungUp
		}, func(_ int, _ string, err error) { assert.ErrorIs(t, err, errHungUp) })
		require.NoError(t, store.Drain(t.Context()))

		clock.Advance(2 * time.Hour)
		startedAt := time.Now()
		resolvedCount, err := reconcileCharges(t.Context(), store, provider)
		t.Log("reconciled in", time.Since(startedAt))
		require.NoError(t, err)
		assert.EqualValues(t, keyCount, resolvedCount)

		payAll(func(context.Context, int) (string, error) { return "new charge", nil }, func(index int, receipt string, err error) {
			assert.Equal(t, []string{fmt.Sprint("receipt", index), "", "new charge"}[index%3], receipt)
			assert.ErrorIs(t, err, []error{nil, errCardDeclined, nil}[index%3])
		})
	})
}
