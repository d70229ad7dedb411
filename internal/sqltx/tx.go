// Package sqltx runs the transactions in which a key commits with the application's rows.
//
// Tx is the only transaction type. It is either owned, which means that the store began it, or
// borrowed from the application. Every statement in it passes through the Tx, so that none is
// sent after the database has ended the transaction: it would autocommit without the key.
package sqltx

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/retry"
	"github.com/idempotency/idempotency/internal/sqlconn"
	"github.com/idempotency/idempotency/internal/sqltx/pgxconn"
)

// executor runs statements in a transaction, with no checks.
type executor interface {
	sqlconn.Executor
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

// Tx is a database transaction. It is safe for concurrent use.
type Tx struct {
	pool       *Pool
	options    Options
	isBorrowed bool
	// isNested means that it was begun inside another transaction on the same pool.
	isNested bool

	// watcher rolls an owned transaction back after its caller's context is done.
	watcher watcher
	// driverCtx is the context of the statements that control the transaction. cancelDriver
	// interrupts them, except on an embedded database.
	driverCtx    context.Context
	cancelDriver context.CancelFunc
	// isCommitting keeps the watcher from interrupting a COMMIT.
	isCommitting atomic.Bool
	// holdsSlot means that the transaction is counted in the pool's queue.
	holdsSlot atomic.Bool
	// sqlTx is the *sql.Tx under the transaction, once there is one.
	sqlTx atomic.Pointer[sql.Tx]

	// mu is held while a statement runs, and guards the fields below.
	mu sync.Mutex
	// endErr is nil while the transaction is open. Afterwards every statement returns it.
	endErr error
	// possibleAbortErr is set while the database may have ended the transaction. It becomes
	// the cause in endErr if it has.
	possibleAbortErr error

	// direct is pipeline while that is set, and otherwise driverTx. prepared also uses the
	// application's statement cache, and is nil if there is none.
	direct, prepared executor
	driverTx         gorm.TxCommitter
	pipeline         *pgxconn.Pipeline
	// conn is nil if the application or its wrapper of the pool began the transaction.
	conn              *sql.Conn
	shouldDiscardConn bool
	// releaseSlot and unlockWriter are nil unless the transaction holds that resource.
	releaseSlot, unlockWriter func()

	// openRows and lastRow are the application's queries whose final error has not been seen.
	openRows []*sql.Rows
	lastRow  *sql.Row
	// hasFailed means that a statement has failed, and hasConflict that it was with a deadlock
	// or a serialization failure.
	hasFailed, hasConflict bool
	// isUnwrapped means that the application has sqlTx, whose errors are not seen here.
	isUnwrapped bool
	// isBound means that Bind has been called.
	isBound bool

	// savepoints is the stack of the store's open savepoints.
	savepoints []string
	// pendingRelease names a savepoint whose release is sent with the next savepoint.
	pendingRelease string
	afterCommit    []func()
}

// Run calls fn for the store's own statements, which are reported to log. If fn fails, the
// transaction is rolled back.
func (t *Tx) Run(ctx context.Context, log logger.Interface, fn func(sqlconn.Conn) error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	err := t.checkOpen(ctx)
	if err == nil {
		err = fn(t.newConn(log))
	}
	if err != nil {
		return t.abortLocked(ctx, err)
	}
	return nil
}

// newConn returns the Conn for the store's next statements. The caller holds mu.
func (t *Tx) newConn(log logger.Interface) sqlconn.Conn {
	t.pendingRelease = ""
	// A borrowed transaction may be on another pool, so nothing is prepared in it.
	conn := t.pool.db.On(t.direct, dialect.Session{InTx: true, Borrowed: t.isBorrowed, CanPrepare: !t.isBorrowed})
	conn.Logger = log
	return conn
}

// checkOpen returns an error if the transaction has ended, or if ctx is done. It queries the
// database only while possibleAbortErr is set. The caller holds mu.
func (t *Tx) checkOpen(ctx context.Context) error {
	if err := t.checkKnownState(ctx); err != nil || t.possibleAbortErr == nil {
		return err
	}
	if t.pipeline != nil {
		if err := t.pipeline.PrepareConn(ctx); err != nil {
			return err
		}
	}
	isOpen := t.pool.db.Dialect.InTransaction(t.possibleAbortErr, func(query string) error {
		_, err := t.direct.ExecContext(ctx, query)
		return err
	})
	if !isOpen {
		return t.abortLocked(ctx, t.possibleAbortErr)
	}
	t.possibleAbortErr = nil
	return nil
}

// checkKnownState is checkOpen without the query. The caller holds mu.
func (t *Tx) checkKnownState(ctx context.Context) error {
	if t.endErr != nil {
		return t.endErr
	}
	if cause := t.expiryCause(); cause != nil {
		return t.abortLocked(ctx, cause)
	}
	t.openRows = slices.DeleteFunc(t.openRows, func(rows *sql.Rows) bool {
		_, err := rows.Columns() // Closed rows return the error that closed them.
		t.recordError(err)
		return err != nil
	})
	if t.isUnwrapped {
		t.suspectAbort(errEndedByServer)
	}
	return ctx.Err()
}

// expiryCause returns the reason for which the watcher has expired, or nil.
func (t *Tx) expiryCause() error {
	if t.isBorrowed {
		return nil
	}
	return context.Cause(t.watcher.ctx)
}

// recordError takes the error of a statement, which may be nil. The caller holds mu.
func (t *Tx) recordError(err error) {
	if err == nil || sqlconn.FromPackageSQL(err) {
		return
	}
	failure := t.pool.db.Classify(err)
	t.hasFailed = true
	t.hasConflict = t.hasConflict || failure == dialect.Rejected
	t.shouldDiscardConn = t.shouldDiscardConn || failure == dialect.Unwritable
	t.suspectAbort(fmt.Errorf("%w: %w", errEndedByServer, err))
}

// suspectAbort notes that a statement has failed or may have failed. The caller holds mu.
func (t *Tx) suspectAbort(cause error) {
	if t.possibleAbortErr == nil && t.pool.db.Dialect.ErrorsEndTransactions {
		t.possibleAbortErr = cause
	}
}

// closeQueries closes the results that fn has left open, which block a server's connection.
// The caller holds mu.
func (t *Tx) closeQueries() {
	if t.pool.db.Dialect.Embedded {
		return // The application may still be reading rows that it opened before fn.
	}
	for _, rows := range t.openRows {
		_ = rows.Close() // checkKnownState reads the error.
	}
	if t.lastRow != nil {
		// Scan closes the row. If it is closed already, Scan returns the error that closed it.
		t.recordError(t.lastRow.Scan())
		t.lastRow = nil
	}
}

// Abort rolls the transaction back because of cause, and returns the error to report. That is
// ErrAborted if a new transaction can succeed.
func (t *Tx) Abort(ctx context.Context, cause error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.abortLocked(ctx, cause)
}

func (t *Tx) abortLocked(ctx context.Context, cause error) error {
	if t.endErr == nil {
		t.recordError(cause)
		t.endErr = t.wrapAbortCause(ctx, cause)
		_ = t.rollback() // If this fails, the connection is closed, which also rolls back.
	}
	return t.endErr
}

// wrapAbortCause returns the error for a transaction that is rolled back because of cause.
func (t *Tx) wrapAbortCause(ctx context.Context, cause error) error {
	if errors.Is(cause, errEndedByFn) || errors.Is(cause, ErrAborted) {
		return cause
	}
	expiryCause := t.expiryCause()
	switch {
	case expiryCause != nil && errors.Is(cause, expiryCause):
		return fmt.Errorf("%w: %w", errRolledBack, cause)
	case expiryCause != nil:
		return fmt.Errorf("%w: %w: %w", errRolledBack, cause, expiryCause)
	case ctx.Err() != nil:
		return fmt.Errorf("%w: %w", errRolledBack, retry.JoinContextError(ctx, cause))
	}
	switch t.pool.db.Classify(cause) {
	case dialect.Unwritable:
		return fmt.Errorf("%w: %w: %w", ErrAborted, ErrUnavailable, cause)
	case dialect.Rejected, dialect.Locked, dialect.Disconnected:
		return fmt.Errorf("%w: %w", ErrAborted, cause)
	default:
		return fmt.Errorf("%w: %w", errRolledBack, cause)
	}
}

// HasConflict reports whether err, or the error of a statement in the transaction, is a
// deadlock or a serialization failure. err may be nil.
func (t *Tx) HasConflict(err error) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.hasConflict || err != nil && t.pool.db.Classify(err) == dialect.Rejected
}
