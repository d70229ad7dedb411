package repository

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"gorm.io/gorm"
)

// WithTx implements Transactor.
//
// Some databases roll back a whole transaction after an error, and would autocommit each later
// statement. On those, WithTx changes tx so that it rejects such statements.
func (g *GORM) WithTx(tx *gorm.DB) (Transactor, error) {
	joined, err := g.txPool.Join(tx)
	if err != nil {
		return nil, err
	}
	return &GORM{shared: g.shared, handle: tx, tx: joined}, nil
}

// WithContextTx implements Transactor.
func (g *GORM) WithContextTx(ctx context.Context) (Transactor, error) {
	handle, err := g.txPool.FindJoinable(ctx)
	if handle == nil {
		return nil, err
	}
	return g.WithTx(handle)
}

// Admit implements Transactor.
func (g *GORM) Admit(ctx context.Context) (release func(), err error) { return g.txPool.Admit(ctx) }

// AfterCommit implements Transactor.
func (g *GORM) AfterCommit(fn func()) bool { return g.tx != nil && g.tx.AfterCommit(fn) }

// CheckIsolation implements Transactor.
func (g *GORM) CheckIsolation(level sql.IsolationLevel) error { return g.txPool.CheckIsolation(level) }

// Begin implements Transactor. As in GORM, the handle's DefaultTransactionTimeout applies
// if ctx has no deadline.
func (g *GORM) Begin(ctx context.Context, o TxOptions) (Tx, error) {
	if g.tx != nil {
		if err := g.tx.RequireIsolation(ctx, g.handle.Logger, o.Isolation); err != nil {
			return nil, err
		}
		savepoint, err := g.tx.SetSavepoint(ctx, g.handle.Logger)
		if err != nil {
			return nil, err
		}
		t := &gormTx{GORM: *g, savepoint: savepoint, ctx: ctx, cancel: func() {}}
		if o.GracePeriod > 0 || o.CommitTimeout > 0 {
			t.ctx, t.cancel = g.tx.DeriveContext(ctx, o)
		}
		return t, nil
	}
	tx, err := g.txPool.NewTx(ctx, o)
	if err != nil {
		return nil, err
	}
	err = runWithLockRetry(tx.Context(), func() error { return g.runWithRetry(tx.Context(), tx.Begin) })
	if err != nil {
		if cause := context.Cause(tx.Context()); cause != nil && !errors.Is(err, cause) {
			err = fmt.Errorf("%w (%s)", cause, err.Error())
		}
		_ = tx.Rollback() // It only releases the slot.
		return nil, err
	}
	return &gormTx{GORM: GORM{shared: g.shared, handle: g.handle, tx: tx}, ctx: tx.Context()}, nil
}

// gormTx implements Tx for a whole sqltx.Tx, or for one savepoint in it.
type gormTx struct {
	GORM
	ctx context.Context
	// savepoint is empty for a whole transaction, which does not use the fields below.
	savepoint string
	cancel    context.CancelFunc
	hasEnded  bool
}

func (t *gormTx) Context() context.Context { return t.ctx }

func (t *gormTx) Bind(ctx context.Context) (context.Context, *gorm.DB) {
	return t.tx.Bind(ctx, t.handle)
}

func (t *gormTx) CloseQueries() { t.tx.CloseQueries() }

func (t *gormTx) HasConflict(err error) bool { return t.tx.HasConflict(err) }

func (t *gormTx) Commit(ctx context.Context, changes ...Change) error {
	if t.savepoint != "" {
		return t.releaseSavepoint(ctx, changes)
	}
	if isPipelined := t.tx.PrepareCommit(); isPipelined && len(changes) == 1 {
		return t.tx.Commit(new(t.table.SwapOrFail(changes[0])), t.handle.Logger)
	}
	if err := t.applyChanges(t.ctx, changes); err != nil {
		return t.tx.Abort(t.ctx, err)
	}
	return t.tx.Commit(nil, t.handle.Logger)
}

func (t *gormTx) releaseSavepoint(ctx context.Context, changes []Change) error {
	if t.hasEnded {
		return errors.New("the savepoint has already been released or rolled back")
	}
	t.hasEnded = true
	defer t.cancel()
	if err := t.applyChanges(ctx, changes); err != nil {
		_ = t.tx.RollbackToSavepoint(ctx, t.handle.Logger, t.savepoint) // If this fails, the whole transaction has ended.
		return err
	}
	return t.tx.ReleaseSavepoint(ctx, t.handle.Logger, t.savepoint)
}

// applyChanges fails unless every change applies. Swap never inserts, so this also detects that
// the database has rolled back the transaction's earlier writes.
func (t *gormTx) applyChanges(ctx context.Context, changes []Change) error {
	if len(changes) == 0 {
		return nil
	}
	stored, err := t.Swap(ctx, changes)
	for i, entry := range stored {
		if !entry.Is(changes[i].Next) {
			return ErrTxAborted
		}
	}
	return err
}

func (t *gormTx) Rollback(ctx context.Context) error {
	if t.savepoint == "" {
		return t.tx.Rollback()
	}
	if t.hasEnded {
		return nil
	}
	t.hasEnded = true
	defer t.cancel()
	return t.tx.RollbackToSavepoint(ctx, t.handle.Logger, t.savepoint)
}
