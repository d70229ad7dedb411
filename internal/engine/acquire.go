package engine

import (
	"bytes"
	"cmp"
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// AcquireRequest asks for a key, so that the caller can run fn. It serves one call.
type AcquireRequest struct {
	// Record has the key's identity, its payload hash and a new owner.
	Record *model.Record
	// Note describes the call to an operator.
	Note Note
	// Checkpoint, if it is Resumable, is the record's first value in place of Note. The
	// request then takes over only a resumable record, and keeps that record's value.
	Checkpoint Value
	// Queue is the record's queue while it is running. The default is model.KeyQueue.
	Queue model.Queue
	// Rerun allows a takeover within the rerun window.
	Rerun     bool
	TTL, Wait time.Duration
	// Isolation replaces Config.Isolation for AcquireTx.
	Isolation sql.IsolationLevel

	waitTimer <-chan time.Time // It is nil until the call first waits.
}

func (r *AcquireRequest) queue() model.Queue { return cmp.Or(r.Queue, model.KeyQueue) }

// acquisition is the result of one attempt to acquire a key.
type acquisition struct {
	// held is the record that the call now holds, or nil.
	held *model.Record
	// existing is the record that the call took over or that is in its way, if any.
	existing Existing
}

// Acquire returns an Execution that holds the key by a lease. If another call has the key,
// it waits for up to req.Wait, and returns that call's record instead.
func (e *Engine) Acquire(ctx context.Context, req *AcquireRequest) (*Execution, Existing, error) {
	if e.tx != nil {
		return nil, Existing{}, errors.New("idempotency: Do cannot run inside a transaction, which would hide its lease: use DoTx")
	}
	if e.isLockedByCaller(ctx, req.Record.ID) {
		return nil, Existing{}, ErrLockedByCaller
	}
	value := req.Checkpoint
	if !value.Resumable {
		value = encodeNote(req.Note)
	}
	if err := e.SealValue(req.Record, value); err != nil {
		return nil, Existing{}, wrapError("reserve", err)
	}
	markRunning(req.Record, req.queue(), e.Lease)

	for {
		sentAt := time.Now()
		got, err := e.tryAcquire(ctx, req)
		if err != nil {
			return nil, Existing{}, err
		}
		if got.held != nil {
			execution, err := e.startExecution(ctx, req, got, sentAt)
			return execution, Existing{}, err
		}
		if tryAgain, err := e.awaitExisting(ctx, req, got.existing); !tryAgain {
			return nil, got.existing, err
		}
	}
}

// TakeOver is Acquire for a resumable record that has been read. It never reserves the key
// anew, and never waits. If another call changed the record first, it returns the status running.
func (e *Engine) TakeOver(ctx context.Context, req *AcquireRequest, found repository.Entry) (*Execution, Existing, error) {
	markRunning(req.Record, req.queue(), e.Lease)
	sentAt := time.Now()
	got, changed, err := e.tryTakeOver(ctx, req, found)
	switch {
	case changed:
		return nil, Existing{Entry: found, Status: model.StatusRunning}, nil
	case got.held == nil:
		return nil, got.existing, err
	}
	execution, err := e.startExecution(ctx, req, got, sentAt)
	return execution, Existing{}, err
}

// tryAcquire reserves the key if it is free, and takes it over if req allows that.
func (e *Engine) tryAcquire(ctx context.Context, req *AcquireRequest) (acquisition, error) {
	for {
		found, err := firstEntry(e.reserveRecords(ctx, req.Record))
		switch {
		case err != nil:
			return acquisition{}, err
		case found.Is(req.Record):
			return acquisition{held: req.Record}, nil
		case found.State == model.Released:
			// The reservation was written, and was freed before its reply came. Its own
			// tombstone now blocks this token.
			req.Record = new(*req.Record)
			req.Record.Owner = model.NewToken()
			continue
		}
		if got, changed, err := e.tryTakeOver(ctx, req, found); !changed {
			return got, err
		}
	}
}

// examineRecord says what another call's live record means to req.
func (e *Engine) examineRecord(ctx context.Context, req *AcquireRequest, found repository.Entry) (Existing, error) {
	switch err := checkFormat(found.Record); {
	case err != nil:
		return Existing{}, err
	case len(found.PayloadHash) > 0 && !bytes.Equal(found.PayloadHash, req.Record.PayloadHash):
		return Existing{Entry: found, Status: e.Classify(found), Mismatch: true}, nil
	case found.State == model.Running && (!found.Lapsed() || isHeldByCaller(ctx, found.Record)):
		return Existing{Entry: found, Status: model.StatusRunning}, nil
	}
	return e.Decode(found)
}

// mayTakeOver reports whether req may run in place of the last owner of a record.
func (e *Engine) mayTakeOver(ctx context.Context, req *AcquireRequest, existing Existing) bool {
	return req.Rerun && existing.Lapsed() && !existing.Mismatch && existing.Status != model.StatusWaiting &&
		req.Checkpoint.Resumable == IsResumable(existing.Record) &&
		e.inRerunWindow(existing.Entry, existing.Note) && !isHeldByCaller(ctx, existing.Record)
}

// tryTakeOver makes found req's own, if it may. It reports changed if another call wrote the
// record first.
func (e *Engine) tryTakeOver(ctx context.Context, req *AcquireRequest, found repository.Entry) (got acquisition, changed bool, err error) {
	existing, err := e.examineRecord(ctx, req, found)
	if err != nil || !e.mayTakeOver(ctx, req, existing) {
		return acquisition{existing: existing}, false, err
	}
	if err := e.background.checkCapacity(); err != nil {
		return acquisition{}, false, wrapError("take over", err)
	}
	next := *req.Record
	next.Attempt = found.Attempt + 1
	if req.Checkpoint.Resumable {
		next.Version, next.Result = found.Version, found.Result
	}
	got = acquisition{held: &next, existing: existing}
	stored, err := e.swap(ctx, replaceFound(found, &next))
	switch {
	case err != nil:
		e.rollbackAcquire(ctx, req, got, err)
		return acquisition{}, false, wrapError("take over", err)
	case !stored.Is(&next):
		return acquisition{}, true, nil
	}
	return got, false, nil
}

// rollbackAcquire undoes an acquisition that failed with cause before fn was called.
func (e *Engine) rollbackAcquire(ctx context.Context, req *AcquireRequest, got acquisition, cause error) {
	switch previous := got.existing; {
	case e.tx != nil: // The transaction's rollback undoes it.
	case previous.Record == nil:
		e.releaseReservations(ctx, []*model.Record{got.held}, cause)
	default:
		restored := toRestored(got.held, previous.Record, req.queue())
		e.writeAsync(ctx, len(restored.Result), cause, func(ctx context.Context) error {
			_, err := e.swap(ctx, replaceHeld(got.held, restored))
			return err
		})
	}
}
