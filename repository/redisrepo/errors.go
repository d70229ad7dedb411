package redisrepo

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/retry"
	"github.com/idempotency/idempotency/repository"
)

// transientReplies start the replies that report a transient error.
var transientReplies = []string{
	// The server is starting, busy, full, or cannot write to its disk.
	"LOADING", "BUSY", "max number of clients", "OOM", "MISCONF",
	// It is failing over, or lacks replicas. go-redis closes a connection that gets READONLY.
	"READONLY", "MASTERDOWN", "NOREPLICAS", "UNBLOCKED", "REDIRECT", "WAIT cannot be used with",
	// The cluster is changing.
	"CLUSTERDOWN", "TRYAGAIN", "MOVED", "ASK",
}

// oversizeReplies start the error replies to a value that exceeds proto-max-bulk-len.
var oversizeReplies = []string{"Protocol error: invalid bulk length", "string exceeds maximum allowed size"}

// isTransient reports whether a retry may succeed after err.
func isTransient(err error) bool {
	if _, ok := errors.AsType[redis.Error](err); ok {
		return slices.ContainsFunc(transientReplies, func(prefix string) bool { return redis.HasErrorPrefix(err, prefix) })
	}
	return !errors.Is(err, redis.ErrClosed) && !errors.Is(err, errCorrupt) && !errors.Is(err, errBadReply)
}

// runWithRetry calls fn again, for a short while, if the server is unavailable.
func (r *Repository) runWithRetry(ctx context.Context, fn func() error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	shouldRetry := func(err error) bool {
		// A full server is reported at once, so that replays do not queue behind new keys.
		if !isTransient(err) || redis.HasErrorPrefix(err, "OOM") {
			return false
		}
		if cluster, ok := r.client.(*redis.ClusterClient); ok {
			cluster.ReloadState(ctx) // The key may have a new primary.
		}
		return true
	}
	err := retry.Do(ctx, retry.DefaultTimeout, shouldRetry, fn)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return retry.JoinContextError(ctx, err)
	case errors.Is(err, redis.ErrClosed):
		return fmt.Errorf("%w: %w", repository.ErrClosed, err)
	case slices.ContainsFunc(oversizeReplies, func(prefix string) bool { return redis.HasErrorPrefix(err, prefix) }):
		return fmt.Errorf("%w: %w", repository.ErrInvalidRecord, err)
	case isTransient(err):
		return fmt.Errorf("%w: %w", repository.ErrUnavailable, err)
	}
	return err
}
