package redisrepo

import (
	"context"
	"iter"
	"slices"
	"time"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// Put implements repository.Repository.
func (r *Repository) Put(ctx context.Context, records []*model.Record) ([]repository.Entry, error) {
	ops, now := make([]operation, len(records)), time.Now().UnixMicro()
	for i, record := range records {
		ops[i] = r.newOperation(record.ID, record)
		ops[i].set = r.newSet(ctx, &ops[i], now)
	}
	entries, err := r.run(ctx, putScript, ops)
	metDuplicate := false
	for i, e := range entries {
		metDuplicate = metDuplicate || !e.Is(records[i])
	}
	r.metDuplicate.Store(metDuplicate)
	return entries, err
}

// Swap implements repository.Repository.
func (r *Repository) Swap(ctx context.Context, changes []repository.Change) ([]repository.Entry, error) {
	ops := make([]operation, len(changes))
	for i, c := range changes {
		var lapsed byte
		if c.Expect.Lapsed {
			lapsed = 1
		}
		ops[i] = r.newOperation(c.Next.ID, c.Next)
		ops[i].condition = slices.Concat(c.Expect.Owner[:], []byte{byte(c.Expect.State), lapsed})
	}
	return r.run(ctx, swapScript, ops)
}

// Purge implements repository.Repository. Redis removes expired records by
// itself, so there is nothing to do unless the clock is a test's.
func (r *Repository) Purge(ctx context.Context) iter.Seq2[repository.Purged, error] {
	return func(yield func(repository.Purged, error) bool) {
		if r.clock == nil {
			return
		}
		for deleted, err := range r.scanPages(ctx, purgeScript) {
			if !yield(repository.Purged{Deleted: int64(len(deleted))}, err) {
				return
			}
		}
	}
}
