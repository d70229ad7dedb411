// Package memrepo keeps records in memory, for unit tests. They are shared with
// no other process, and end with this one.
package memrepo

import (
	"bytes"
	"context"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// Options configure a Repository. Nil means all defaults.
type Options struct {
	// Clock tells the time. The default is time.Now.
	Clock func() time.Time
}

// Repository is a repository.Repository in memory. It has no transactions.
type Repository struct {
	clock   func() time.Time
	mu      sync.Mutex
	records map[model.ID]*model.Record // A record is replaced, and never changed.
}

var _ repository.Repository = (*Repository)(nil)

// New returns an empty repository.
func New(o *Options) *Repository {
	r := &Repository{clock: time.Now, records: map[model.ID]*model.Record{}}
	if o != nil && o.Clock != nil {
		r.clock = o.Clock
	}
	return r
}

// atomically runs fn under the lock with the time, unless ctx has ended.
func (r *Repository) atomically(ctx context.Context, fn func(now int64)) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	fn(r.clock().UnixMicro())
	return nil
}

func (r *Repository) entry(id model.ID, now int64) repository.Entry {
	return repository.Entry{Record: r.records[id], Now: now}
}

func (r *Repository) keep(record model.Record) {
	record.PayloadHash, record.Result = bytes.Clone(record.PayloadHash), bytes.Clone(record.Result)
	r.records[record.ID] = &record
}

// Put implements repository.Repository.
func (r *Repository) Put(ctx context.Context, records []*model.Record) (entries []repository.Entry, err error) {
	err = r.atomically(ctx, func(now int64) {
		for _, w := range records {
			if stored := r.records[w.ID]; stored == nil || w.Replaces(stored, now) {
				next := w.At(now)
				if stored != nil && stored.Owner == w.Owner {
					next.CreatedAt = stored.CreatedAt
				}
				r.keep(next)
			}
			entries = append(entries, r.entry(w.ID, now))
		}
	})
	return entries, err
}

// Swap implements repository.Repository.
func (r *Repository) Swap(ctx context.Context, changes []repository.Change) (entries []repository.Entry, err error) {
	err = r.atomically(ctx, func(now int64) {
		for _, c := range changes {
			if stored := r.entry(c.Next.ID, now); c.Expect.Matches(stored) {
				next := c.Next.At(now)
				next.CreatedAt = stored.CreatedAt
				r.keep(next)
			}
			entries = append(entries, r.entry(c.Next.ID, now))
		}
	})
	return entries, err
}

// Get implements repository.Repository.
func (r *Repository) Get(ctx context.Context, ids []model.ID) (entries []repository.Entry, err error) {
	err = r.atomically(ctx, func(now int64) {
		for _, id := range ids {
			entries = append(entries, r.entry(id, now))
		}
	})
	return entries, err
}

// Scan implements repository.Repository.
func (r *Repository) Scan(ctx context.Context, filter repository.Filter) iter.Seq2[repository.Entry, error] {
	return func(yield func(repository.Entry, error) bool) {
		var records []*model.Record
		var at int64
		if err := r.atomically(ctx, func(now int64) { records, at = slices.Collect(maps.Values(r.records)), now }); err != nil {
			yield(repository.Entry{}, err)
		}
		for _, stored := range records {
			record := *stored
			record.Result = nil
			if filter.Matches(&record) && !yield(repository.Entry{Record: &record, Now: at}, nil) {
				return
			}
		}
	}
}

// Purge implements repository.Repository.
func (r *Repository) Purge(ctx context.Context) iter.Seq2[repository.Purged, error] {
	return func(yield func(repository.Purged, error) bool) {
		var purged repository.Purged
		err := r.atomically(ctx, func(now int64) {
			for id, record := range r.records {
				if record.Expired(now) {
					delete(r.records, id)
					purged.Deleted++
				}
			}
		})
		yield(purged, err)
	}
}

// Now implements repository.Repository.
func (r *Repository) Now(ctx context.Context) (int64, error) { return r.clock().UnixMicro(), ctx.Err() }
