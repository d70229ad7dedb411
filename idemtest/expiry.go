package idemtest

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

const year = 366 * 24 * time.Hour

func expiryTests() tests {
	return tests{
		"NoTTLStillHoldsAYearOn": func(t *testing.T, e *env) {
			require.True(t, e.reserve(e.a, "k"))
			e.clock.Advance(year)
			_, err := e.a.Purge(e.ctx)
			require.NoError(t, err)
			assert.False(t, e.reserve(e.b, "k"))
			assert.Zero(t, e.record("k").ExpiresAt)
		},
		"LiveAtExactlyItsTTLAndNeverExtended": func(t *testing.T, e *env) {
			e.configure(idempotency.Options{TTL: time.Hour})
			require.True(t, e.reserve(e.a, "k"))
			e.clock.Advance(time.Hour)
			assert.False(t, e.reserve(e.b, "k"))
			require.NoError(t, e.a.Store(e.ctx, "k"))
			assert.True(t, e.exists(e.b, "k"))
			e.clock.Advance(time.Microsecond)
			assert.False(t, e.exists(e.b, "k"))
			assert.True(t, e.reserve(e.b, "k"))
			assert.False(t, e.reserve(e.a, "k"))
			assert.Equal(t, e.clock.Now(), e.record("k").CreatedAt)
		},
		"OneOf20WinsAnExpiredKey": func(_ *testing.T, e *env) {
			e.configure(idempotency.Options{TTL: time.Minute})
			for range 10 {
				e.oneWins("k")
				e.clock.Advance(2 * time.Minute)
			}
		},
		"EachRecordHasItsOwn": func(t *testing.T, e *env) {
			short := e.store(0, idempotency.Options{TTL: time.Nanosecond})
			e.reserve(short, "short")
			e.reserve(e.a, "never")
			e.gets(short, request{Key: "hour", TTL: time.Hour}, ran("again"))
			e.gets(short, request{Key: "forever", TTL: idempotency.Forever}, ran("again"))
			assert.Equal(t, e.clock.Now().Add(time.Microsecond), e.record("short").ExpiresAt)
			e.clock.Advance(time.Minute)
			assert.ElementsMatch(t, []string{"never", "hour", "forever"}, e.listed(short, idempotency.StatusDone))
			e.clock.Advance(year)
			assert.ElementsMatch(t, []string{"never", "forever"}, e.listed(short, idempotency.StatusDone))
			e.gets(e.b, request{Key: "hour", Payload: "another"}, ran("again"))
		},
		"TheTTLCountsFromCompletion": func(t *testing.T, e *env) {
			e.configure(idempotency.Options{TTL: time.Second, Lease: time.Hour})
			began := e.clock.Now()
			end := e.hold(e.a, request{Key: "k"})
			assert.Zero(t, e.record("k").ExpiresAt)
			e.clock.Advance(time.Minute)
			e.succeeds(end, "v")
			assert.Equal(t, began, e.record("k").CreatedAt)
			assert.Equal(t, began.Add(time.Minute+time.Second), e.record("k").ExpiresAt)
		},
		"PurgeDeletesOnlyTheExpired": func(t *testing.T, e *env) {
			e.reserve(e.a, "never")
			e.configure(idempotency.Options{TTL: time.Hour})
			_, err := e.a.ReserveAll(e.ctx, numbered(1100))
			require.NoError(t, err)
			e.clock.Advance(time.Microsecond)
			e.reserve(e.a, "just")
			e.clock.Advance(time.Hour)
			e.reserve(e.a, "key-7")
			deleted, err := e.b.Purge(e.ctx)
			require.NoError(t, err)
			assert.EqualValues(t, 1099, deleted)
			assert.ElementsMatch(t, []string{"never", "just", "key-7"}, e.listed(e.a))
		},
	}
}

// ownClockTests cover the backend's clock, which the tests above replace.
func ownClockTests() tests {
	return tests{
		"TimesAreUnixTimes": func(t *testing.T, e *env) {
			e.configure(idempotency.Options{TTL: time.Hour, Lease: time.Minute})
			e.reserve(e.a, "reserved")
			e.hold(e.a, request{Key: "running"})
			reserved, running := e.record("reserved"), e.record("running")
			assert.WithinDuration(t, time.Now(), reserved.CreatedAt, 10*time.Minute)
			assert.Equal(t, time.Hour, reserved.ExpiresAt.Sub(reserved.CreatedAt))
			assert.Equal(t, time.Minute, running.LeaseUntil.Sub(running.CreatedAt))
			assert.Zero(t, running.ExpiresAt)
			now, err := e.on[0].Repository.Now(e.ctx)
			require.NoError(t, err)
			assert.WithinDuration(t, time.Now(), time.UnixMicro(now), 10*time.Minute)
		},
		"TheLongestDurationsDoNotOverflow": func(t *testing.T, e *env) {
			e.configure(idempotency.Options{TTL: idempotency.Forever - 1, Lease: idempotency.Forever, Wait: idempotency.Forever})
			assert.Equal(t, []bool{true, false}, []bool{e.reserve(e.a, "reserved"), e.reserve(e.b, "reserved")})
			e.gets(e.a, request{Key: "k"}, ran("again"))
			e.gets(e.b, request{Key: "k"}, replayed("again"))
			assert.Greater(t, e.record("k").ExpiresAt.Year(), time.Now().Year()+290)
		},
		"AKeyExpiresAndNotEarly": func(t *testing.T, e *env) {
			const ttl = 200 * time.Millisecond
			began := time.Now()
			require.True(t, e.reserve(e.store(0, idempotency.Options{TTL: ttl}), "k"))
			for e.exists(e.b, "k") {
				time.Sleep(5 * time.Millisecond)
			}
			assert.GreaterOrEqual(t, time.Since(began), ttl)
			e.oneWins("k")
		},
		"ASilentHoldersLeaseLapsesAndNotEarly": func(t *testing.T, e *env) {
			const lease = 200 * time.Millisecond
			for key, life := range map[string]int64{"hour": time.Hour.Microseconds(), "never": forever} {
				began, silent := time.Now(), write(key, running, 1)
				silent.LeaseUntil, silent.ExpiresAt = lease.Microseconds(), life
				e.put(silent)
				for e.record(key).Status == idempotency.StatusRunning {
					time.Sleep(5 * time.Millisecond)
				}
				assert.GreaterOrEqual(t, time.Since(began), lease-time.Millisecond) // The coarsest clock counts milliseconds.
				e.refused(e.b, request{Key: key}, idempotency.ErrAbandoned)
				e.gets(e.b, request{Key: key, Rerun: true}, ran("again"))
			}
		},
		"TheLeaseRenewsItself": func(t *testing.T, e *env) {
			const lease = 3 * time.Second
			e.configure(idempotency.Options{Lease: lease, TTL: time.Hour})
			got, err := idempotency.Do(e.ctx, e.a, request{Key: "k"}, func(ctx context.Context) (string, error) {
				for until := time.Now().Add(lease * 4 / 3); time.Now().Before(until); time.Sleep(100 * time.Millisecond) {
					e.refused(e.b, request{Key: "k", Rerun: true}, idempotency.ErrInProgress)
				}
				return "v", ctx.Err()
			})
			require.NoError(t, err)
			assert.Equal(t, ran("v"), got)
		},
	}
}
