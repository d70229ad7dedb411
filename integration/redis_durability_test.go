//go:build unix

package integration

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
	"github.com/idempotency/idempotency/repository/redisrepo"
)

var oneReplica = &redisrepo.Options{Replicas: 1}

func TestRedisWithOnlySnapshotsIsRefused(t *testing.T) {
	t.Parallel()
	server := startRedis(t)
	_, err := redisrepo.New(t.Context(), server.Client, nil)
	require.ErrorContains(t, err, "set appendonly to yes, or set Options.AllowLoss")
	assert.True(t, reserve(t, server.store(&redisrepo.Options{AllowLoss: true}), "k"))
}

func TestRedisWithAnAppendOnlyFileKeepsKeysThroughACrash(t *testing.T) {
	t.Parallel()
	server := startRedis(t, "--appendonly", "yes", "--appendfsync", "always")
	s := server.store(nil)
	_, err := do(t, s, "k", "first")
	require.NoError(t, err)
	server.kill()
	server.start()
	got, err := do(t, s, "k", "second")
	require.NoError(t, err)
	assert.Equal(t, "first", got.Value)
}

func TestRedisReplicasMustBeStated(t *testing.T) {
	t.Parallel()
	check := func(t *testing.T, client redis.UniversalClient) {
		_, err := redisrepo.New(t.Context(), client, nil)
		require.ErrorContains(t, err, "set Options.Replicas")
		_, err = redisrepo.New(t.Context(), client, &redisrepo.Options{Replicas: -1})
		require.ErrorContains(t, err, "negative")
		_, err = redisrepo.New(t.Context(), struct{ redis.UniversalClient }{client}, oneReplica)
		require.ErrorContains(t, err, "pass a *redis.Client")
		for _, o := range []*redisrepo.Options{oneReplica, {AllowLoss: true}} {
			_, err = redisrepo.New(t.Context(), client, o)
			require.NoError(t, err)
		}
	}
	t.Run("primary", func(t *testing.T) {
		t.Parallel()
		primary, replica := startReplicated(t)
		check(t, primary.Client)
		check(t, replica.Client)
	})
	testdb.Each(t, []string{"sentinel", "replicated_cluster"}, func(t *testing.T, p testdb.Place) { check(t, p.Connect(t).Redis) })
}

func TestRedisKeysSurviveTheLossOfACutOffPrimary(t *testing.T) {
	t.Parallel()
	primary, replica := startReplicated(t)
	s := primary.store(oneReplica)
	require.True(t, reserve(t, s, "before"))

	replica.must("replicaof", "no", "one")
	_, err := s.TryReserve(t.Context(), "after")
	require.ErrorIs(t, err, idempotency.ErrUnavailable)
	require.ErrorContains(t, err, "0 of the 1")
	primary.kill()

	assert.False(t, reserve(t, replica.store(nil), "before"))
}

// A paused replica stays connected. WAIT counts it on any connection that has not
// written since the pause, so these calls would pass if they only read.
func TestRedisDoesNotAnswerFromARecordThatNoReplicaHas(t *testing.T) {
	t.Parallel()
	for _, life := range []int64{time.Hour.Microseconds(), model.Never} {
		mine, theirs := redisRecord("k", model.Done, 1), redisRecord("k", model.Done, 2)
		mine.ExpiresAt = life
		swap := []repository.Change{{Expect: repository.Expect{Owner: mine.Owner, State: model.Running}, Next: mine}}
		for name, call := range map[string]func(context.Context, repository.Repository) ([]repository.Entry, error){
			"resent Put": func(ctx context.Context, r repository.Repository) ([]repository.Entry, error) {
				return r.Put(ctx, []*model.Record{mine})
			},
			"resent Swap": func(ctx context.Context, r repository.Repository) ([]repository.Entry, error) {
				return r.Swap(ctx, swap)
			},
			"duplicate": func(ctx context.Context, r repository.Repository) ([]repository.Entry, error) {
				return r.Put(ctx, []*model.Record{theirs})
			},
			"Get": func(ctx context.Context, r repository.Repository) ([]repository.Entry, error) {
				return r.Get(ctx, []model.ID{mine.ID, model.NewID(nil, "absent")})
			},
		} {
			t.Run(fmt.Sprint(name, " ", life), func(t *testing.T) {
				t.Parallel()
				primary, replica := startReplicated(t)
				require.NoError(t, replica.process.Process.Signal(syscall.SIGSTOP))
				_, err := primary.repository(&redisrepo.Options{AllowLoss: true}).Put(t.Context(), []*model.Record{mine})
				require.NoError(t, err)

				// The call may take longer than this, but must not end without the replica.
				repo, paused := primary.repository(oneReplica), atomic.Bool{}
				paused.Store(true)
				resume := time.AfterFunc(300*time.Millisecond, func() {
					paused.Store(false)
					_ = replica.process.Process.Signal(syscall.SIGCONT)
				})
				defer resume.Stop()
				got, err := call(t.Context(), repo)
				require.NoError(t, err)
				require.False(t, paused.Load(), "answered while the replica was paused")
				assert.True(t, got[0].Is(mine))

				left := replica.PTTL(t.Context(), fmt.Sprintf("idempotency:%x", [32]byte(mine.ID))).Val()
				if life == model.Never {
					assert.EqualValues(t, -1, left)
				} else {
					assert.InDelta(t, time.Hour, left, float64(time.Minute))
				}
			})
		}
	}
}

func TestRedisWaitsAgainWhenTheClientResends(t *testing.T) {
	t.Parallel()
	primary, replica := startReplicated(t)
	repo := primary.repository(oneReplica)
	require.NoError(t, replica.process.Process.Signal(syscall.SIGSTOP))
	failed := make(chan error, 1)
	go func() {
		_, err := repo.Put(t.Context(), []*model.Record{redisRecord("k", model.Done, 1)})
		failed <- err
	}()
	// The record is written and WAIT is blocked. go-redis resends on a new connection.
	waitUntil(t, func() bool {
		return len(failed) > 0 || redisInfo(t, primary.Client, "Clients", "blocked_clients") == "1"
	})
	primary.must("client", "kill", "type", "normal")
	require.ErrorIs(t, <-failed, repository.ErrUnavailable)
}

func TestRedisWaitsOnceForABatchOnEachPrimary(t *testing.T) {
	t.Parallel()
	testdb.Each(t, []string{"sentinel", "replicated_cluster"}, func(t *testing.T, p testdb.Place) {
		b, sent, primaries := p.Connect(t), &commands{}, 1
		if cluster, ok := b.Redis.(*redis.ClusterClient); ok {
			cluster.OnNewNode(func(node *redis.Client) { node.AddHook(sent) })
			primaries = 3
		} else {
			b.Redis.AddHook(sent)
		}
		var records []*model.Record
		for _, key := range numbered("k", 100) {
			records = append(records, redisRecord(key, model.Done, 1))
		}
		_, err := p.Repository(t, b, nil).Put(t.Context(), records)
		require.NoError(t, err)
		assert.Equal(t, 100, sent.count("set"))
		assert.Equal(t, primaries, sent.count("wait"))
	})
}

func TestRedisConformsWhileWaitingForReplicas(t *testing.T) {
	t.Parallel()
	testdb.Each(t, []string{"replicated_cluster"}, func(t *testing.T, p testdb.Place) { idemtest.Run(t, setup(p.Backend, "")) })
}

func TestRedisRidesOutASpellWithoutWrites(t *testing.T) {
	t.Parallel()
	for reply, spell := range map[string]struct{ begin, end []any }{
		"OOM":        {[]any{"config", "set", "maxmemory", 1}, []any{"config", "set", "maxmemory", 0}},
		"NOREPLICAS": {[]any{"config", "set", "min-replicas-to-write", 1}, []any{"config", "set", "min-replicas-to-write", 0}},
		"READONLY":   {nil, []any{"replicaof", "no", "one"}},
	} {
		t.Run(reply, func(t *testing.T) {
			t.Parallel()
			server := startRedis(t, "--appendonly", "yes")
			if spell.begin == nil { // It follows a primary that refuses it, so it keeps its data.
				other := startRedis(t)
				other.must("config", "set", "requirepass", "secret")
				spell.begin = []any{"replicaof", "127.0.0.1", other.port}
			}
			s := testdb.Wrap(t, server.repository(nil), idempotency.Options{Wait: time.Minute})
			repo, keys := server.repository(nil), numbered("k", 40)
			var running, calls sync.WaitGroup
			running.Add(len(keys))
			finish := make(chan struct{})
			for _, key := range keys {
				calls.Go(func() {
					_, err := idempotency.Do(t.Context(), s, idempotency.Request{Key: key}, func(context.Context) (string, error) {
						running.Done()
						<-finish
						return "first", nil
					})
					assert.NoError(t, err)
				})
			}
			running.Wait()

			server.must(spell.begin...)
			close(finish)
			_, err := repo.Put(t.Context(), []*model.Record{redisRecord("new", model.Running, 1)})
			assert.ErrorIs(t, err, repository.ErrUnavailable)
			assert.ErrorContains(t, err, reply)
			time.Sleep(500 * time.Millisecond)
			server.must(spell.end...)

			calls.Wait()
			for _, key := range keys {
				got, err := idempotency.Do[string](t.Context(), s, idempotency.Request{Key: key}, nil)
				require.NoError(t, err)
				assert.Equal(t, "first", got.Value)
			}
		})
	}
}

// A hosted server fails over by pointing its name at the new primary.
func TestRedisLeavesAConnectionToADemotedServer(t *testing.T) {
	t.Parallel()
	for _, call := range []string{"TryReserve", "Do", "Exists"} {
		t.Run(call, func(t *testing.T) {
			t.Parallel()
			old, promoted := startReplicated(t)
			var named atomic.Pointer[ownRedis]
			named.Store(old)
			client := redis.NewClient(&redis.Options{Addr: old.Options().Addr, Dialer: func(ctx context.Context, network, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, network, named.Load().Options().Addr)
			}})
			defer client.Close()
			repo, err := redisrepo.New(t.Context(), client, oneReplica)
			require.NoError(t, err)
			s := testdb.Wrap(t, repo, idempotency.Options{})
			require.True(t, reserve(t, s, "before"))

			promoted.must("replicaof", "no", "one")
			old.must("replicaof", "127.0.0.1", promoted.port)
			named.Store(promoted)
			waitUntil(t, func() bool { return strings.Contains(redisInfo(t, promoted.Client, "Replication", "slave0"), "online") })

			switch call {
			case "TryReserve":
				assert.True(t, reserve(t, s, "after"))
			case "Do":
				_, err = do(t, s, "after", "v")
				require.NoError(t, err)
			case "Exists":
				assert.False(t, exists(t, s, "after"))
			}
			assert.False(t, reserve(t, s, "before"))
		})
	}
}

func TestRedisServesReplaysWhenItIsFull(t *testing.T) {
	t.Parallel()
	for _, o := range []*redisrepo.Options{{AllowLoss: true}, oneReplica} {
		primary, _ := startReplicated(t)
		s := testdb.Wrap(t, primary.repository(o), idempotency.Options{TTL: time.Hour})
		require.True(t, reserve(t, s, "reserved"))
		_, err := do(t, s, "done", "first")
		require.NoError(t, err)

		primary.must("config", "set", "maxmemory", 1)
		got, err := do(t, s, "done", "second")
		require.NoError(t, err)
		assert.Equal(t, "first", got.Value)
		_, err = s.TryReserve(t.Context(), "new")
		require.ErrorIs(t, err, idempotency.ErrUnavailable)
		assert.False(t, reserve(t, s, "reserved"))
		primary.must("config", "set", "maxmemory", 0)
	}
}
