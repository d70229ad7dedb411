package integration

import (
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/repository/redisrepo"
)

func TestRedisNew_RejectsUnknownClientType(t *testing.T) {
	t.Parallel()
	client := testdb.New(t, "redis").Connect(t).Redis.(*redis.Client)
	cluster := testdb.New(t, "cluster").Connect(t).Redis.(*redis.ClusterClient)
	pipeliner, err := cluster.AutoPipeline()
	require.NoError(t, err)
	multiDB, err := redis.NewMultiDBClient(t.Context(), &redis.MultiDBOptions{
		Clients: []redis.MultiDBClientConfig{{Options: &redis.Options{Addr: client.Options().Addr}}},
	})
	require.NoError(t, err)
	defer multiDB.Close()
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"shard": client.Options().Addr}})
	defer ring.Close()

	for _, test := range []struct {
		name     string
		client   redis.UniversalClient
		expected string
	}{
		{"MultiDBClient", multiDB, "pass a *redis.Client"},
		{"AutoPipeliner", pipeliner, "pass a *redis.Client"},
		{"Ring", ring, "pass a *redis.Client"},
		{"wrapper", struct{ redis.UniversalClient }{ring}, "pass a *redis.Client"},
		{"nil", nil, "the client is nil"},
		{"nil pointer", (*redis.Client)(nil), "the client is nil"},
	} {
		t.Run(test.name, func(t *testing.T) {
			_, err := redisrepo.New(t.Context(), test.client, &redisrepo.Options{AllowLoss: true, AllowEviction: true})
			require.ErrorContains(t, err, test.expected)
		})
	}
}

func TestRedisNew_RejectsUserWhoCannotStoreResults(t *testing.T) {
	t.Parallel()
	server := startRedis(t, "--appendonly", "yes")
	openAs := func(t *testing.T, rules ...any) (*redisrepo.Repository, error) {
		server.must(append([]any{"acl", "setuser", "app", "reset", "on", ">password", "~idempotency:*"}, rules...)...)
		client := redis.NewClient(&redis.Options{Addr: server.Options().Addr, Username: "app", Password: "password"})
		t.Cleanup(func() { client.Close() })
		return redisrepo.New(t.Context(), client, nil)
	}
	for _, command := range []string{"time", "eval", "evalsha", "get", "pttl"} {
		t.Run("without "+command, func(t *testing.T) {
			_, err := openAs(t, "+@all", "-"+command)
			require.ErrorContains(t, err, "run a script")
		})
	}
	t.Run("with the documented commands", func(t *testing.T) {
		repo, err := openAs(t, "+info", "+time", "+scan", "+eval", "+evalsha", "+get", "+getrange", "+set", "+pttl")
		require.NoError(t, err)
		doAndReplay(t, testdb.Wrap(t, repo, idempotency.Options{}), "k")
	})
}
