package redisrepo

import (
	"context"
	"encoding/hex"
	"iter"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// pageSize is how many keys one SCAN examines.
const pageSize = 1000

// Get implements repository.Repository. It uses a script, so that a client that
// routes reads to replicas still asks the primary.
func (r *Repository) Get(ctx context.Context, ids []model.ID) ([]repository.Entry, error) {
	ops := make([]operation, len(ids))
	for i, id := range ids {
		ops[i] = r.newOperation(id, nil)
	}
	return r.run(ctx, getScript, ops)
}

// Scan implements repository.Repository. Whatever the filter, the server visits every key.
func (r *Repository) Scan(ctx context.Context, filter repository.Filter) iter.Seq2[repository.Entry, error] {
	filtered := scanScript
	filtered.args = encodeFilter(filter)
	return func(yield func(repository.Entry, error) bool) {
		var yielded recentIDs
		for page, err := range r.scanPages(ctx, filtered) {
			if err != nil {
				yield(repository.Entry{}, err)
				return
			}
			for _, e := range page {
				if filter.Matches(e.Record) && yielded.add(e.ID) && !yield(e, nil) {
					return
				}
			}
		}
	}
}

// encodeFilter returns the arguments of scan.lua. They are sent with every page, so a set
// of scopes that is larger than a page is left to the client.
func encodeFilter(filter repository.Filter) []any {
	args := []any{filter.OnlyRunning}
	if filter.Scopes != nil && len(filter.Scopes.Names()) <= pageSize {
		args = append(args, filter.Scopes.Prefix())
		for _, name := range filter.Scopes.Names() {
			args = append(args, name)
		}
	}
	return args
}

// recentIDs is a set that forgets its oldest IDs. SCAN repeats keys if the server shrinks its
// hash table, but only those of the buckets just before the cursor, so that is enough to skip them.
type recentIDs struct{ current, previous map[model.ID]bool }

// add inserts id, and reports whether it was new.
func (s *recentIDs) add(id model.ID) bool {
	const generationSize = 20_000
	if s.current[id] || s.previous[id] {
		return false
	}
	if s.current == nil || len(s.current) == generationSize {
		s.previous, s.current = s.current, map[model.ID]bool{}
	}
	s.current[id] = true
	return true
}

// scanPages runs s on each key under the prefix, a page at a time, and yields the
// records that it replies with.
func (r *Repository) scanPages(ctx context.Context, s script) iter.Seq2[[]repository.Entry, error] {
	return func(yield func([]repository.Entry, error) bool) {
		servers, err := r.primaries(ctx)
		if err != nil {
			yield(nil, err)
			return
		}
		for _, server := range servers {
			for cursor, first := uint64(0), true; first || cursor != 0; first = false {
				var page []repository.Entry
				page, cursor, err = r.scanPage(ctx, server, s, cursor)
				if !yield(page, err) || err != nil {
					return
				}
			}
		}
	}
}

var globEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`)

func (r *Repository) scanPage(ctx context.Context, server redis.UniversalClient, s script, cursor uint64) (page []repository.Entry, next uint64, err error) {
	pattern := globEscaper.Replace(r.prefix) + "*"
	var keys []string
	err = r.runWithRetry(ctx, func() (err error) {
		keys, next, err = server.Scan(ctx, cursor, pattern, pageSize).Result()
		return err
	})
	if err != nil {
		return nil, 0, err
	}
	ops := make([]operation, 0, len(keys))
	for _, key := range keys {
		var id model.ID
		digest := key[len(r.prefix):]
		if len(digest) != hex.EncodedLen(len(id)) {
			continue
		}
		if _, err := hex.Decode(id[:], []byte(digest)); err == nil {
			ops = append(ops, operation{id: id, key: key})
		}
	}
	page, err = r.run(ctx, s, ops)
	return slices.DeleteFunc(page, func(e repository.Entry) bool { return e.Record == nil }), next, err
}
