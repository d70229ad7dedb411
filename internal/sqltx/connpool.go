package sqltx

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"gorm.io/gorm"
)

// connPool is a Tx with the methods that GORM calls for the application's statements.
type connPool Tx

var (
	_ gorm.Tx               = (*connPool)(nil)
	_ gorm.ConnPoolBeginner = (*connPool)(nil)
	_ gorm.GetDBConnector   = (*connPool)(nil)
)

// isControlledByApplication reports whether the application may end the transaction, which it
// may not while the store has a savepoint in it. The caller holds mu.
func (t *Tx) isControlledByApplication() bool { return t.isBorrowed && len(t.savepoints) == 0 }

// admitStatement returns the executor for an application's statement, or the error that rejects
// it. The caller holds mu.
func (t *Tx) admitStatement(ctx context.Context, query string, kind statementKind) (executor, error) {
	check := t.checkOpen
	if t.possibleAbortErr != nil && isDiagnostic(query) {
		check = t.checkKnownState // The query in checkOpen would replace the result to report.
	}
	if err := check(ctx); err != nil {
		return nil, err
	}
	t.pendingRelease = ""
	switch {
	case kind == kindDML && t.prepared != nil: // Not every other statement can be prepared.
		return t.prepared, nil
	case t.isControlledByApplication():
	case kind == kindTxControl:
		return nil, t.abortLocked(ctx, errTxControlForbidden)
	case kind == kindOther:
		t.possibleAbortErr = errEndedByFn
	}
	return t.direct, nil
}

// ExecContext implements gorm.ConnPool.
func (c *connPool) ExecContext(ctx context.Context, query string, args ...any) (result sql.Result, err error) {
	t, kind := (*Tx)(c), classifyStatement(query)
	t.mu.Lock()
	defer t.mu.Unlock()
	// GORM ignores the errors of these statements, and would commit half of a nested transaction.
	if kind == kindSavepoint || kind == kindRollbackTo {
		ctx = t.driverCtx
	}
	if kind == kindRollbackTo {
		t.closeQueries()
	}
	target, err := t.admitStatement(ctx, query, kind)
	if err == nil {
		result, err = target.ExecContext(ctx, query, args...)
		t.recordError(err)
	}
	if err != nil && kind == kindRollbackTo {
		return nil, t.abortLocked(ctx, err)
	}
	return result, err
}

// QueryContext implements gorm.ConnPool.
func (c *connPool) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	t := (*Tx)(c)
	t.mu.Lock()
	defer t.mu.Unlock()
	target, err := t.admitStatement(ctx, query, classifyStatement(query))
	if err != nil {
		return nil, err
	}
	rows, err := target.QueryContext(ctx, query, args...)
	if err != nil {
		t.recordError(err)
		return nil, err
	}
	t.openRows = append(t.openRows, rows) // A deadlock can also arrive among the rows.
	return rows, nil
}

// QueryRowContext implements gorm.ConnPool.
func (c *connPool) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	t := (*Tx)(c)
	t.mu.Lock()
	defer t.mu.Unlock()
	_, err := t.admitStatement(ctx, query, classifyStatement(query))
	if err == nil && t.pipeline != nil {
		err = t.pipeline.PrepareConn(ctx)
	}
	if err != nil {
		return newFailedRow(err)
	}
	// If GORM's statement cache fails to prepare query, it returns a row that panics.
	row := t.direct.QueryRowContext(ctx, query, args...)
	t.recordError(row.Err())
	t.suspectAbort(errEndedByServer) // Only the application sees the error of Scan.
	if row.Err() == nil {
		t.lastRow = row
	}
	return row
}

// PrepareContext implements gorm.ConnPool.
func (c *connPool) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	t := (*Tx)(c)
	if found, ok := ctx.Value(probeKey{}).(**Tx); ok {
		*found = t
		return nil, ctx.Err()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	_, err := t.admitStatement(ctx, query, classifyStatement(query))
	if err == nil {
		err = t.stopPipelining()
	}
	if err != nil {
		return nil, err
	}
	t.suspectAbort(errEndedByServer) // Only the application sees the statement's errors.
	driverTx, _ := t.direct.(gorm.ConnPool)
	return driverTx.PrepareContext(ctx, query)
}

// StmtContext implements gorm.Tx. A session with PrepareStmt calls it for each statement.
func (c *connPool) StmtContext(ctx context.Context, stmt *sql.Stmt) *sql.Stmt {
	t := (*Tx)(c)
	t.mu.Lock()
	defer t.mu.Unlock()
	err := t.checkOpen(ctx)
	if err == nil {
		err = t.stopPipelining()
	}
	if err != nil {
		return newFailedStmt(err)
	}
	t.suspectAbort(errEndedByServer) // Only the application sees the statement's errors.
	driverTx, ok := t.direct.(gorm.Tx)
	if !ok {
		return newFailedStmt(fmt.Errorf("the transaction is a %T, which has no StmtContext method", t.direct))
	}
	return driverTx.StmtContext(ctx, stmt)
}

// stopPipelining continues a pipelined transaction on a *sql.Tx. The caller holds mu.
func (t *Tx) stopPipelining() error {
	if t.pipeline == nil {
		return nil
	}
	if err := t.pipeline.PrepareConn(t.driverCtx); err != nil {
		return err
	}
	sqlTx, err := t.conn.BeginTx(t.driverCtx, nil) // Inside a transaction, BEGIN only logs a warning.
	if err != nil {
		return err
	}
	t.pendingRelease = ""
	t.pool.suspendPipelining(t.driverCtx)
	return t.setDriverTx(sqlTx)
}

// BeginTx implements gorm.ConnPoolBeginner with the error that GORM gives for a *sql.Tx. Without
// it, gorm.io/sharding would report a new transaction and forward its Commit to this one.
func (c *connPool) BeginTx(context.Context, *sql.TxOptions) (gorm.ConnPool, error) {
	return c, gorm.ErrInvalidTransaction
}

// Commit implements gorm.TxCommitter.
func (c *connPool) Commit() error {
	t := (*Tx)(c)
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.isControlledByApplication() {
		return t.abortLocked(t.driverCtx, errTxControlForbidden)
	}
	t.closeQueries()
	if err := t.checkOpen(t.driverCtx); err != nil {
		return err
	}
	t.endErr = sql.ErrTxDone
	return t.driverTx.Commit()
}

// Rollback implements gorm.TxCommitter.
func (c *connPool) Rollback() error {
	t := (*Tx)(c)
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.isControlledByApplication() {
		return t.abortLocked(t.driverCtx, errTxControlForbidden)
	}
	if t.endErr == nil {
		t.endErr = sql.ErrTxDone
	}
	return t.driverTx.Rollback()
}

// GetDBConn implements gorm.GetDBConnector, so that tx.DB() works.
func (c *connPool) GetDBConn() (*sql.DB, error) {
	if !c.isBorrowed {
		return c.pool.db.Pool, nil
	}
	driverTx, _ := c.direct.(gorm.ConnPool)
	return (&gorm.DB{Config: &gorm.Config{ConnPool: driverTx}}).DB()
}

// Unwrap is UnwrapSQLTx for code that follows the convention of GORM's wrappers. It returns nil
// if there is no *sql.Tx.
func (c *connPool) Unwrap() *sql.Tx {
	_, _ = (*Tx)(c).unwrapSQLTx()
	return c.sqlTx.Load()
}

var errNoSQLTx = errors.New("the application's wrapper of the pool does not use a *sql.Tx")

func (t *Tx) unwrapSQLTx() (*sql.Tx, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.checkOpen(t.driverCtx); err != nil {
		return nil, err
	}
	if t.pipeline == nil {
		t.pool.extendPipeliningSuspension()
	} else if err := t.stopPipelining(); err != nil {
		return nil, err
	}
	sqlTx := t.sqlTx.Load()
	if sqlTx == nil {
		return nil, errNoSQLTx
	}
	t.isUnwrapped = true
	return sqlTx, nil
}
