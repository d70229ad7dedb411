package engine

import (
	"context"
	"database/sql"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// BatchEntry is one key of a BatchExecution.
type BatchEntry struct {
	Request *AcquireRequest
	// Existing is another call's record, unless the entry is Acquired.
	Existing Existing
	// Err is why that record cannot be read.
	Err error

	held *model.Record
	// next replaces held at the commit. It is nil until fn has stored a completion.
	next *model.Record
}

// Acquired reports whether the batch holds the entry's key, so that fn should run.
func (b *BatchEntry) Acquired() bool { return b.held != nil }

// BatchExecution holds several keys by one transaction. Its caller defers Close. For each
// acquired entry it calls Enter, runs fn with Context and DB, and calls Leave. It then calls Commit.
type BatchExecution struct {
	*Transaction
	outer   *Engine // This engine works outside the transaction.
	entries []*BatchEntry
	// lockedIDs are the keys of all entries, which fn cannot write outside the transaction.
	lockedIDs map[model.ID]bool
}

// AcquireBatch begins a transaction, and reserves the keys of entries together. The IDs are
// distinct. The repository locks them in one order, so overlapping batches wait and do not deadlock.
// The transaction has the strictest isolation level of any entry.
func (e *Engine) AcquireBatch(ctx context.Context, entries []*BatchEntry) (*BatchExecution, error) {
	x := &BatchExecution{outer: e, entries: entries, lockedIDs: make(map[model.ID]bool, len(entries))}
	records, isolation := make([]*model.Record, len(entries)), sql.LevelDefault
	for i, entry := range entries {
		records[i] = entry.Request.Record
		if e.isLockedByCaller(ctx, records[i].ID) {
			return nil, ErrLockedByCaller
		}
		markRunning(records[i], model.NoQueue, e.Lease)
		x.lockedIDs[records[i].ID] = true
		isolation = max(isolation, e.chooseIsolation(entry.Request.Isolation))
	}
	var err error
	x.Transaction, err = e.beginTxAt(ctx, isolation, func(t *Transaction) error {
		found, err := t.engine.reserveRecords(ctx, records...)
		for i := 0; err == nil && i < len(entries); i++ {
			err = t.engine.acquireEntry(ctx, entries[i], found[i])
		}
		return err
	})
	return x, err
}

// acquireEntry fills entry in from the record that its reservation returned.
func (e *Engine) acquireEntry(ctx context.Context, entry *BatchEntry, found repository.Entry) error {
	req := entry.Request
	*entry = BatchEntry{Request: req} // The transaction may have been restarted.
	if found.Is(req.Record) {
		entry.held = req.Record
		return nil
	}
	entry.Existing, entry.Err = e.examineRecord(ctx, req, found)
	if entry.Err != nil || !e.mayTakeOver(ctx, req, entry.Existing) {
		return nil
	}
	got, err := e.tryAcquire(ctx, req)
	entry.held, entry.Existing = got.held, got.existing
	return err
}

// Examine says what the record of an entry that is not acquired means to another request for
// the same key.
func (x *BatchExecution) Examine(entry *BatchEntry, req *AcquireRequest) (Existing, error) {
	if entry.Existing.Record == nil {
		return Existing{}, entry.Err
	}
	return x.outer.examineRecord(x.callerCtx, req, entry.Existing.Entry)
}

// Enter sets a savepoint for entry's fn.
func (x *BatchExecution) Enter(entry *BatchEntry) error {
	return x.enter(x.callerCtx, &Call{Record: entry.held, lockedIDs: x.lockedIDs})
}

// Leave is called when entry's fn has returned c. It keeps fn's rows only if c is a value that
// can be stored. entryErr is why a completion was not kept. err means that the whole
// transaction is lost.
func (x *BatchExecution) Leave(entry *BatchEntry, c Completion) (entryErr, err error) {
	var next *model.Record
	entryErr = x.Transaction.Leave(c)
	if entryErr == nil && c.Outcome != model.NoOutcome {
		next, entryErr = x.outer.toCompleted(entry.held, c, entry.Request.TTL)
	}
	if entryErr == nil && next != nil && c.Outcome != model.FinalError {
		entryErr = wrapError("release the savepoint", x.savepoint.Commit(x.txCtx))
	}
	if entryErr == nil {
		entry.next = next
		return nil, nil
	}
	return entryErr, x.checkUsable()
}

// checkUsable rolls the last savepoint back, unless it has ended, and returns an error if the
// transaction has ended.
func (x *BatchExecution) checkUsable() error {
	err := x.savepoint.Rollback(x.txCtx)
	if err == nil {
		_, err = x.tx.Now(x.txCtx)
	}
	return wrapError("roll back to the savepoint", err)
}

// Commit stores the completions, and leaves the key of every other entry as it was found.
func (x *BatchExecution) Commit() error {
	var changes []repository.Change
	var completed *model.Record
	for _, entry := range x.entries {
		next, previous := entry.next, entry.Existing
		switch {
		case !entry.Acquired():
			continue
		case next != nil:
			completed = next
		case previous.Record != nil:
			next = toRestored(entry.held, previous.Record, model.KeyQueue)
		default:
			next = toReleased(*entry.held)
		}
		changes = append(changes, replaceHeld(entry.held, next))
	}
	if completed == nil {
		return nil // Close rolls the reservations back.
	}
	err := x.commit(changes...)
	x.close()
	if x.outer.tx == nil && isUnavailable(err) {
		_, err = x.outer.confirmCommit(x.callerCtx, completed, err) // One record tells for all.
	}
	return err
}

// Close rolls back unless Commit has succeeded.
func (x *BatchExecution) Close() { x.close() }
