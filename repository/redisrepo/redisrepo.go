// Package redisrepo keeps records in Redis or Valkey: one server, Sentinel or a
// cluster. Each record is one string, which Redis itself expires.
//
// A key that Redis loses is a command that runs again. So New accepts a lone server
// only if it has an append-only file, and a replicated one only with Options.Replicas.
package redisrepo

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// Options configure a Repository. Nil means all defaults.
type Options struct {
	// Prefix starts every Redis key. The default is "idempotency:".
	Prefix string
	// Replicas is how many replicas must have a write before it is acknowledged. Set it
	// to the number of replicas that each primary has. While fewer answer, calls fail
	// with ErrUnavailable. The default is 0, which New accepts only for a server that
	// has no replicas.
	Replicas int
	// AllowLoss accepts a server that can lose acknowledged keys: one that has no
	// append-only file, or has replicas that are not waited for. A command whose key was
	// lost runs again. The default is to refuse such a server.
	AllowLoss bool
	// AllowEviction accepts a server that may evict keys when memory is short. A
	// command whose key was evicted runs again. The default is to refuse it.
	AllowEviction bool
	// Clock replaces Redis's clock, for tests. Records are then removed by Purge,
	// not by Redis. The default is nil.
	Clock func() time.Time
}

// Repository is a repository.Repository on Redis. It has no transactions.
type Repository struct {
	client   redis.UniversalClient
	prefix   string
	replicas int
	clock    func() time.Time
	// multiKey means that one script may take keys of different hash slots.
	multiKey atomic.Bool
	// metDuplicate records whether the last Put met a key that was taken.
	metDuplicate atomic.Bool
	// hasSetGet means that every server accepts SET with both NX and GET.
	hasSetGet atomic.Bool
}

var _ repository.Repository = (*Repository)(nil)

// New returns a repository on client, which must be a *redis.Client or a *redis.ClusterClient.
// It rejects servers that can lose acknowledged keys or cannot run its scripts, and its error
// says what to set.
func New(ctx context.Context, client redis.UniversalClient, o *Options) (*Repository, error) {
	if o == nil {
		o = &Options{}
	}
	if o.Replicas < 0 {
		return nil, fmt.Errorf("redisrepo: Options.Replicas is %d, and must not be negative", o.Replicas)
	}
	if err := checkClientType(client); err != nil {
		return nil, fmt.Errorf("redisrepo: %w", err)
	}
	r := &Repository{client: client, prefix: cmp.Or(o.Prefix, "idempotency:"), replicas: o.Replicas, clock: o.Clock}
	if err := r.checkServers(ctx, o); err != nil {
		return nil, fmt.Errorf("redisrepo: %w", err)
	}
	return r, nil
}

func (r *Repository) primaries(ctx context.Context) ([]redis.UniversalClient, error) {
	cluster, ok := r.client.(*redis.ClusterClient)
	if !ok {
		return []redis.UniversalClient{r.client}, nil
	}
	var mu sync.Mutex
	var servers []redis.UniversalClient
	err := cluster.ForEachMaster(ctx, func(_ context.Context, server *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		servers = append(servers, server)
		return nil
	})
	return servers, err
}

func (r *Repository) key(id model.ID) string {
	return string(hex.AppendEncode(append(make([]byte, 0, 128), r.prefix...), id[:]))
}

// Now implements repository.Repository.
func (r *Repository) Now(ctx context.Context) (int64, error) {
	if r.clock != nil {
		return r.clock().UnixMicro(), nil
	}
	var now time.Time
	err := r.runWithRetry(ctx, func() (err error) {
		now, err = r.client.Time(ctx).Result()
		return err
	})
	return now.UnixMicro(), err
}
