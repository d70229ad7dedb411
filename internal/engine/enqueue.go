package engine

import (
	"context"
	"errors"

	"github.com/idempotency/idempotency/internal/retry"
	"github.com/idempotency/idempotency/repository"
)

// Enqueue stores req's checkpoint as a record that no call holds, and that is due at once. Its
// first attempt is a takeover. If the key is taken, Enqueue returns that record instead.
//
// It always writes in a transaction. Otherwise another process could take the record over
// before it is read back, and the write would look like a duplicate.
func (e *Engine) Enqueue(ctx context.Context, req *AcquireRequest) (isNew bool, existing Existing, err error) {
	if e.tx == nil && e.isLockedByCaller(ctx, req.Record.ID) {
		return false, Existing{}, ErrLockedByCaller
	}
	record := toSuspended(*req.Record, req.queue(), 0)
	record.Attempt = 0
	if err := e.SealValue(record, req.Checkpoint); err != nil {
		return false, Existing{}, wrapError("reserve", err)
	}
	var stored repository.Entry
	err = e.transact(ctx, func(e *Engine) (err error) {
		stored, err = firstEntry(e.reserveRecords(ctx, record))
		return err
	})
	if err != nil || stored.Is(record) {
		return err == nil, Existing{}, err
	}
	existing, err = e.examineRecord(ctx, req, stored)
	return false, existing, err
}

// transact calls write, which makes only the engine's own writes, in e's transaction. If e has
// none, it begins and commits one.
func (e *Engine) transact(ctx context.Context, write func(*Engine) error) error {
	if e.tx != nil {
		return write(e)
	}
	return retry.Do(ctx, retry.NoTimeout, isRolledBackByConflict, func() error {
		t, err := e.beginTx(ctx, func(t *Transaction) error { return write(t.engine) })
		if err != nil {
			return err
		}
		defer t.close()
		return t.commit()
	})
}

// isRolledBackByConflict reports whether a transaction is known not to have committed, and a new
// one may succeed at once. At SERIALIZABLE that can happen to any commit.
func isRolledBackByConflict(err error) bool {
	return errors.Is(err, repository.ErrTxAborted) && !isUnavailable(err)
}
