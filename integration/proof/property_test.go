package proof

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
	"github.com/idempotency/idempotency/repository/memrepo"
)

// side is a repository with a store on it.
type side struct {
	repository.Repository
	store *idempotency.Store
}

type action func(context.Context, side) string

func TestEachBackendBehavesAsMemoryDoes(t *testing.T) {
	testdb.Each(t, testdb.All, func(t *testing.T, p testdb.Place) {
		clock := idemtest.NewClock()
		repos := []repository.Repository{memrepo.New(&memrepo.Options{Clock: clock.Now}), p.Repository(t, p.Connect(t), clock.Now)}
		rapid.Check(t, func(rt *rapid.T) {
			scope := testdb.Unique()
			keys := rapid.SliceOfNDistinct(rapid.OneOf(rapid.StringN(0, 20, -1), rapid.StringMatching(`[kK] ?`), rapid.StringN(498, 502, -1)),
				1, 4, rapid.ID).Draw(rt, "keys")
			var sides [2]side
			for i, repo := range repos {
				sides[i] = side{repo, testdb.Wrap(t, repo, idempotency.Options{TTL: 2 * time.Second, Lease: time.Hour, ManualPurge: true}).Scope(scope)}
			}
			same := func(a action) { require.Equal(rt, a(t.Context(), sides[0]), a(t.Context(), sides[1])) }
			rt.Repeat(map[string]func(*rapid.T){
				"store":      func(rt *rapid.T) { same(storeAction(rt, keys)) },
				"repository": func(rt *rapid.T) { same(repositoryAction(rt, scope, keys)) },
				"scan":       func(rt *rapid.T) { same(scanAction(rt, scope, keys)) },
				"clock": func(rt *rapid.T) {
					clock.Advance(rapid.SampledFrom([]time.Duration{time.Microsecond, time.Second, 10 * time.Minute}).Draw(rt, "by"))
				},
				"": func(*rapid.T) {
					for _, key := range keys {
						same(func(ctx context.Context, s side) string {
							r, err := s.store.Get(ctx, key)
							flow := r.Flow
							r.Flow = nil // It would print as an address.
							return fmt.Sprintf("%+v %+v %v", r, flow, err)
						})
					}
				},
			})
		})
	})
}

func storeAction(rt *rapid.T, keys []string) action {
	key, list := rapid.SampledFrom(keys).Draw(rt, "key"), rapid.SliceOfN(rapid.SampledFrom(keys), 0, 5).Draw(rt, "list")
	r := idempotency.Request{
		Key: key, Payload: rapid.IntRange(0, 1).Draw(rt, "payload"), Rerun: rapid.Bool().Draw(rt, "rerun"),
		TTL: rapid.SampledFrom([]time.Duration{0, time.Second, idempotency.Forever}).Draw(rt, "ttl"),
	}
	value := idempotency.Raw(rapid.SliceOf(rapid.Byte()).Draw(rt, "value"))
	failure := rapid.SampledFrom([]error{
		nil, errors.New("failed"), context.Canceled, idempotency.Retryable(errors.New("later")), idempotency.Final(errors.New("no")),
	}).Draw(rt, "failure")
	return []action{
		func(ctx context.Context, s side) string {
			return fmt.Sprint(idempotency.Do(ctx, s.store, r, func(context.Context) (idempotency.Raw, error) { return value, failure }))
		},
		func(ctx context.Context, s side) string { return fmt.Sprint(s.store.TryReserve(ctx, key)) },
		func(ctx context.Context, s side) string { return fmt.Sprint(s.store.ReserveAll(ctx, list)) },
		func(ctx context.Context, s side) string { return fmt.Sprint(s.store.Free(ctx, key)) },
		func(ctx context.Context, s side) string { return fmt.Sprint(s.store.MarkDone(ctx, key, value)) },
		func(ctx context.Context, s side) string { return fmt.Sprint(s.store.Purge(ctx)) },
		func(ctx context.Context, s side) string { return fmt.Sprint(s.store.ReplaceResult(ctx, key, value)) },
		func(ctx context.Context, s side) string { return fmt.Sprint(s.store.Redact(ctx)) },
	}[max(0, rapid.IntRange(-3, 7).Draw(rt, "call"))]
}

// repositoryAction writes as one of two owners, and so late and repeatedly.
func repositoryAction(rt *rapid.T, scope string, keys []string) action {
	owner := func() model.Token { return model.Token{rapid.ByteRange(1, 2).Draw(rt, "owner")} }
	state := func() model.State { return model.State(rapid.Int16Range(1, 3).Draw(rt, "state")) }
	var records []*model.Record
	var changes []repository.Change
	for _, key := range rapid.SliceOfNDistinct(rapid.SampledFrom(keys), 1, len(keys), rapid.ID).Draw(rt, "written") {
		r := &model.Record{
			ID: model.NewID([]string{scope}, key), Key: "k", State: state(), Owner: owner(), Attempt: 1, Version: model.Format1,
			LeaseUntil: 1e6, ExpiresAt: rapid.SampledFrom([]int64{1e6, 2e6, model.Never}).Draw(rt, "life"),
		}
		if r.State == model.Running && rapid.Bool().Draw(rt, "unfinished") {
			r.ExpiresAt = model.Unfinished
		}
		expect := repository.Expect{Owner: owner(), State: state()}
		expect.Lapsed = expect.State == model.Running && rapid.Bool().Draw(rt, "lapsed")
		records, changes = append(records, r), append(changes, repository.Change{Expect: expect, Next: r})
	}
	swap := rapid.Bool().Draw(rt, "swap")
	return func(ctx context.Context, s side) string {
		var entries []repository.Entry
		var err error
		if swap {
			entries, err = s.Swap(ctx, changes)
		} else {
			entries, err = s.Put(ctx, records)
		}
		text := fmt.Sprint(err)
		for i, e := range entries {
			text += fmt.Sprint(e.Is(records[i]), e.Live())
			if e.Record != nil {
				text += fmt.Sprint(e.State)
			}
		}
		return text
	}
}

// scanAction lists what a filter selects of the keys.
func scanAction(rt *rapid.T, scope string, keys []string) action {
	filter := rapid.SampledFrom([]repository.Filter{repository.All, repository.Running, repository.Unfinished}).Draw(rt, "filter")
	return func(ctx context.Context, s side) string {
		found := make([]string, len(keys))
		for e, err := range s.Scan(ctx, filter) {
			if err != nil {
				return err.Error()
			}
			if i := slices.IndexFunc(keys, func(key string) bool { return model.NewID([]string{scope}, key) == e.ID }); i >= 0 {
				found[i] = fmt.Sprint(e.Key, e.Scope, e.State, e.Attempt, e.LeaseUntil, e.ExpiresAt)
			}
		}
		return fmt.Sprintf("%q", found)
	}
}
