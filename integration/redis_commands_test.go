package integration

import (
	"fmt"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// doAndReplay runs a key's work, and checks that a second call replays its result.
func doAndReplay(t *testing.T, s *idempotency.Store, key string) {
	t.Helper()
	for i, value := range []string{"first", "second"} {
		got, err := do(t, s, key, value)
		require.NoError(t, err)
		assert.Equal(t, "first", got.Value)
		assert.Equal(t, i == 1, got.Replayed)
	}
}

func TestRedisNeedsAScriptOnlyToStoreAResult(t *testing.T) {
	t.Parallel()
	testdb.Each(t, []string{"redis", "valkey", "cluster"}, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{TTL: time.Hour})
		doAndReplay(t, s, "first") // SET NX GET is used only after a duplicate.
		sent := &commands{}
		b.Redis.AddHook(sent)
		_, err := do(t, s, "first", "again")
		require.NoError(t, err)
		_, err = do(t, s, "second", "v")
		require.NoError(t, err)
		// The script is sent again with its text if the server does not have it.
		assert.Equal(t, []string{"set", "set", "evalsha"}, sent.names[:3])
	})
}

// Redis 8.8 can acknowledge SET IFEQ without storing its value, while it resizes its table of keys.
func TestRedisKeepsEveryResultWhileItResizesItsTable(t *testing.T) {
	t.Parallel()
	server := startRedis(t, "--appendonly", "yes") // On a shared server, other tests' keys would set the size.
	repo, others := server.repository(nil), numbered("other", 400)
	put := func(state model.State, round int) (ids []model.ID) {
		var records []*model.Record
		for _, key := range numbered(fmt.Sprint(round, "-"), 32) {
			r := redisRecord(key, state, 1)
			records, ids = append(records, r), append(ids, r.ID)
		}
		_, err := repo.Put(t.Context(), records)
		require.NoError(t, err)
		return ids
	}
	for round := range 100 {
		put(model.Running, round)
		// The table grows to 256 slots, and begins to shrink when only the 32 records are left.
		require.NoError(t, server.MSet(t.Context(), others).Err())
		require.NoError(t, server.Del(t.Context(), others...).Err())
		stored, err := repo.Get(t.Context(), put(model.Done, round))
		require.NoError(t, err)
		for _, e := range stored {
			require.NotNil(t, e.Record)
			require.Equal(t, model.Done, e.State, "round %d", round)
		}
		server.must("flushall")
	}
}

// A failover can put an older server behind the address whose version New has read.
func TestRedisUsesTheScriptOnceAServerRefusesSetWithGet(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "redis6")
	b, refused := p.Connect(t), 0
	b.Redis.AddHook(&commands{alter: func(cmd redis.Cmder) {
		if info, ok := cmd.(*redis.InfoCmd); ok {
			info.Val()["Server"]["redis_version"] = "8.4.0"
		} else if redis.HasErrorPrefix(cmd.Err(), "syntax error") {
			refused++
		}
	}})
	s := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{TTL: time.Hour})
	doAndReplay(t, s, "a")
	doAndReplay(t, s, "b")
	assert.Equal(t, 1, refused)
}

func TestRedisEndsNoKeyThatAnotherInstanceHasTaken(t *testing.T) {
	t.Parallel()
	testdb.Each(t, redises, func(t *testing.T, p testdb.Place) {
		ours, theirs := p.Repository(t, p.Connect(t), nil), p.Repository(t, p.Connect(t), nil)
		held, taken := redisRecord("k", model.Running, 1), redisRecord("k", model.Running, 2)
		_, err := ours.Put(t.Context(), []*model.Record{held})
		require.NoError(t, err)
		_, err = theirs.Swap(t.Context(), []repository.Change{{Expect: repository.Expect{Owner: held.Owner, State: model.Running}, Next: taken}})
		require.NoError(t, err)

		got, err := ours.Put(t.Context(), []*model.Record{redisRecord("k", model.Done, 1)})
		require.NoError(t, err)
		assert.True(t, got[0].Is(taken))
		got, err = theirs.Get(t.Context(), []model.ID{held.ID})
		require.NoError(t, err)
		assert.True(t, got[0].Is(taken))
	})
}
