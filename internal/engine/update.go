package engine

import (
	"context"
	"database/sql"
	"time"

	"github.com/idempotency/idempotency/internal/retry"
	"github.com/idempotency/idempotency/model"
)

// An Execution with a resumable record saves its progress with the methods in this file. Each
// update takes a new owner token, so a token names one value, and a call that takes over by
// that token has the value that is stored. Updates must not overlap.

// Update replaces the record's value, and renews the lease. It returns ErrLeaseLost if another
// call has the key. After any other error the update may have been written; see Suspension.
func (x *Execution) Update(ctx context.Context, v Value) error {
	if v.NewAttachment != nil {
		return x.updateWithAttachment(ctx, v)
	}
	next, err := x.toUpdated(v)
	if err != nil {
		return err
	}
	held, sentAt := x.pauseRenewals(), time.Now()
	defer x.resumeRenewals()
	stored, err := x.engine.swap(ctx, replaceHeld(held, next))
	switch {
	case err != nil:
		x.inDoubt = next
		return wrapError("save progress", err)
	case !stored.Is(next):
		return ErrLeaseLost
	}
	x.replaceRecord(next, sentAt)
	return nil
}

func (x *Execution) updateWithAttachment(ctx context.Context, v Value) error {
	prepare := func(*Transaction) error { return nil }
	return retry.Do(ctx, retry.NoTimeout, isRolledBackByConflict, func() error {
		t, err := x.engine.beginTx(ctx, prepare)
		if err != nil {
			return err
		}
		// A commit fails in the same way after a conflict and after a takeover. The lock tells them apart.
		prepare = func(t *Transaction) error { return x.lockRecord(ctx, t) }
		x.pauseRenewals()
		update := UpdateTx{t, x}
		defer update.Close()
		return update.Commit(v)
	})
}

// NewTxRetrier returns the TxRetrier for one UpdateTx under ctx.
func (x *Execution) NewTxRetrier(ctx context.Context) TxRetrier { return x.engine.NewTxRetrier(ctx) }

// InDoubt reports whether an update has failed and may have been written.
func (x *Execution) InDoubt() bool { return x.inDoubt != nil }

func (x *Execution) toUpdated(v Value) (*model.Record, error) {
	next := *x.Record()
	next.Owner = model.NewToken()
	if err := x.engine.SealValue(&next, v); err != nil {
		return nil, wrapError("save progress", err)
	}
	return &next, nil
}

// UpdateTx is a transaction in which fn's rows commit together with an update. Its caller
// defers Close, runs fn with Context and DB, and then calls Leave and Commit.
type UpdateTx struct {
	*Transaction
	execution *Execution
}

// BeginUpdate starts an UpdateTx. It locks the record, so no call can take the key over
// however long fn takes.
func (x *Execution) BeginUpdate(ctx context.Context) (UpdateTx, error) {
	t, err := x.engine.beginFnTx(ctx, sql.LevelDefault, func(t *Transaction) error {
		if err := x.lockRecord(ctx, t); err != nil {
			return err
		}
		return t.enter(ctx, &Call{Record: x.Record(), keySeed: CurrentCall(ctx).keySeed})
	})
	if err == nil {
		x.pauseRenewals()
	}
	return UpdateTx{t, x}, err
}

// lockRecord locks the held record in t. It returns ErrLeaseLost if another call has the key.
func (x *Execution) lockRecord(ctx context.Context, t *Transaction) error {
	held := x.Record()
	stored, err := t.engine.swap(ctx, replaceHeld(held, held))
	if err == nil && !stored.Is(held) {
		return ErrLeaseLost
	}
	return wrapError("lock the record", err)
}

// Commit is Update together with fn's rows.
func (t UpdateTx) Commit(v Value) error {
	x := t.execution
	next, err := x.toUpdated(v)
	if err != nil {
		return err
	}
	if err := t.engine.putAttachment(t.txCtx, v); err != nil {
		return err
	}
	sentAt := time.Now()
	if err := t.commit(replaceHeld(x.Record(), next)); err != nil {
		if isUnavailable(err) {
			x.inDoubt = next
		}
		return err
	}
	x.attachments = v.Attachments
	x.replaceRecord(next, sentAt)
	return nil
}

// Close rolls back unless Commit has succeeded.
func (t UpdateTx) Close() {
	defer t.execution.resumeRenewals()
	t.close()
}
