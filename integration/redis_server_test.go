package integration

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/repository/redisrepo"
)

// ownRedis is a server that one test has to itself, so that it can change, stop or kill it.
type ownRedis struct {
	*redis.Client // This client sends the test's own commands.
	t             *testing.T
	port          string
	command       []string
	process       *exec.Cmd
}

// startRedis starts the program that the shared test server runs, with the given options.
func startRedis(t *testing.T, options ...string) *ownRedis {
	t.Helper()
	shared := testdb.New(t, "redis").Connect(t).Redis
	program, err := exec.LookPath(redisInfo(t, shared, "Server", "executable"))
	if err != nil {
		t.Skip("the Redis server's program is not on this machine")
	}
	s := &ownRedis{t: t, port: unusedPort()}
	s.command = append([]string{
		program, "--bind", "127.0.0.1", "--port", s.port, "--dir", t.TempDir(), "--repl-diskless-sync-delay", "0",
	}, options...)
	s.Client = s.connect()
	t.Cleanup(s.kill)
	s.start()
	return s
}

// startReplicated starts a primary and its replica.
func startReplicated(t *testing.T) (primary, replica *ownRedis) {
	t.Helper()
	primary = startRedis(t, "--appendonly", "yes")
	replica = startRedis(t, "--appendonly", "yes", "--replicaof", "127.0.0.1", primary.port)
	waitUntil(t, func() bool {
		conn := primary.Conn()
		defer conn.Close()
		conn.Set(t.Context(), "ready", "", 0)
		return conn.Wait(t.Context(), 1, time.Second).Val() == 1
	})
	return primary, replica
}

// unusedPort avoids the ports of scripts/servers.sh, and those of outgoing connections.
func unusedPort() string {
	for {
		port := strconv.Itoa(10_000 + rand.N(10_000))
		if listener, err := net.Listen("tcp", "127.0.0.1:"+port); err == nil && listener.Close() == nil {
			return port
		}
	}
}

func (s *ownRedis) start() {
	s.t.Helper()
	s.process = exec.Command(s.command[0], s.command[1:]...)
	require.NoError(s.t, s.process.Start())
	waitUntil(s.t, func() bool {
		conn, err := net.Dial("tcp", s.Options().Addr)
		return err == nil && conn.Close() == nil && s.DBSize(s.t.Context()).Err() == nil
	})
}

func (s *ownRedis) kill() {
	_ = s.process.Process.Kill()
	_ = s.process.Wait()
}

func (s *ownRedis) connect() *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: "127.0.0.1:" + s.port})
	s.t.Cleanup(func() { client.Close() })
	return client
}

// must sends a command that has to succeed.
func (s *ownRedis) must(args ...any) {
	s.t.Helper()
	require.NoError(s.t, s.Do(context.Background(), args...).Err(), fmt.Sprint(args...))
}

// repository returns a repository on connections of its own.
func (s *ownRedis) repository(o *redisrepo.Options) *redisrepo.Repository {
	s.t.Helper()
	repo, err := redisrepo.New(s.t.Context(), s.connect(), o)
	require.NoError(s.t, err)
	return repo
}

func (s *ownRedis) store(o *redisrepo.Options) *idempotency.Store {
	s.t.Helper()
	return testdb.Wrap(s.t, s.repository(o), idempotency.Options{})
}

func redisInfo(t *testing.T, client redis.UniversalClient, section, name string) string {
	t.Helper()
	info := redis.NewInfoCmd(t.Context(), "info")
	require.NoError(t, client.Process(t.Context(), info))
	return info.Item(section, name)
}

func waitUntil(t *testing.T, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "waited for a minute")
	}
}
