package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/idempotency/idempotency/internal/retry"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// TxExecution is one attempt that holds a key by a transaction. Its caller defers Close, runs
// fn with Context and DB, and then calls Finish.
type TxExecution struct {
	*Transaction
	outer   *Engine // This engine works outside the transaction.
	request *AcquireRequest
	held    *model.Record
	keyLock *keyLock
}

// AcquireTx returns a TxExecution that holds the key. If another call has the key, it returns
// that call's record instead. It waits for another transaction for as long as ctx allows.
func (e *Engine) AcquireTx(ctx context.Context, req *AcquireRequest) (*TxExecution, Existing, error) {
	if e.isLockedByCaller(ctx, req.Record.ID) {
		return nil, Existing{}, ErrLockedByCaller
	}
	// No other call sees the record before it is done, so it needs no note and no queue.
	markRunning(req.Record, model.NoQueue, e.Lease)
	for {
		x, existing, err := e.tryAcquireTx(ctx, req)
		if x != nil || err != nil {
			return x, Existing{}, err
		}
		if existing.Record == nil {
			continue
		}
		if tryAgain, err := e.awaitExisting(ctx, req, existing); !tryAgain {
			return nil, existing, err
		}
	}
}

// tryAcquireTx runs one transaction up to fn. It returns neither an execution nor a record if
// it should be called again.
func (e *Engine) tryAcquireTx(ctx context.Context, req *AcquireRequest) (acquired *TxExecution, existing Existing, err error) {
	x := &TxExecution{outer: e, request: req}
	// Duplicates wait here and not in the database, where each would hold a connection. The
	// locks of the caller's transaction outlast this call, so there a key lock could cause a
	// deadlock that the database cannot see.
	if e.tx == nil {
		x.keyLock, err = e.lockKey(ctx, req.Record.ID)
		if err != nil {
			return nil, Existing{}, err
		}
		if x.keyLock == nil {
			existing, err = e.readTakenKey(ctx, req)
			return nil, existing, err
		}
	}
	defer func() {
		if acquired == nil {
			x.keyLock.unlock(existing.Record != nil)
		}
	}()

	var got acquisition
	x.Transaction, err = e.beginFnTx(ctx, req.Isolation, func(t *Transaction) (err error) {
		got, err = t.engine.tryAcquire(ctx, req)
		if got.held == nil {
			return err
		}
		return t.enter(ctx, &Call{Record: got.held})
	})
	if err != nil {
		return nil, Existing{}, err
	}
	if got.held == nil {
		x.close()
		return nil, got.existing, nil
	}
	x.held = got.held
	return x, Existing{}, nil
}

// readTakenKey reads the record that another caller of this process has written or met. It
// returns none if the key may be available after all.
func (e *Engine) readTakenKey(ctx context.Context, req *AcquireRequest) (Existing, error) {
	release, err := e.Admit(ctx)
	if err != nil {
		return Existing{}, err
	}
	defer release()
	found, err := e.Get(ctx, req.Record.ID)
	if err != nil || !found.Live() || found.Lapsed() {
		return Existing{}, err
	}
	return e.examineRecord(ctx, req, found)
}

// Close rolls back unless Finish has committed.
func (x *TxExecution) Close() {
	defer x.keyLock.unlock(false)
	x.close()
}

// Finish commits c, or rolls back if fn has failed. If a duplicate has completed the key in
// place of this call, Finish returns that record. If fn has failed, an error says why its
// rows could not be rolled back to the savepoint. The whole transaction is then rolled back.
func (x *TxExecution) Finish(c Completion) (result CallResult, winner Existing, err error) {
	e, ctx := x.outer, x.callerCtx
	var next *model.Record
	err = x.Leave(c)
	if err == nil && c.Outcome != model.NoOutcome {
		next, err = e.toCompleted(x.held, c, x.request.TTL)
		if err == nil {
			err = x.commit(replaceHeld(x.held, next))
		} else {
			err = wrapError("commit", err)
		}
	}
	x.close()

	var found repository.Entry
	switch {
	case e.tx != nil:
	case next != nil && isUnavailable(err):
		found, err = e.confirmCommit(ctx, next, err)
	case errors.Is(err, repository.ErrTxAborted):
		// On a cluster with several writers, a duplicate on another node may have won.
		found, _ = e.probeRecord(ctx, x.held) // If this fails, err stands.
	}
	result.Written = next != nil && err == nil
	result.Stored = result.Written && c.Outcome.HasValue()
	if err != nil && found.Live() && found.State == model.Done {
		winner, err = e.examineRecord(ctx, x.request, found)
	}
	x.keyLock.unlock(result.Written || winner.Record != nil)
	return result, winner, err
}

// confirmCommit finds out whether the commit of next, which failed with cause, took effect. It
// returns the stored record, and no error if the commit did.
func (e *Engine) confirmCommit(ctx context.Context, next *model.Record, cause error) (repository.Entry, error) {
	found, err := e.probeRecord(context.WithoutCancel(ctx), next)
	switch {
	case err != nil:
		return repository.Entry{}, fmt.Errorf("%w; the outcome is unknown, and a retry will replay or run", cause)
	case found.Is(next):
		return found, nil
	}
	return found, fmt.Errorf("%w; nothing was committed", cause)
}

// probeRecord returns r's record as it is after every commit that is in flight. A read could
// overtake a commit, so it writes a tombstone with a new owner, which has to wait for it.
func (e *Engine) probeRecord(ctx context.Context, r *model.Record) (found repository.Entry, err error) {
	ctx, cancel := context.WithTimeout(ctx, completionTimeout)
	defer cancel()
	tombstone := toReleased(*r)
	tombstone.Owner = model.NewToken()
	err = retry.Do(ctx, retry.NoTimeout, isUnavailable, func() (err error) {
		found, err = e.put(ctx, tombstone)
		return err
	})
	return found, err
}
