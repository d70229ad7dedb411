package idemtest

import (
	"context"
	"maps"
	"net/url"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
)

func operatingTests() tests {
	all := recordTests()
	maps.Copy(all, reconcileTests())
	return all
}

func recordTests() tests {
	k := request{Key: "k"}
	return tests{
		"GetDescribesTheRecord": func(t *testing.T, e *env) {
			_, err := e.a.Get(e.ctx, "k")
			require.ErrorIs(t, err, idempotency.ErrNotFound)
			e.gets(e.a.Scope("s"), request{Key: "k", TTL: time.Hour}, ran("again"))
			got, err := e.b.Scope("s").Get(e.ctx, "k")
			require.NoError(t, err)
			assert.EqualExportedValues(t, idempotency.Record{
				Key: "k", Scopes: []string{"s"}, Status: idempotency.StatusDone, Attempt: 1, Replayable: true,
				Result: idempotency.Raw(`"again"`), CreatedAt: e.clock.Now(), ExpiresAt: e.clock.Now().Add(time.Hour),
			}, got)
		},
		"FreeLetsItRunAgain": func(t *testing.T, e *env) {
			require.ErrorIs(t, e.b.Free(e.ctx, "k"), idempotency.ErrNotFound)
			e.hold(e.a, request{Key: "busy"})
			require.ErrorIs(t, e.b.Free(e.ctx, "busy"), idempotency.ErrInProgress)

			wake := e.stalled("k")
			require.NoError(t, e.b.Free(e.ctx, "k"))
			_, err := wake("stale", nil)
			require.ErrorIs(t, err, idempotency.ErrLeaseLost)
			e.gets(e.b, k, ran("again"))
			require.NoError(t, e.b.Free(e.ctx, "k"))
			assert.True(t, e.reserve(e.a, "k"))
		},
		"MarkDoneEndsIt": func(t *testing.T, e *env) {
			wake := e.stalled("k")
			require.NoError(t, e.b.MarkDone(e.ctx, "k", idempotency.Raw(`"by hand"`)))
			_, err := wake("", errWork)
			require.ErrorIs(t, err, idempotency.ErrLeaseLost)
			e.gets(e.a, k, replayed("by hand"))
			e.refused(e.a, request{Key: "k", Payload: 1}, idempotency.ErrMismatch)
			require.ErrorIs(t, e.b.MarkDone(e.ctx, "k", nil), idempotency.ErrConflict)

			e.abandon("bare")
			require.NoError(t, e.b.MarkDone(e.ctx, "bare", nil))
			e.refused(e.a, request{Key: "bare", Rerun: true}, idempotency.ErrNoResult)
		},
		"ReplaceResultCorrectsADoneKey": func(t *testing.T, e *env) {
			e.abandon("lost")
			require.ErrorIs(t, e.b.ReplaceResult(e.ctx, "lost", nil), idempotency.ErrAbandoned)
			e.gets(e.a, request{Key: "k", TTL: time.Hour}, ran("again"))
			expires := e.record("k").ExpiresAt
			e.clock.Advance(time.Minute)
			require.NoError(t, e.b.ReplaceResult(e.ctx, "k", idempotency.Raw(`"corrected"`)))
			e.gets(e.a, k, replayed("corrected"))
			assert.Equal(t, expires, e.record("k").ExpiresAt)
		},
		"AnAbandonedKeySaysWhatItWas": func(t *testing.T, e *env) {
			ctx := idempotency.WithTraceID(e.ctx, "4bf92f35")
			crashed := e.start(func(pause func() (string, error)) (result, error) {
				return idempotency.Do(ctx, e.store(0, idempotency.Options{Lease: time.Hour}), request{Key: "k", Label: "refund"},
					func(context.Context) (string, error) { return pause() })
			})
			began := e.clock.Now()
			e.clock.Advance(2 * time.Hour)
			describes := func(cause string) {
				listed := 0
				for r, err := range e.b.List(e.ctx, idempotency.StatusAbandoned) {
					require.NoError(t, err)
					assert.Equal(t, e.record("k"), r)
					assert.Equal(t, []string{"refund", "4bf92f35", cause}, []string{r.Label, r.TraceID, r.Cause})
					assert.Equal(t, began, r.CreatedAt)
					listed++
				}
				assert.Equal(t, 1, listed)
				assert.EqualValues(t, model.Format1, e.stored(nil, "k").Version)
				backlog, err := e.b.Backlog(e.ctx)
				require.NoError(t, err)
				assert.Equal(t, idempotency.Backlog{Abandoned: 1, OldestAbandoned: 2 * time.Hour}, backlog)
			}
			describes("")
			_, err := crashed("", &url.Error{Op: "Post", URL: "https://bank.example/pay?card=4242", Err: errWork})
			require.ErrorIs(t, err, errWork)
			describes(`Post "https://bank.example/pay": the work failed`)
		},
		"RedactForgetsAScopeAndKeepsItsKeys": func(t *testing.T, e *env) {
			_, err := e.a.Redact(e.ctx)
			require.ErrorContains(t, err, "needs a scope")
			ann, paid := e.a.Scope("ann"), request{Key: "paid", Payload: 500, TTL: time.Hour}
			e.gets(ann, paid, ran("again"))
			e.gets(ann.Scope("inner"), k, ran("again"))
			e.gets(ann, request{Key: "expired", TTL: time.Second}, ran("again"))
			_, _ = e.do(ann, request{Key: "released"}, "", idempotency.Retryable(errWork))
			_, _ = e.do(ann, request{Key: "abandoned"}, "", errWork)
			_, err = ann.ReserveAll(e.ctx, numbered(1100))
			require.NoError(t, err)
			e.hold(ann, request{Key: "running"})
			for _, other := range []string{"anna", "ann\x1fx"} {
				e.gets(e.a.Scope(other), k, ran("again"))
			}
			e.clock.Advance(2 * time.Second)

			var reported int64
			reporting := e.store(1, idempotency.Options{Progress: func(_ string, recordCount int64) { reported = recordCount }})
			redacted, err := reporting.Scope("ann").Redact(e.ctx)
			assert.Equal(t, &idempotency.RedactError{Left: 2}, err)
			assert.Equal(t, []int64{1104, 1104}, []int64{redacted, reported})
			named := slices.DeleteFunc(e.listed(e.b), func(name string) bool { return name == "" })
			assert.ElementsMatch(t, []string{"ann|abandoned", "ann|running", "anna|k", "ann\x1fx|k"}, named)
			for _, key := range []string{"paid", "expired"} {
				assert.Empty(t, slices.Concat(e.stored([]string{"ann"}, key).Result, e.stored([]string{"ann"}, key).PayloadHash))
			}
			e.refused(ann, paid, idempotency.ErrNoResult)
			assert.False(t, e.reserve(ann, "key-7"))

			e.clock.Advance(time.Hour) // A redacted key that is used again is stored with its text again.
			e.gets(ann, paid, ran("again"))
			assert.Contains(t, e.listed(ann), "ann|paid")
		},
		"ListAndStatsGoByScopeAndStatus": func(t *testing.T, e *env) {
			e.reserve(e.store(0, idempotency.Options{TTL: time.Second}), "expired")
			e.clock.Advance(time.Minute)
			e.abandon("abandoned")
			_, _ = e.do(e.a, request{Key: "released"}, "", idempotency.Retryable(errWork))
			e.hold(e.a.Scope("a").Scope("b"), k)
			e.reserve(e.a.Scope("a"), "k")
			_, err := e.a.Scope("ab").ReserveAll(e.ctx, numbered(2100))
			require.NoError(t, err)

			assert.ElementsMatch(t, []string{"a|k", "a|b|k"}, e.listed(e.b.Scope("a")))
			assert.Equal(t, []string{"a|b|k"}, e.listed(e.b, idempotency.StatusRunning))
			assert.Equal(t, []string{"abandoned"}, e.listed(e.b, idempotency.StatusAbandoned))
			counts, err := e.b.Stats(e.ctx)
			require.NoError(t, err)
			assert.Equal(t, map[idempotency.Status]int64{"running": 1, "abandoned": 1, "done": 2101, "released": 1, "expired": 1}, counts)
		},
		"ImportKeepsAgesAndNewerRecords": func(t *testing.T, e *env) {
			e.configure(idempotency.Options{TTL: time.Hour})
			e.gets(e.a, k, ran("again"))
			now := e.clock.Now()
			got, err := e.a.Import(e.ctx, []idempotency.UsedKey{
				{Key: "k", At: now.Add(-time.Minute)},
				{Key: "stale", At: now.Add(-2 * time.Hour)},
				{Key: "old", At: now.Add(-3 * time.Hour)},
				{Key: "old", At: now.Add(-20 * time.Minute)},
			})
			require.NoError(t, err)
			assert.Equal(t, []idempotency.Outcome{"conflict", "expired", "new", "conflict"}, got)
			e.gets(e.b, k, replayed("again"))
			e.refused(e.b, request{Key: "old"}, idempotency.ErrNoResult)
			assert.Equal(t, now.Add(-20*time.Minute), e.record("old").CreatedAt)
			assert.Equal(t, now.Add(40*time.Minute), e.record("old").ExpiresAt)
			assert.False(t, e.exists(e.b, "stale"))
		},
	}
}
