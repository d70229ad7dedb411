package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/response"
	"github.com/idempotency/idempotency/repository/memrepo"
)

var errProviderDown = errors.New("the provider is down")

func abandonKey(ctx context.Context, t *testing.T, s *idempotency.Store, r idempotency.Request) {
	t.Helper()
	_, err := idempotency.Do(ctx, s, r, func(context.Context) (string, error) { return "", idempotency.Unknown(errProviderDown) })
	require.ErrorIs(t, err, errProviderDown)
}

func newStoreWithAbandonedKeys(t *testing.T, keyCount int) *idempotency.Store {
	t.Helper()
	s, err := idempotency.New(memrepo.New(nil), &idempotency.Options{MaxResult: 100})
	require.NoError(t, err)
	for i := range keyCount {
		abandonKey(t.Context(), t, s, idempotency.Request{Key: fmt.Sprint(i)})
	}
	return s
}

func TestReconcile_FailureSkipsOnlyItsRecord(t *testing.T) {
	for _, test := range []struct {
		expected string
		fail     func() (idempotency.Resolution, error)
	}{
		{"the provider is down", func() (idempotency.Resolution, error) { return idempotency.ResolveFree(), errProviderDown }},
		{"still running", func() (idempotency.Resolution, error) { return idempotency.Resolution{}, idempotency.ErrInProgress }},
		{"panic: defect", func() (idempotency.Resolution, error) { panic("defect") }},
		{"nothing to resume", func() (idempotency.Resolution, error) { return idempotency.ResolveResume(), nil }},
		{"err is nil", func() (idempotency.Resolution, error) { return idempotency.ResolveFinal(nil), nil }},
		{"MaxResult is 100", func() (idempotency.Resolution, error) { return idempotency.ResolveDone(make([]int, 100)), nil }},
		{"stored whole", func() (idempotency.Resolution, error) { return idempotency.ResolveDone(struct{ id int }{1}), nil }},
	} {
		t.Run(test.expected, func(t *testing.T) {
			s := newStoreWithAbandonedKeys(t, 3)
			resolvedCount, err := s.Reconcile(t.Context(), idempotency.Filter{}, func(_ context.Context, r idempotency.Record) (idempotency.Resolution, error) {
				if r.Key == "1" {
					return test.fail()
				}
				return idempotency.ResolveFree(), nil
			})
			assert.EqualValues(t, 2, resolvedCount)
			require.ErrorContains(t, err, test.expected)
			require.NotErrorIs(t, err, idempotency.ErrInProgress)
			keyErr, ok := errors.AsType[*idempotency.KeyError](err)
			require.True(t, ok)
			record, err := s.Get(t.Context(), keyErr.Key)
			require.NoError(t, err)
			assert.Equal(t, idempotency.StatusAbandoned, record.Status)
		})
	}
}

func TestReconcile_BoundsConcurrencyAndStopsWhenCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStoreWithAbandonedKeys(t, 200)
		ctx, cancel := context.WithTimeout(t.Context(), 2500*time.Millisecond)
		defer cancel()
		var callCount atomic.Int64
		resolvedCount, err := s.Reconcile(ctx, idempotency.Filter{}, func(context.Context, idempotency.Record) (idempotency.Resolution, error) {
			callCount.Add(1)
			time.Sleep(time.Second)
			return idempotency.ResolveFree(), nil
		})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		assert.Equal(t, []int64{3 * 16, 2 * 16}, []int64{callCount.Load(), resolvedCount})
	})
}

func TestResolve_RejectsResultOfWrongKind(t *testing.T) {
	httpResponse, grpcReply := idempotency.Raw((&response.Stored{Code: 201}).Encode()), idempotency.Raw((&response.Stored{Code: 5}).Encode())
	results := map[string]idempotency.Raw{"": idempotency.Raw(`"receipt"`), response.KindHTTP: httpResponse, response.KindGRPC: grpcReply}
	for _, test := range []struct{ name, kind, label string }{
		{"Do", "", "charge"},
		{"Do with a label like an adapter's", "", "HTTP POST /v1/charges"},
		{"HTTP", response.KindHTTP, "charge"},
		{"gRPC", response.KindGRPC, ""},
	} {
		t.Run(test.name, func(t *testing.T) {
			s := newStoreWithAbandonedKeys(t, 0)
			abandonKey(engine.WithResultKind(t.Context(), test.kind), t, s, idempotency.Request{Key: "k", Label: test.label})
			if test.kind != "" {
				require.ErrorContains(t, s.Resolve(t.Context(), "k", idempotency.ResolveFinal(errProviderDown)), "idem"+test.kind+".EncodeResponse")
			}
			for _, store := range []func(context.Context, string, idempotency.Raw) error{s.MarkDone, s.ReplaceResult} {
				for kind, result := range results {
					if kind != test.kind {
						require.ErrorContains(t, store(t.Context(), "k", result), "could not replay")
					}
				}
				require.NoError(t, store(t.Context(), "k", results[test.kind]))
			}
		})
	}
}
