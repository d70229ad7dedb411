package engine

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// Completion is what fn returned.
type Completion struct {
	// Outcome and Data are what to store. Outcome is NoOutcome if fn failed.
	Outcome model.Outcome
	Data    []byte
	// Err is why fn failed, or why its outcome is NotStored.
	Err error
	// Retryable means that fn failed and is known to have had no effect.
	Retryable bool
}

// CallResult is what became of a key after fn returned.
type CallResult struct {
	// Written means that the last write is known to have been committed.
	Written bool
	// Stored means that a retry will replay the completion.
	Stored bool
	// Abandoned means that the outcome was left unknown.
	Abandoned bool
	// LeaseLost means that another call has taken the key over, or may have.
	LeaseLost bool
}

// ErrPanic is the cause that is recorded for an attempt that panicked.
var ErrPanic = errors.New("the work panicked")

// Execution is one attempt that holds a key by a lease. Its caller defers Close, runs fn
// under Context, and then calls Finish or one of Complete, Release and Suspend. Only the
// first of those calls has an effect. Each writes even if the caller's context is cancelled.
type Execution struct {
	// Previous is the record that this attempt took over. Its Record is nil on a first attempt.
	Previous Existing
	// OnDeferredFinish, if it is set before fn runs, gets the result of a deferred completion.
	OnDeferredFinish func(Completion, CallResult)

	lease
	request   *AcquireRequest
	call      Call
	startedAt time.Time
	// attachments are those of the record that is held.
	attachments Attachments
	// inDoubt is the record of an Update that failed, but may have been written.
	inDoubt            *model.Record
	finished, deferred atomic.Bool
}

// startExecution starts the lease on a record whose write was sent at sentAt.
func (e *Engine) startExecution(ctx context.Context, req *AcquireRequest, got acquisition, sentAt time.Time) (*Execution, error) {
	x := &Execution{Previous: got.existing, request: req, startedAt: time.Now(), attachments: got.existing.Note.Attachments}
	x.call = Call{Record: got.held, engine: e.shared, execution: x}
	x.lease = lease{engine: e, record: got.held, renewedAt: sentAt, allowsTakeover: req.Rerun}
	if err := x.startLease(ctx); err != nil {
		e.rollbackAcquire(ctx, req, got, err)
		return nil, wrapError("reserve", err)
	}
	return x, nil
}

// Context returns the context for fn. It is cancelled if the lease is lost.
func (x *Execution) Context() context.Context { return x.call.enter(x.ctx) }

// Cancel cancels fn's context.
func (x *Execution) Cancel() { x.cancel(nil) }

// Age returns the record's age on the repository's clock, in microseconds.
func (x *Execution) Age() int64 {
	age := time.Since(x.startedAt).Microseconds()
	if x.Previous.Record != nil {
		age += x.Previous.Now - x.Previous.CreatedAt
	}
	return age
}

// Close abandons the key if fn has panicked. Otherwise it does nothing.
func (x *Execution) Close() {
	if !x.finished.Load() && !x.deferred.Load() {
		x.Finish(Completion{Err: ErrPanic})
	}
}

// Finish completes, releases or abandons the key, as c requires.
func (x *Execution) Finish(c Completion) CallResult {
	switch {
	case c.Outcome != model.NoOutcome:
		return x.Complete(c)
	case c.Retryable && x.Previous.Record == nil: // A rerun's failure says nothing about earlier attempts.
		return x.Release()
	case x.request.Checkpoint.Resumable:
		return x.Suspend(Suspension{})
	}
	note := x.request.Note
	note.Cause = DescribeError(c.Err)
	return x.Suspend(Suspension{Value: encodeNote(note)})
}

// beginFinish notes that fn has returned. It reports false if that was already noted. Later
// renewals may see the last write and take it for a takeover, so wasLost is read now.
func (x *Execution) beginFinish() (held *model.Record, wasLost, ok bool) {
	if x.finished.Swap(true) {
		return nil, false, false
	}
	x.call.returned.Store(true)
	held, wasLost = x.Record(), x.isLost()
	x.cancel(nil)
	return held, wasLost, true
}

// Complete stores c's value. If that proves impossible, it records that fn has run. A value
// that reaches the record first stands even if the lease was lost.
func (x *Execution) Complete(c Completion) CallResult {
	held, wasLost, ok := x.beginFinish()
	if !ok {
		return CallResult{}
	}
	e := x.engine
	var next *model.Record
	var found repository.Entry
	write := func(ctx context.Context) (err error) {
		if next == nil {
			next, err = e.toCompleted(held, c, x.request.TTL)
		}
		if err == nil {
			found, err = e.writeAndErase(ctx, next, x.attachments, func(e *Engine) (repository.Entry, error) { return e.put(ctx, next) })
		}
		return err
	}
	writeWithoutValue := func(ctx context.Context) error {
		next = toDone(*held, model.NotStored, x.request.TTL)
		return write(ctx)
	}
	if e.writeWithRetry(&x.lease, len(c.Data), write, writeWithoutValue) != nil {
		return CallResult{LeaseLost: wasLost}
	}
	written := found.Is(next)
	return CallResult{Written: written, Stored: written && found.Outcome.HasValue(), LeaseLost: !written}
}

// Release frees the key, so that a retry runs.
func (x *Execution) Release() CallResult {
	held, wasLost, ok := x.beginFinish()
	if !ok {
		return CallResult{}
	}
	next := toReleased(*held)
	var found repository.Entry
	err := x.engine.writeWithRetry(&x.lease, 0, func(ctx context.Context) (err error) {
		found, err = x.engine.put(ctx, next)
		return err
	}, nil)
	if err != nil {
		return CallResult{LeaseLost: wasLost}
	}
	replaced := x.wasReplaced(found, next)
	return CallResult{Written: !replaced, LeaseLost: wasLost || replaced}
}

// Suspension says how Suspend leaves a record.
type Suspension struct {
	// Value replaces the record's value, unless it is empty.
	Value Value
	// InDoubtValue takes the place of Value if a failed Update turns out to have been written.
	InDoubtValue Value
	// Due is how long until the record is due in its queue.
	Due time.Duration
}

// Suspend ends the lease and leaves the record running. That abandons the key, unless the
// record is resumable.
func (x *Execution) Suspend(s Suspension) CallResult {
	held, wasLost, ok := x.beginFinish()
	if !ok {
		return CallResult{}
	}
	// After a failed Update the record has one of two owners. The older is tried first, which
	// stops that update if it is still in flight.
	e, queue := x.engine, x.request.queue()
	changes := []repository.Change{replaceHeld(held, toSuspended(*held, queue, s.Due))}
	if x.inDoubt != nil {
		changes = append(changes, replaceHeld(x.inDoubt, toSuspended(*x.inDoubt, queue, s.Due)))
	}
	var next *model.Record
	var found repository.Entry
	writeWithoutValue := func(ctx context.Context) (err error) {
		for _, change := range changes {
			next = change.Next
			found, err = e.swap(ctx, change)
			if err != nil || found.Is(next) {
				break
			}
		}
		return err
	}
	values := []Value{s.Value, s.InDoubtValue}
	write := func(ctx context.Context) error {
		for i, change := range changes {
			if len(values[i].Data) > 0 {
				if err := e.SealValue(change.Next, values[i]); err != nil {
					return err
				}
				values[i] = Value{} // A record that has been sent must not change.
			}
		}
		return writeWithoutValue(ctx)
	}
	if e.writeWithRetry(&x.lease, len(s.Value.Data), write, writeWithoutValue) != nil {
		return CallResult{Abandoned: true, LeaseLost: wasLost}
	}
	return CallResult{Abandoned: true, Written: found.Is(next), LeaseLost: wasLost || x.wasReplaced(found, next)}
}

// wasReplaced reports whether found shows that another call took the key before next was
// written. Later owners may also have come between the write and its reading back, but only
// a record that replaced this one has outlived a lease.
func (x *Execution) wasReplaced(found repository.Entry, next *model.Record) bool {
	return found.Record != nil && !found.Is(next) && found.Now-found.CreatedAt > model.Microseconds(x.engine.Lease)
}
