package integration

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
	"github.com/idempotency/idempotency/repository/redisrepo"
)

var redises = []string{"redis", "redis6", "valkey", "cluster"}

func redisKey(p testdb.Place, key string) string {
	return fmt.Sprintf("%s%x", p.Name, [32]byte(model.NewID(nil, key)))
}

// redisRecord returns a record with a lease of a minute and a life of an hour.
func redisRecord(key string, state model.State, owner byte) *model.Record {
	return &model.Record{
		ID: model.NewID(nil, key), Key: model.Text(key), State: state, Owner: model.Token{owner}, Attempt: 1,
		Version: model.Format1, LeaseUntil: time.Minute.Microseconds(), ExpiresAt: time.Hour.Microseconds(),
	}
}

// queuedRecord returns a running record as Do writes it, with a lease of a minute.
func queuedRecord(key string, owner byte) *model.Record {
	r := redisRecord(key, model.Running, owner)
	r.Stamp(model.Timing{Lease: time.Minute, Queue: model.KeyQueue, Due: time.Minute})
	return r
}

// commands is a hook that notes the name of each command that a client sends.
type commands struct {
	mu    sync.Mutex
	names []string
	// alter, if set, may change each command's reply.
	alter func(redis.Cmder)
}

func (c *commands) count(name string) (n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, sent := range c.names {
		if sent == name {
			n++
		}
	}
	return n
}

func (c *commands) note(cmds ...redis.Cmder) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, cmd := range cmds {
		if name := cmd.Name(); name != "hello" && name != "client" { // These set up a connection.
			c.names = append(c.names, name)
		}
		if c.alter != nil {
			c.alter(cmd)
		}
	}
}

func (c *commands) DialHook(next redis.DialHook) redis.DialHook { return next }

func (c *commands) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		defer c.note(cmd)
		return next(ctx, cmd)
	}
}

func (c *commands) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		defer c.note(cmds...)
		return next(ctx, cmds)
	}
}

func TestRedisTakesANewKeyWithOneSetAndNoTTLIsNoExpiry(t *testing.T) {
	t.Parallel()
	testdb.Each(t, redises, func(t *testing.T, p testdb.Place) {
		for _, ttl := range []time.Duration{0, time.Hour} {
			s, b := p.Store(t, idempotency.Options{TTL: ttl})
			sent, reserved, done := &commands{}, fmt.Sprint("reserved", ttl), fmt.Sprint("done", ttl)
			b.Redis.AddHook(sent)
			require.True(t, reserve(t, s, reserved))
			assert.Equal(t, []string{"set"}, sent.names)
			_, err := do(t, s, done, "v")
			require.NoError(t, err)
			for _, key := range []string{reserved, done} {
				assert.InDelta(t, max(ttl, -1), b.Redis.PTTL(t.Context(), redisKey(p, key)).Val(), float64(ttl/60+1))
			}
		}
	})
}

func TestRedisHooksSeeEveryReservation(t *testing.T) {
	t.Parallel()
	testdb.Each(t, redises, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{TTL: time.Hour})
		sent := &commands{}
		b.Redis.AddHook(sent)
		for _, key := range numbered("k", 100) {
			require.True(t, reserve(t, s, key))
		}
		assert.Equal(t, 100, sent.count("set"))
	})
}

// shiftTimes makes a record look as if a host whose clock is off by skew had written it.
func shiftTimes(t *testing.T, client redis.UniversalClient, key string, skew time.Duration) {
	t.Helper()
	value, err := client.Get(t.Context(), key).Bytes()
	require.NoError(t, err)
	for _, at := range []int{18, 26, 34} {
		binary.BigEndian.PutUint64(value[at:], binary.BigEndian.Uint64(value[at:])+uint64(skew.Microseconds()))
	}
	require.NoError(t, client.Set(t.Context(), key, value, redis.KeepTTL).Err())
}

// The rerun window is measured by a record's age.
func TestRedisKeepsARecordsAgeWhateverItsHostsClock(t *testing.T) {
	t.Parallel()
	testdb.Each(t, redises, func(t *testing.T, p testdb.Place) {
		b := p.Connect(t)
		repo := p.Repository(t, b, nil)
		for _, skew := range []time.Duration{-30 * time.Hour, 0, 30 * time.Hour} {
			held := queuedRecord(skew.String(), 1)
			held.CreatedAt -= 5 * time.Hour.Microseconds()
			renew := func() ([]repository.Entry, error) {
				expect := repository.Expect{Owner: held.Owner, State: model.Running}
				return repo.Swap(t.Context(), []repository.Change{{Expect: expect, Next: queuedRecord(skew.String(), 1)}})
			}
			finish := func() ([]repository.Entry, error) {
				return repo.Put(t.Context(), []*model.Record{redisRecord(skew.String(), model.Done, 1)})
			}
			_, err := repo.Put(t.Context(), []*model.Record{held})
			require.NoError(t, err)
			for _, write := range []func() ([]repository.Entry, error){renew, finish} {
				shiftTimes(t, b.Redis, redisKey(p, skew.String()), skew)
				_, err = write()
				require.NoError(t, err)
				got, err := repo.Get(t.Context(), []model.ID{held.ID})
				require.NoError(t, err)
				assert.InDelta(t, 5*time.Hour.Microseconds(), got[0].Now-got[0].CreatedAt, float64(time.Minute.Microseconds()), skew)
			}
		}
	})
}

// Earlier releases measure a lease by the stored expiry and the key's PTTL, so both must be real.
func TestRedis_QueuedRecordHasRealExpiryFarAhead(t *testing.T) {
	t.Parallel()
	testdb.Each(t, redises, func(t *testing.T, p testdb.Place) {
		b, sent := p.Connect(t), &commands{}
		repo, record := p.Repository(t, b, nil), queuedRecord("k", 1)
		b.Redis.AddHook(sent)
		requireQueued := func() {
			t.Helper()
			got, err := repo.Get(t.Context(), []model.ID{record.ID})
			require.NoError(t, err)
			queue, dueAt := got[0].Queue()
			assert.Equal(t, model.KeyQueue, queue)
			assert.Equal(t, got[0].LeaseUntil, dueAt)
			assert.InDelta(t, model.MaxDue, b.Redis.PTTL(t.Context(), redisKey(p, "k")).Val(), float64(time.Hour))
			value, err := b.Redis.Get(t.Context(), redisKey(p, "k")).Bytes()
			require.NoError(t, err)
			assert.EqualValues(t, dueAt+model.MaxDue.Microseconds(), binary.BigEndian.Uint64(value[34:]))
		}
		_, err := repo.Put(t.Context(), []*model.Record{record})
		require.NoError(t, err)
		assert.Equal(t, []string{"set"}, sent.names)
		requireQueued()
		_, err = repo.Swap(t.Context(), []repository.Change{{Expect: repository.Expect{Owner: record.Owner, State: model.Running}, Next: record}})
		require.NoError(t, err)
		requireQueued()

		_, err = repo.Put(t.Context(), []*model.Record{redisRecord("unqueued", model.Running, 1)})
		require.NoError(t, err)
		assert.EqualValues(t, -1, b.Redis.PTTL(t.Context(), redisKey(p, "unqueued")).Val(), "a running record must not expire")
	})
}

func TestRedisKeepsAnUnfinishedRecordOfFormat2(t *testing.T) {
	t.Parallel()
	testdb.Each(t, redises, func(t *testing.T, p testdb.Place) {
		b := p.Connect(t)
		repo, want := p.Repository(t, b, nil), redisRecord("k", model.Running, 1)
		want.Version, want.ExpiresAt, want.Result = 2, model.Unfinished, model.Bytes("a note")
		_, err := repo.Put(t.Context(), []*model.Record{want, redisRecord("other", model.Running, 1)})
		require.NoError(t, err)
		got, err := repo.Put(t.Context(), []*model.Record{redisRecord("k", model.Running, 2)})
		require.NoError(t, err)
		assert.Equal(t, []any{want.Owner, want.Version, want.ExpiresAt, want.Result},
			[]any{got[0].Owner, got[0].Version, got[0].ExpiresAt, got[0].Result})
		assert.EqualValues(t, -1, b.Redis.PTTL(t.Context(), redisKey(p, "k")).Val())

		var unfinished []model.Text
		for e, err := range repo.Scan(t.Context(), repository.Unfinished) {
			require.NoError(t, err)
			assert.Empty(t, e.Result)
			unfinished = append(unfinished, e.Key)
		}
		assert.Equal(t, []model.Text{"k"}, unfinished)
	})
}

// asDoubles turns a reply's integers into doubles, as Dragonfly does with Lua's numbers.
func asDoubles(reply any) any {
	switch reply := reply.(type) {
	case int64:
		return float64(reply)
	case []any:
		for i := range reply {
			reply[i] = asDoubles(reply[i])
		}
	}
	return reply
}

func TestRedisCountsAKeyOnceWhenScanRepeatsIt(t *testing.T) {
	t.Parallel()
	s, b := testdb.New(t, "redis").Store(t, idempotency.Options{})
	require.True(t, reserve(t, s, "k"))
	b.Redis.AddHook(&commands{alter: func(cmd redis.Cmder) {
		if scan, ok := cmd.(*redis.ScanCmd); ok {
			keys, cursor := scan.Val()
			scan.SetVal(slices.Concat(keys, keys), cursor)
		}
	}})
	counts, err := s.Stats(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 1, counts[idempotency.StatusDone])
}

func TestRedisSeesALapsedLeaseWhenLuaNumbersAreDoubles(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "redis")
	b := p.Connect(t)
	repo, lapsed := p.Repository(t, b, nil), redisRecord("k", model.Running, 1)
	lapsed.LeaseUntil = -time.Minute.Microseconds()
	_, err := repo.Put(t.Context(), []*model.Record{lapsed})
	require.NoError(t, err)
	b.Redis.AddHook(&commands{alter: func(cmd redis.Cmder) {
		if script, ok := cmd.(*redis.Cmd); ok {
			script.SetVal(asDoubles(script.Val()))
		}
	}})
	_, err = idempotency.Do[int](t.Context(), testdb.Wrap(t, repo, idempotency.Options{}), idempotency.Request{Key: "k"}, nil)
	require.ErrorIs(t, err, idempotency.ErrAbandoned)
}

// Some hosted services put their shards behind one address, and some of those say that
// they are not a cluster.
func TestRedisWorksOnOneEndpointThatEnforcesSlots(t *testing.T) {
	t.Parallel()
	server := startRedis(t, "--appendonly", "yes", "--cluster-enabled", "yes", "--cluster-port", unusedPort())
	server.must("cluster", "addslotsrange", 0, 16383)
	waitUntil(t, func() bool { return strings.Contains(server.ClusterInfo(t.Context()).Val(), "cluster_state:ok") })
	for _, clusterEnabled := range []string{"1", "0"} {
		client := server.connect()
		client.AddHook(&commands{alter: func(cmd redis.Cmder) {
			if info, ok := cmd.(*redis.InfoCmd); ok {
				info.Val()["Cluster"]["cluster_enabled"] = clusterEnabled
			}
		}})
		repo, err := redisrepo.New(t.Context(), client, &redisrepo.Options{Prefix: clusterEnabled})
		require.NoError(t, err)
		s, keys := testdb.Wrap(t, repo, idempotency.Options{}), numbered("k", 50)
		for _, want := range []idempotency.Outcome{idempotency.OutcomeNew, idempotency.OutcomeConflict} {
			got, err := s.ReserveAll(t.Context(), keys)
			require.NoError(t, err)
			assert.Equal(t, slices.Repeat([]idempotency.Outcome{want}, len(keys)), got)
		}
		var listed []string
		for e, err := range repo.Scan(t.Context(), repository.All) {
			require.NoError(t, err)
			listed = append(listed, string(e.Key))
		}
		assert.ElementsMatch(t, keys, listed)
	}
}

// A plain SET NX writes its host's clock into the record.
func TestRedisFreesNoKeyForAHostWithAWrongClock(t *testing.T) {
	t.Parallel()
	testdb.Each(t, redises, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{TTL: time.Minute, Lease: time.Minute})
		for _, skew := range []time.Duration{-3 * time.Minute, 3 * time.Minute} {
			r := idempotency.Request{Key: skew.String(), Rerun: true}
			_, err := idempotency.Do(t.Context(), s, r, func(context.Context) (int, error) {
				shiftTimes(t, b.Redis, redisKey(p, r.Key), skew)
				// A context of its own, so that this is another caller and not a nested call.
				_, err := idempotency.Do[int](t.Context(), s, r, nil)
				require.ErrorIs(t, err, idempotency.ErrInProgress)
				return 1, nil
			})
			require.NoError(t, err)
		}
	})
}

// These change the server, so they run before the parallel tests.
func TestRedisThatMayEvictIsRefused(t *testing.T) {
	for _, name := range redises {
		t.Run(name, func(t *testing.T) {
			client := testdb.New(t, name).Connect(t).Redis
			one := client
			if cluster, ok := client.(*redis.ClusterClient); ok {
				var err error
				one, err = cluster.MasterForKey(t.Context(), "any")
				require.NoError(t, err)
			}
			defer one.ConfigSet(t.Context(), "maxmemory-policy", "noeviction")
			for _, policy := range []string{"allkeys-lru", "volatile-lru"} {
				require.NoError(t, one.ConfigSet(t.Context(), "maxmemory-policy", policy).Err())
				_, err := redisrepo.New(t.Context(), client, nil)
				require.ErrorContains(t, err, policy)
				_, err = redisrepo.New(t.Context(), client, &redisrepo.Options{AllowEviction: true})
				require.NoError(t, err)
			}
		})
	}
}

func TestRedisIsSentFlushedScriptsAgain(t *testing.T) {
	for _, name := range redises {
		t.Run(name, func(t *testing.T) {
			s, b := testdb.New(t, name).Store(t, idempotency.Options{})
			for _, want := range []idempotency.Outcome{idempotency.OutcomeNew, idempotency.OutcomeConflict, idempotency.OutcomeConflict} {
				require.NoError(t, b.Redis.ScriptFlush(t.Context()).Err())
				outcomes, err := s.ReserveAll(t.Context(), numbered("k", 50))
				require.NoError(t, err)
				for _, got := range outcomes {
					require.Equal(t, want, got)
				}
			}
		})
	}
}

func TestRedisReportsAndKeepsAForeignValue(t *testing.T) {
	t.Parallel()
	testdb.Each(t, redises, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		require.NoError(t, b.Redis.Set(t.Context(), redisKey(p, "k"), "other", 0).Err())
		_, err := s.TryReserve(t.Context(), "k")
		require.Error(t, err)
		assert.Equal(t, "other", b.Redis.Get(t.Context(), redisKey(p, "k")).Val())
	})
}
