package integration

import (
	"context"
	"encoding/binary"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
)

// copyAsResult returns the record with which held's owner stores a result.
func copyAsResult(held *model.Record, ttl time.Duration) *model.Record {
	next := *held
	next.State, next.Outcome, next.Result = model.Done, model.Value, model.Bytes("result")
	next.Stamp(model.Timing{TTL: ttl})
	return &next
}

// A script that rewrites a value must read the server's clock, and so shows in the statistics.
func TestRedis_StoresResultWithoutRewritingIt(t *testing.T) {
	t.Parallel()
	server := startRedis(t, "--appendonly", "yes")
	repo := server.repository(nil)
	// A record is rewritten if this process stalls for a second after stamping it.
	waitUntil(t, func() bool {
		server.must("config", "resetstat")
		held := queuedRecord(testdb.Unique(), 1)
		for _, r := range []*model.Record{held, copyAsResult(held, time.Hour)} {
			entries, err := repo.Put(t.Context(), []*model.Record{r})
			require.NoError(t, err)
			require.True(t, entries[0].Is(r))
		}
		return server.InfoMap(t.Context(), "commandstats").Item("Commandstats", "cmdstat_time") == ""
	})
}

func TestRedis_ResultKeepsCreationTimeAndGetsItsTTL(t *testing.T) {
	t.Parallel()
	testdb.Each(t, redises, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		readCreationTime := func(key string) uint64 {
			value, err := b.Redis.Get(t.Context(), redisKey(p, key)).Bytes()
			require.NoError(t, err)
			return binary.BigEndian.Uint64(value[18:])
		}
		for _, c := range []struct {
			key           string
			ttl, expected time.Duration
		}{{"finite", time.Hour, time.Hour}, {"forever", idempotency.Forever, -1}} {
			got, err := idempotency.Do(t.Context(), s, idempotency.Request{Key: c.key, TTL: c.ttl}, func(context.Context) (uint64, error) {
				return readCreationTime(c.key), nil
			})
			require.NoError(t, err)
			assert.InDelta(t, got.Value, readCreationTime(c.key), 1e6, c.key) // A rewrite may move it to the server's clock.
			assert.InDelta(t, c.expected, b.Redis.PTTL(t.Context(), redisKey(p, c.key)).Val(), float64(10*time.Minute), c.key)
		}
	})
}

func TestRedis_ResultNeverReplacesAnotherOwnerOrAnEarlierResult(t *testing.T) {
	t.Parallel()
	testdb.Each(t, redises, func(t *testing.T, p testdb.Place) {
		repo := p.Repository(t, p.Connect(t), nil)
		own, taken, completed, last := queuedRecord("own", 1), queuedRecord("taken", 1), queuedRecord("completed", 1), queuedRecord("last", 1)
		rival, earlier := *taken, copyAsResult(completed, time.Hour)
		rival.Owner, earlier.Result = model.Token{2}, model.Bytes("earlier") // Both have the expected creation time.
		for _, records := range [][]*model.Record{{own, &rival, completed, last}, {earlier}} {
			_, err := repo.Put(t.Context(), records)
			require.NoError(t, err)
		}

		for _, blocked := range []*model.Record{taken, completed} {
			_, err := repo.Put(t.Context(), []*model.Record{copyAsResult(blocked, time.Hour)})
			require.NoError(t, err)
		}
		batch := []*model.Record{copyAsResult(own, time.Hour), copyAsResult(taken, time.Hour), copyAsResult(last, time.Hour)}
		entries, err := repo.Put(t.Context(), batch)
		require.NoError(t, err)
		assert.Equal(t, []bool{true, false, true}, []bool{entries[0].Is(batch[0]), entries[1].Is(batch[1]), entries[2].Is(batch[2])})

		stored, err := repo.Get(t.Context(), []model.ID{own.ID, taken.ID, completed.ID, last.ID})
		require.NoError(t, err)
		for i, expected := range []string{"result", "", "earlier", "result"} {
			assert.Equal(t, expected, string(stored[i].Result), i)
		}
	})
}
