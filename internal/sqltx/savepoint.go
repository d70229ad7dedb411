package sqltx

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"

	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/sqlconn"
)

// savepointCount makes savepoint names unique, also among several Tx that borrow one transaction.
var savepointCount atomic.Uint64

// SetSavepoint sets a savepoint and returns its name. It ends with ReleaseSavepoint or
// RollbackToSavepoint, of itself or of an earlier savepoint. All three report their statements to log.
func (t *Tx) SetSavepoint(ctx context.Context, log logger.Interface) (name string, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.checkOpen(ctx); err != nil {
		return "", err
	}
	if t.pipeline != nil {
		name = t.pipeline.TakeSavepoint()
	}
	if name == "" {
		d := t.pool.db.Dialect
		name = "idem_" + strconv.FormatUint(savepointCount.Add(1), 10)
		query := d.Savepoint + name
		if t.pendingRelease != "" {
			query = d.ReleaseSavepoint + t.pendingRelease + ";" + query
		}
		if err := t.execControl(ctx, log, query); err != nil {
			return "", t.abortLocked(ctx, err)
		}
	}
	t.savepoints = append(t.savepoints, name)
	if t.isBorrowed && len(t.savepoints) == 1 {
		// The application's transaction holds a connection too, which nested calls must not wait for.
		t.releaseSlot = t.pool.queue.occupy()
		t.holdsSlot.Store(true)
	}
	return name, nil
}

// ReleaseSavepoint keeps the rows that were written since a savepoint. If the database rejects
// that, as PostgreSQL does after a failed statement, it rolls back to the savepoint and returns
// the error, and the transaction stays usable.
func (t *Tx) ReleaseSavepoint(ctx context.Context, log logger.Interface, name string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.popSavepoint(ctx, name); err != nil {
		return err
	}
	if err := t.checkOpen(ctx); err != nil {
		return t.abortLocked(ctx, err)
	}
	d := t.pool.db.Dialect
	switch {
	case t.pipeline != nil && !t.hasFailed:
		t.pendingRelease = name
		return nil
	case d.ReleaseSavepoint == "", !t.isBorrowed && d.ErrorsEndTransactions && !d.Embedded:
		return nil // checkOpen has shown that the rows can commit, and COMMIT frees the savepoint.
	}
	err := t.execControl(ctx, log, d.ReleaseSavepoint+name)
	if err == nil {
		return nil
	}
	if err := t.rollbackToSavepoint(ctx, log, name); err != nil {
		return err
	}
	return fmt.Errorf("the savepoint was rolled back: %w", err)
}

// RollbackToSavepoint undoes the rows that were written since a savepoint. If that fails, the
// whole transaction is rolled back, so that they cannot commit.
func (t *Tx) RollbackToSavepoint(ctx context.Context, log logger.Interface, name string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.popSavepoint(ctx, name); err != nil {
		return err
	}
	return t.rollbackToSavepoint(ctx, log, name)
}

func (t *Tx) rollbackToSavepoint(ctx context.Context, log logger.Interface, name string) error {
	err := t.checkOpen(ctx)
	if err == nil {
		err = t.execControl(ctx, log, t.pool.db.Dialect.RollbackTo+name)
	}
	if err != nil {
		return t.abortLocked(ctx, err)
	}
	t.hasFailed = false
	if t.pipeline != nil {
		t.pendingRelease = name
	}
	return nil
}

// CloseQueries closes the results that fn has left open, so that the store can send statements.
func (t *Tx) CloseQueries() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closeQueries()
}

func (t *Tx) execControl(ctx context.Context, log logger.Interface, query string) error {
	_, err := t.newConn(log).Exec(ctx, dialect.Statement{SQL: query})
	return err
}

var errSavepointEnded = sqlconn.NewPermanentError(errors.New(
	"the savepoint has ended with an earlier one: calls that share a transaction must not run concurrently"))

// popSavepoint removes name and the later savepoints from the stack, and closes the open
// queries. The caller holds mu.
func (t *Tx) popSavepoint(ctx context.Context, name string) error {
	index := slices.Index(t.savepoints, name)
	if index < 0 {
		return t.abortLocked(ctx, errSavepointEnded)
	}
	t.savepoints = t.savepoints[:index]
	if t.isBorrowed && index == 0 {
		t.holdsSlot.Store(false)
		t.releaseSlot()
	}
	t.closeQueries()
	return nil
}
