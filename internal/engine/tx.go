package engine

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/internal/retry"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// Transaction is the database transaction in which fn runs. The engine locks a record through
// it and calls enter. After fn has returned come Leave, commit and close.
type Transaction struct {
	engine *Engine // This engine works inside the transaction.
	tx     repository.Tx
	// callerCtx is the caller's context, and txCtx is the transaction's, which outlasts it.
	callerCtx, txCtx context.Context
	// isJoined means that tx is a savepoint in a transaction that the caller will end.
	isJoined bool

	// These are set by enter.
	savepoint repository.Tx
	call      *Call
	fnCtx     context.Context
	db        *gorm.DB
}

// beginTx starts a transaction for the store's own statements, at the session's isolation level.
func (e *Engine) beginTx(ctx context.Context, prepare func(*Transaction) error) (*Transaction, error) {
	return e.beginTxAt(ctx, sql.LevelDefault, prepare)
}

// beginFnTx starts a transaction in which fn will run. required is the call's own isolation level,
// if it has one.
func (e *Engine) beginFnTx(ctx context.Context, required sql.IsolationLevel, prepare func(*Transaction) error) (*Transaction, error) {
	return e.beginTxAt(ctx, e.chooseIsolation(required), prepare)
}

// chooseIsolation applies Config.Isolation as the default, except in the caller's transaction.
func (e *Engine) chooseIsolation(required sql.IsolationLevel) sql.IsolationLevel {
	if e.tx != nil {
		return required
	}
	return cmp.Or(required, e.Isolation)
}

// beginTxAt starts a transaction and calls prepare in it. It starts again if the database aborts
// the transaction meanwhile. After an error the transaction is closed.
func (e *Engine) beginTxAt(ctx context.Context, level sql.IsolationLevel, prepare func(*Transaction) error) (*Transaction, error) {
	repo, err := e.Transactor()
	if err != nil {
		return nil, err
	}
	options := repository.TxOptions{Isolation: level, GracePeriod: e.Lease, CommitTimeout: completionTimeout}
	start := time.Now()
	shouldRestart := func(err error) bool {
		return e.tx == nil && errors.Is(err, repository.ErrTxAborted) && (!isUnavailable(err) || time.Since(start) < retry.DefaultTimeout)
	}
	var prepared *Transaction
	err = retry.Do(ctx, retry.NoTimeout, shouldRestart, func() error {
		tx, err := repo.Begin(ctx, options)
		if err != nil {
			return wrapError("begin", err)
		}
		t := &Transaction{engine: &Engine{shared: e.shared, tx: tx}, tx: tx, callerCtx: ctx, txCtx: tx.Context(), isJoined: e.tx != nil}
		defer func() {
			if prepared == nil {
				t.close()
			}
		}()
		err = prepare(t)
		if err == nil {
			prepared = t
		}
		return err
	})
	if err != nil {
		return nil, retry.JoinContextError(ctx, err)
	}
	return prepared, nil
}

// enter sets a savepoint for fn. If ctx is cancelled from now on, fn has one lease to return.
func (t *Transaction) enter(ctx context.Context, call *Call) (err error) {
	t.savepoint, err = t.tx.Begin(ctx, repository.TxOptions{})
	if err != nil {
		return wrapError("begin", err)
	}
	t.call, call.engine, call.locking = call, t.engine.shared, true
	t.fnCtx, t.db = t.tx.Bind(call.enter(ctx))
	if bindTx := t.engine.BindTx; bindTx != nil {
		t.fnCtx = bindTx(t.fnCtx, t.db)
		if t.fnCtx == nil {
			return errors.New("idempotency: Options.BindTx returned a nil context")
		}
		t.db.Statement.Context = t.fnCtx // Hooks pass this context on to repositories.
	}
	return wrapError("begin", ctx.Err())
}

// Context returns the context for fn.
func (t *Transaction) Context() context.Context { return t.fnCtx }

// DB returns the handle for fn.
func (t *Transaction) DB() *gorm.DB { return t.db }

// Leave is called when fn has returned c. It rolls fn's rows back unless fn succeeded.
func (t *Transaction) Leave(c Completion) error {
	t.call.returned.Store(true)
	t.tx.CloseQueries()
	switch {
	case c.Outcome == model.NotStored && c.Err != nil:
		return fmt.Errorf("idempotency: rolled back, as the result cannot be stored: %w", c.Err)
	case c.Outcome == model.NoOutcome || c.Outcome == model.FinalError:
		return wrapError("roll back to the savepoint", t.savepoint.Rollback(t.txCtx))
	}
	return nil
}

// HasConflict reports whether the store began the transaction, and fnErr or the error of one of
// its statements is a deadlock or a serialization failure. fnErr may be nil.
func (t *Transaction) HasConflict(fnErr error) bool { return !t.isJoined && t.tx.HasConflict(fnErr) }

// commit makes the changes and commits. If the caller's context is cancelled, that has
// completionTimeout. An error that is ErrUnavailable means that the transaction may have committed.
func (t *Transaction) commit(changes ...repository.Change) error {
	return wrapError("commit", t.tx.Commit(t.txCtx, changes...))
}

// close rolls back unless commit has succeeded. It may be called more than once.
func (t *Transaction) close() {
	if t.call != nil {
		t.call.returned.Store(true)
	}
	_ = t.tx.Rollback(t.txCtx) // If this fails, the connection is discarded.
}
