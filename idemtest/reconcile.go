package idemtest

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// reconcile requires Reconcile to succeed with resolve as its fn, and returns its count.
func (e *env) reconcile(s *idempotency.Store, f idempotency.Filter, resolve func(idempotency.Record) idempotency.Resolution) int64 {
	e.t.Helper()
	resolvedCount, err := s.Reconcile(e.ctx, f, func(_ context.Context, r idempotency.Record) (idempotency.Resolution, error) { return resolve(r), nil })
	assert.NoError(e.t, err)
	return resolvedCount
}

func resolveFree(idempotency.Record) idempotency.Resolution { return idempotency.ResolveFree() }

func reconcileTests() tests {
	return tests{
		"Reconcile_AppliesEachResolution": func(t *testing.T, e *env) {
			e.configure(idempotency.Options{TTL: time.Hour})
			resolutions := map[string]idempotency.Resolution{
				"charged": idempotency.ResolveDone("receipt"), "declined": idempotency.ResolveFinal(errWork),
				"unsent": idempotency.ResolveFree(), "undecided": {},
			}
			for key := range resolutions {
				e.abandon(key)
			}
			e.gets(e.a, request{Key: "done"}, ran("again"))
			e.hold(e.a, request{Key: "running"})
			assert.EqualValues(t, 3, e.reconcile(e.b, idempotency.Filter{}, func(r idempotency.Record) idempotency.Resolution {
				assert.Contains(t, resolutions, r.Key)
				return resolutions[r.Key]
			}))

			e.gets(e.a, request{Key: "charged"}, replayed("receipt"))
			assert.Equal(t, e.clock.Now().Add(time.Hour), e.record("charged").ExpiresAt)
			e.gets(e.a, request{Key: "unsent"}, ran("again"))
			e.refused(e.a, request{Key: "undecided"}, idempotency.ErrAbandoned)
			got, err := e.do(e.a, request{Key: "declined"}, "again", nil)
			require.ErrorIs(t, err, errWork)
			assert.True(t, got.Replayed)
		},
		"Reconcile_FiltersByScopeLabelAndAge": func(t *testing.T, e *env) {
			abandon := func(s *idempotency.Store, key, label string) {
				_, err := e.do(s, request{Key: key, Label: label}, "", errWork)
				require.ErrorIs(t, err, errWork)
			}
			abandon(e.a.Scope("ann").Scope("pay"), "selected", "charge")
			abandon(e.a.Scope("ann"), "other label", "charge back")
			abandon(e.a.Scope("anna"), "other scope", "charge")
			e.clock.Advance(time.Minute)
			abandon(e.a.Scope("ann"), "recent", "charge")
			assert.EqualValues(t, 1, e.reconcile(e.b.Scope("ann"), idempotency.Filter{Label: "charge", OlderThan: time.Minute}, resolveFree))
			assert.Equal(t, []string{"ann|pay|selected"}, e.listed(e.b, idempotency.StatusReleased))
		},
		"Reconcile_CountsEachKeyOnceAcrossInstances": func(t *testing.T, e *env) {
			for _, key := range numbered(20) {
				e.abandon(key)
			}
			var total atomic.Int64
			e.race(4, func(_ int, s *idempotency.Store) { total.Add(e.reconcile(s, idempotency.Filter{}, resolveFree)) })
			assert.EqualValues(t, 20, total.Load())
		},
		"Reconcile_SkipsKeyThatChangedDuringFn": func(t *testing.T, e *env) {
			e.abandon("completed")
			e.abandon("abandoned again")
			assert.Zero(t, e.reconcile(e.b, idempotency.Filter{}, func(r idempotency.Record) idempotency.Resolution {
				_, _ = e.do(e.a, request{Key: r.Key, Rerun: true}, "retried", map[string]error{"abandoned again": errWork}[r.Key])
				return idempotency.ResolveFree()
			}))
			e.gets(e.a, request{Key: "completed"}, replayed("retried"))
			e.refused(e.a, request{Key: "abandoned again"}, idempotency.ErrAbandoned)
		},
		"Record_DerivesTheKeyThatFnUsed": func(t *testing.T, e *env) {
			var sentKey string
			scoped := e.a.Scope("a\x1fb").Scope("c")
			_, err := idempotency.Do(e.ctx, scoped, request{Key: "k", Payload: 500}, func(ctx context.Context) (string, error) {
				sentKey = idempotency.DeriveKey(ctx, "charge")
				return "", errWork
			})
			require.ErrorIs(t, err, errWork)
			assert.EqualValues(t, 1, e.reconcile(e.b, idempotency.Filter{}, func(r idempotency.Record) idempotency.Resolution {
				assert.Equal(t, sentKey, r.DeriveKey("charge"))
				return idempotency.ResolveDone("receipt")
			}))
			done, err := scoped.Get(e.ctx, "k")
			require.NoError(t, err)
			assert.Equal(t, sentKey, done.DeriveKey("charge"))
		},
		"Backlog_MovesAbandonedRecordOfEarlierRelease": func(t *testing.T, e *env) {
			abandoned := write("abandoned", running, 1)
			abandoned.Result = []byte(`{"label":"charge"}`)
			e.put(abandoned)
			e.clock.Advance(2 * time.Hour)
			e.put(write("running", running, 1))
			before := e.record("abandoned")
			for range 2 {
				backlog, err := e.b.Backlog(e.ctx)
				require.NoError(t, err)
				assert.Equal(t, idempotency.Backlog{Abandoned: 1, OldestAbandoned: 2 * time.Hour}, backlog)
			}
			queued := e.scan(repository.Filter{MinExpiry: model.KeyQueue.Expiry(0), MaxExpiry: (model.KeyQueue + 1).Expiry(0) - 1})
			require.Len(t, queued, 1)
			assert.Equal(t, abandoned.Owner, queued[abandoned.ID].Owner)
			assert.Equal(t, before, e.record("abandoned"))
			assert.EqualValues(t, 1, e.reconcile(e.b, idempotency.Filter{Label: "charge"}, resolveFree))
			assert.Equal(t, []string{"abandoned"}, e.listed(e.b, idempotency.StatusReleased))
		},
		"RedactScopes_ErasesOnlyTheNamedScopes": func(t *testing.T, e *env) {
			shop := e.a.Scope("shop")
			for _, s := range []*idempotency.Store{
				shop, shop.Scope("ann"), shop.Scope("ann").Scope("pay"), shop.Scope("anna"), shop.Scope("ann\x1fx"),
				shop.Scope("bob"), shop.Scope("bob\x1fx"), e.a.Scope("ann"),
			} {
				e.gets(s, request{Key: "k"}, ran("again"))
			}
			_, err := shop.RedactScopes(e.ctx, "anna", "")
			require.ErrorIs(t, err, idempotency.ErrInvalidKey)
			_, err = e.do(shop.Scope("ann"), request{Key: "abandoned"}, "", errWork)
			require.ErrorIs(t, err, errWork)

			redactedCount, err := shop.RedactScopes(e.ctx, "ann", "bob\x1fx", "absent", "ann")
			assert.EqualValues(t, 3, redactedCount)
			incomplete, _ := errors.AsType[*idempotency.RedactError](err)
			assert.Equal(t, &idempotency.RedactError{Left: 1}, incomplete)
			assert.ElementsMatch(t, []string{"shop|k", "shop|ann|abandoned", "shop|anna|k", "shop|ann\x1fx|k", "shop|bob|k", "ann|k"},
				slices.DeleteFunc(e.listed(e.b), func(name string) bool { return name == "" }))
		},
	}
}
