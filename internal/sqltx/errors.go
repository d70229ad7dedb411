package sqltx

import (
	"context"
	"database/sql"
	"errors"

	"github.com/idempotency/idempotency/internal/sqlconn"
)

// The packages repository and idempotency export and document these errors.
var (
	ErrAborted     = errors.New("the transaction was aborted and rolled back: restart it")
	ErrUnavailable = errors.New("the database is unavailable")
	ErrOutsideTx   = errors.New("idempotency: the write is outside the transaction")
)

var (
	errRolledBack    = errors.New("the transaction was rolled back")
	errEndedByServer = errors.New("the database ended the transaction after a statement failed")
	errEndedByFn     = errors.New("a statement in fn ended the transaction, as DDL does on some databases, " +
		"and the statements before it may have been committed")
	errTxControlForbidden = sqlconn.NewPermanentError(errors.New("fn may not begin, commit or roll back the transaction: " +
		"return an error to roll back, and use tx.Transaction for a savepoint"))
)

// failedContext is a context that is done, with an arbitrary error. A *sql.Tx returns that error
// before it uses its connection, which is the only way to put one in a *sql.Row or *sql.Stmt.
type failedContext struct {
	context.Context
	err error
}

func (c failedContext) Err() error { return c.err }

func newFailedContext(err error) context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return failedContext{ctx, err}
}

// newFailedRow returns a row whose Scan returns err.
func newFailedRow(err error) *sql.Row { return new(sql.Tx).QueryRowContext(newFailedContext(err), "") }

// newFailedStmt returns a statement whose methods return err.
func newFailedStmt(err error) *sql.Stmt { return new(sql.Tx).StmtContext(newFailedContext(err), nil) }
