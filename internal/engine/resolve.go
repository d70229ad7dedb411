package engine

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/retry"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// The methods in this file change a record that no call holds. The caller reads it with
// Inspect, decides by its status, and changes it by compare-and-swap.

// ErrRedacted means that a result was given for a record that Redact has erased.
var ErrRedacted = errors.New("the key was redacted, so it cannot be given a result")

// Inspect reads and decodes the record with identity's ID, and gives it identity's key and
// scope. A record that cannot be decoded is an error, so that it is not changed.
func (e *Engine) Inspect(ctx context.Context, identity *model.Record) (Existing, error) {
	if e.isLockedByCaller(ctx, identity.ID) {
		return Existing{}, ErrLockedByCaller
	}
	found, err := e.Get(ctx, identity.ID)
	if err != nil {
		return Existing{}, err
	}
	if found.Record != nil && !isRedacted(found.Record) {
		found.Record = new(*found.Record)
		found.Key, found.Scope = identity.Key, identity.Scope
	}
	return e.Decode(found)
}

// Free releases a key. The tombstone keeps the owner, so it stops a call that was only paused.
func (e *Engine) Free(ctx context.Context, existing Existing) (WriteResult, error) {
	tombstone, nonce := toReleased(*existing.Record), model.NewToken()
	tombstone.PayloadHash = nonce[:] // With the same owner, only this tells two concurrent calls apart.
	return e.replaceExisting(ctx, existing, tombstone)
}

// SetResult completes a key with c, for ttl. A key that is already done keeps its expiry.
func (e *Engine) SetResult(ctx context.Context, existing Existing, c Completion, ttl time.Duration) (WriteResult, error) {
	if isRedacted(existing.Record) {
		return WriteResult{}, wrapError("resolve", ErrRedacted)
	}
	if existing.State == model.Done {
		ttl = remainingTTL(existing.Entry)
	}
	if c.Outcome == model.NotStored && len(existing.PayloadHash) == 0 {
		c.Outcome = model.NoOutcome // The record would otherwise look redacted.
	}
	next, err := e.toCompleted(existing.Record, c, ttl)
	if err != nil {
		return WriteResult{}, wrapError("resolve", err)
	}
	next.Owner = model.NewToken()
	return e.replaceExisting(ctx, existing, next)
}

// Reschedule gives a running record whose lease has expired a new value, and makes it due in
// queue after due.
func (e *Engine) Reschedule(ctx context.Context, existing Existing, v Value, queue model.Queue, due time.Duration) (WriteResult, error) {
	next := toSuspended(*existing.Record, queue, due)
	if err := e.SealValue(next, v); err != nil {
		return WriteResult{}, wrapError("resolve", err)
	}
	return e.replaceExisting(ctx, existing, next)
}

// replaceExisting makes a change in a statement of its own, whose row count then proves whether
// it was applied. Another call may take the key at once, so where the record has to be read back,
// a transaction keeps it locked until then.
func (e *Engine) replaceExisting(ctx context.Context, existing Existing, next *model.Record) (WriteResult, error) {
	var obsolete Attachments
	if next.State != model.Running {
		obsolete = existing.Note.Attachments
	}
	var stored repository.Entry
	write := func(e *Engine) (err error) {
		stored, err = e.writeAndErase(ctx, next, obsolete, func(e *Engine) (repository.Entry, error) {
			return firstEntry(e.Repository().Swap(ctx, []repository.Change{replaceFound(existing.Entry, next)}))
		})
		return err
	}
	var err error
	if repo, ok := e.base.(repository.Transactor); ok && repo.Batching().SwapNeedsTx {
		err = e.transact(ctx, write)
	} else {
		err = retry.Do(ctx, retry.NoTimeout, isLocked, func() error { return write(e) })
	}
	switch {
	case err != nil:
		return WriteResult{}, wrapError("resolve", retry.JoinContextError(ctx, err))
	case stored.Is(next) && bytes.Equal(stored.PayloadHash, next.PayloadHash):
		return WriteResult{Applied: true}, nil
	}
	return WriteResult{Status: e.Classify(stored)}, nil
}

// remainingTTL returns the TTL with which a write keeps found's expiry.
func remainingTTL(found repository.Entry) time.Duration {
	remaining := found.ExpiresAt - found.Now
	if found.ExpiresAt == model.Never || remaining > model.Forever.Microseconds() {
		return model.Forever
	}
	return time.Duration(max(remaining, 1)) * time.Microsecond
}
