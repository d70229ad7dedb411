package engine

import (
	"context"
	"iter"
	"time"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// listBatchSize is the number of records whose values are read with one statement.
const listBatchSize = 100

// Query selects the records that List yields.
type Query struct {
	// Scopes, unless it is nil, selects the records in these scopes.
	Scopes *repository.ScopeSet
	// OnlyRunning selects the records whose state is model.Running. On a Transactor their
	// cost does not depend on the number of other records.
	OnlyRunning bool
	// NeedsValue, unless it is nil, selects the running records that are read whole and decoded.
	NeedsValue func(repository.Entry) bool
}

// Listed is a record that List found, with its key and scope.
type Listed struct {
	Existing
	// DecodeErr is the error from Decode, if the record's value was read.
	DecodeErr error
}

// MayBeResumable is IsResumable for a record that was read without its result.
func MayBeResumable(found repository.Entry) bool {
	queue, _ := found.Queue()
	return queue > model.KeyQueue || found.ExpiresAt == model.Unfinished
}

// List yields the keys that match q, and never a record in model.InternalQueue. It is not a snapshot.
func (e *Engine) List(ctx context.Context, q Query) iter.Seq2[Listed, error] {
	return func(yield func(Listed, error) bool) {
		var pending []repository.Entry
		flush := func() bool {
			entries, err := e.rereadAll(ctx, pending)
			pending = pending[:0]
			if err != nil {
				yield(Listed{}, err)
				return false
			}
			for _, found := range entries {
				existing, err := e.Decode(found)
				if !yield(Listed{Existing: existing, DecodeErr: err}, nil) {
					return false
				}
			}
			return true
		}
		filter := repository.Filter{OnlyRunning: q.OnlyRunning, Scopes: q.Scopes}
		for found, err := range e.scanRecords(ctx, filter) {
			if err != nil {
				yield(Listed{}, wrapError("list", err))
				return
			}
			if queue, _ := found.Queue(); queue == model.InternalQueue || isAttachment(found.Record) || !filter.Matches(found.Record) {
				continue
			}
			if found.State == model.Running && q.NeedsValue != nil && q.NeedsValue(found) {
				pending = append(pending, found)
			} else if !yield(Listed{Existing: Existing{Entry: found, Status: e.Classify(found)}}, nil) {
				return
			}
			if len(pending) == listBatchSize && !flush() {
				return
			}
		}
		flush()
	}
}

// rereadAll reads scanned records again with their results, and gives them the key and scope that
// only a scan returns. It leaves out those that have been deleted.
func (e *Engine) rereadAll(ctx context.Context, scanned []repository.Entry) ([]repository.Entry, error) {
	if len(scanned) == 0 {
		return nil, nil
	}
	ids := make([]model.ID, len(scanned))
	for i, found := range scanned {
		ids[i] = found.ID
	}
	current, err := e.GetAll(ctx, ids...)
	if err != nil {
		return nil, err
	}
	entries := make([]repository.Entry, 0, len(current))
	for i, found := range current {
		if found.Record != nil {
			found.Record = new(*found.Record)
			found.Key, found.Scope = scanned[i].Key, scanned[i].Scope
			entries = append(entries, found)
		}
	}
	return entries, nil
}

// scanRecords yields at least the records that match filter. It uses the index on the expiry for
// running records, unless some of them may be outside the queues; see unqueued.go.
func (e *Engine) scanRecords(ctx context.Context, filter repository.Filter) iter.Seq2[repository.Entry, error] {
	return func(yield func(repository.Entry, error) bool) {
		_, hasIndex := e.base.(repository.Transactor)
		usesMarker := hasIndex && (filter.OnlyRunning || filter.Scopes == nil)
		var marker repository.Entry
		if usesMarker {
			var err error
			marker, err = e.Get(ctx, markerID)
			switch {
			case err != nil:
				yield(repository.Entry{}, err)
				return
			case filter.OnlyRunning && isMarkerValid(marker):
				e.scanQueues(ctx, filter.Scopes)(yield)
				return
			}
			filter.Scopes = nil // The marker speaks for the whole table.
		}

		startedAt, mover := time.Now(), queueMover{engine: e}
		for found, err := range e.Repository().Scan(ctx, filter) {
			if !yield(found, err) || err != nil {
				return
			}
			mover.add(ctx, found)
		}
		mover.flush(ctx)
		if usesMarker {
			mover.updateMarker(ctx, marker, time.Since(startedAt))
		}
	}
}

// scanQueues yields the running records that the index on the expiry finds.
func (e *Engine) scanQueues(ctx context.Context, scopes *repository.ScopeSet) iter.Seq2[repository.Entry, error] {
	filter := repository.Filter{OnlyRunning: true, MinExpiry: model.KeyQueue.Expiry(0), MaxExpiry: model.Unfinished, Scopes: scopes}
	return func(yield func(repository.Entry, error) bool) {
		leased := map[model.ID]bool{} // A renewal moves its record ahead of the scan, which meets it again.
		for found, err := range e.Repository().Scan(ctx, filter) {
			if err != nil {
				yield(found, err)
				return
			}
			if leased[found.ID] {
				continue
			}
			if !found.Lapsed() {
				leased[found.ID] = true
			}
			if !yield(found, nil) {
				return
			}
		}
	}
}
