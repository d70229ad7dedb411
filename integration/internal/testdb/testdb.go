// Package testdb hands the integration tests their databases. Each server is named
// by IDEMPOTENCY_TEST_<NAME>, and skipped if that is not set.
package testdb

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/repository"
	"github.com/idempotency/idempotency/repository/redisrepo"
)

// Groups of backends.
var (
	MySQLs  = []string{"mysql", "mariadb"}
	Servers = []string{"mysql", "mariadb", "postgres", "sqlserver"}
	SQL     = slices.Concat(Servers, []string{"sqlite"})
	Main    = slices.Concat(SQL, []string{"redis"})
	All     = slices.Concat(Main, []string{"pgbouncer", "redis6", "valkey", "cluster"})

	// ConformanceOnly are the backends that run only the conformance suite.
	ConformanceOnly = []string{"mysql84", "postgres14"}

	// Distributed are the engines that scripts/servers.sh cannot start. They run the conformance
	// suite and the tests of locks, purges and races.
	Distributed = []string{"citus", "tidb"}

	// Replicated are the set-ups that scripts/servers.sh can fail over.
	Replicated = []string{"sentinel", "replicated_cluster", "standby", "galera"}
)

// Place is a table or a Redis prefix that one test has to itself.
type Place struct {
	Backend, URL, Name string
}

// URL returns a server's address, or "".
func URL(name string) string { return os.Getenv("IDEMPOTENCY_TEST_" + strings.ToUpper(name)) }

// Passed tells scripts/test.sh that a backend has run, if the test ends without a failure.
func Passed(t *testing.T, name string) {
	t.Cleanup(func() {
		if path := os.Getenv("IDEMPOTENCY_TEST_REPORT"); path != "" && !t.Failed() && !t.Skipped() {
			f, err := os.OpenFile(path, os.O_APPEND|os.O_WRONLY, 0) //nolint:gosec // the script names the file
			require.NoError(t, err)
			defer f.Close()
			fmt.Fprintln(f, name)
		}
	})
}

// Unique returns a name that no other test uses.
func Unique() string { return "t_" + strings.ToLower(rand.Text()[:12]) }

// Each runs test in parallel on a new place in each named backend.
func Each(t *testing.T, names []string, test func(*testing.T, Place)) {
	t.Helper()
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, New(t, name))
		})
	}
}

// New returns a place with no table yet, which is removed when the test ends.
func New(t *testing.T, name string) Place {
	t.Helper()
	p := Place{Backend: name, URL: URL(name), Name: Unique()}
	if name == "sqlite" {
		p.URL = "sqlite:" + filepath.Join(t.TempDir(), "keys.db")
	}
	if p.URL == "" {
		t.Skipf("IDEMPOTENCY_TEST_%s is not set", strings.ToUpper(name))
	}
	t.Cleanup(func() { assert.NoError(t, p.Remove(context.Background())) })
	return p
}

// Remove deletes the table or the keys.
func (p Place) Remove(ctx context.Context) error {
	b, err := backend.Open(p.URL)
	if err != nil {
		return err
	}
	defer b.Close()
	if b.DB != nil {
		return b.DB.Exec("DROP TABLE IF EXISTS " + p.Name).Error
	}
	remove := func(ctx context.Context, server *redis.Client) error {
		for cursor := uint64(0); ; {
			keys, next, err := server.Scan(ctx, cursor, p.Name+"*", 10_000).Result()
			if err != nil {
				return err
			}
			pipe := server.Pipeline()
			for _, key := range keys {
				pipe.Del(ctx, key)
			}
			if _, err := pipe.Exec(ctx); err != nil || next == 0 {
				return err
			}
			cursor = next
		}
	}
	if cluster, ok := b.Redis.(*redis.ClusterClient); ok {
		return cluster.ForEachMaster(ctx, remove)
	}
	server, _ := b.Redis.(*redis.Client)
	return remove(ctx, server)
}

// With returns the place with driver options added to its URL.
func (p Place) With(options string) Place {
	if strings.Contains(p.URL, "?") {
		p.URL += "&" + options
	} else {
		p.URL += "?" + options
	}
	return p
}

// Connect opens a new pool, which is closed when the test ends.
func (p Place) Connect(t *testing.T) *backend.Backend {
	t.Helper()
	b, err := backend.Open(p.URL)
	require.NoError(t, err)
	t.Cleanup(func() { b.Close() })
	if b.DB != nil {
		pool, err := b.DB.DB()
		require.NoError(t, err)
		pool.SetMaxOpenConns(16)
		pool.SetMaxIdleConns(16)
	}
	return b
}

// Repository migrates the place and returns its repository on b.
func (p Place) Repository(t *testing.T, b *backend.Backend, clock func() time.Time) repository.Repository {
	t.Helper()
	require.NoError(t, b.Migrate(t.Context(), p.Name))
	if p.Backend == "citus" {
		p.Distribute(t, b)
	}
	var repo repository.Repository
	var err error
	if b.DB != nil {
		repo, err = repository.New(t.Context(), b.DB, &repository.Options{Table: p.Name, Clock: clock})
	} else {
		o := b.RedisOptions(p.Name)
		o.Clock = clock
		repo, err = redisrepo.New(t.Context(), b.Redis, o)
	}
	require.NoError(t, err)
	return repo
}

// Distribute distributes the place's table on Citus, unless it is already distributed.
func (p Place) Distribute(t *testing.T, b *backend.Backend) {
	t.Helper()
	require.NoError(t, b.DB.Exec("SELECT create_distributed_table(?,'key_hash',shard_count=>4,colocate_with=>'none')"+
		" WHERE NOT EXISTS(SELECT FROM pg_dist_partition WHERE logicalrelid=to_regclass(?))", p.Name, p.Name).Error)
}

// Store returns a store on a new pool.
func (p Place) Store(t *testing.T, o idempotency.Options) (*idempotency.Store, *backend.Backend) {
	t.Helper()
	b := p.Connect(t)
	return Wrap(t, p.Repository(t, b, nil), o), b
}

// Wrap returns a store on repo that logs nothing, and is drained when the test ends.
func Wrap(t *testing.T, repo repository.Repository, o idempotency.Options) *idempotency.Store {
	t.Helper()
	o.Logger = slog.New(slog.DiscardHandler)
	s, err := idempotency.New(repo, &o)
	require.NoError(t, err)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		_ = s.Drain(ctx) // If the test has cut the connection, closing the pool ends the writes.
	})
	return s
}
