package sqltx

import (
	"database/sql"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/sqlconn"
)

// AfterCommit registers fn to be called after Commit has succeeded, even if the savepoint in
// which it was registered is rolled back. It reports false if the transaction is borrowed.
func (t *Tx) AfterCommit(fn func()) bool {
	if t.isBorrowed {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.afterCommit = append(t.afterCommit, fn)
	return true
}

// PrepareCommit closes the application's open queries and starts Options.CommitTimeout. It
// reports whether Commit can send a statement in the round trip of the COMMIT.
func (t *Tx) PrepareCommit() (isPipelined bool) {
	t.watcher.setGracePeriod(t.options.CommitTimeout)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closeQueries()
	return t.pipeline != nil
}

// Commit runs last, unless it is nil, and commits an owned transaction. last is reported to log.
// An error that is ErrUnavailable means that the transaction may have committed. After any other
// error it has been rolled back.
//
// Commit returns when the transaction's context is cancelled, but lets the COMMIT finish.
func (t *Tx) Commit(last *dialect.Statement, log logger.Interface) error {
	callbacks, err := t.commit(last, log)
	for _, fn := range callbacks {
		fn()
	}
	return err
}

func (t *Tx) commit(last *dialect.Statement, log logger.Interface) (callbacks []func(), err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ctx, db := t.watcher.ctx, t.pool.db
	err = t.checkOpen(ctx)
	if err == nil && last != nil && t.pipeline == nil {
		_, err = t.newConn(log).Exec(ctx, *last)
	}
	if err == nil {
		t.isCommitting.Store(true)
		err = t.expiryCause() // Either this or handleExpiry sees the other.
	}
	if err != nil {
		return nil, t.abortLocked(ctx, err)
	}

	// From here no other method uses the connection, so sendCommit may outlast this call.
	t.endErr = sql.ErrTxDone
	defer t.watcher.stop()
	if db.Dialect.Embedded {
		err = t.sendCommit(last, log)
	} else {
		err = db.RunDetached(ctx, t.cancelDriver, func() error { return t.sendCommit(last, log) })
	}
	if err == nil {
		return t.afterCommit, nil
	}
	if rejected, ok := errors.AsType[rejectedCommitError](err); ok {
		t.hasConflict = t.hasConflict || db.Classify(rejected.error) == dialect.Rejected
		t.endErr = t.wrapAbortCause(ctx, rejected.error)
		return nil, t.endErr
	}
	if cause := t.expiryCause(); cause != nil {
		err = cause
	}
	return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
}

// rejectedCommitError is an error which proves that the transaction did not commit.
type rejectedCommitError struct{ error }

// sendCommit commits and releases the transaction's resources.
func (t *Tx) sendCommit(last *dialect.Statement, log logger.Interface) (err error) {
	db := t.pool.db
	isCommitSent := true
	switch {
	case t.pipeline == nil:
		err = t.driverTx.Commit()
	case last == nil:
		// In a failed transaction COMMIT rolls back without an error, but a query before it fails.
		isCommitSent, err = t.pipeline.Commit(t.driverCtx, dialect.Statement{SQL: "SELECT 1"})
	default:
		start := time.Now()
		isCommitSent, err = t.pipeline.Commit(t.driverCtx, *last)
		conn := db.On(t.pipeline, dialect.Session{})
		conn.Logger = log
		conn.Log(t.driverCtx, start, last.SQL, -1, err)
	}
	if err == nil {
		t.releaseResources(nil)
		return nil
	}

	failure := db.Classify(err)
	// Any other error may have come after the commit, from the server or from a proxy.
	isRejected := failure == dialect.Rejected || failure == dialect.Violation ||
		failure == dialect.Locked && db.Dialect.Embedded ||
		failure != dialect.Disconnected && !isCommitSent
	endErr := err
	if isRejected && t.pipeline != nil && failure != dialect.Unwritable {
		endErr = nil // PostgreSQL has ended a transaction whose COMMIT it rejects.
		if !isCommitSent {
			endErr = t.pipeline.Rollback(t.driverCtx)
		}
	}
	t.releaseResources(endErr)
	if isRejected {
		return rejectedCommitError{err}
	}
	return err
}

// Rollback rolls back an owned transaction. It does nothing if the transaction has ended.
func (t *Tx) Rollback() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.endErr != nil {
		return nil
	}
	if t.isBound {
		t.watcher.setGracePeriod(t.options.CommitTimeout)
	}
	t.endErr = sql.ErrTxDone
	if err := t.rollback(); !errors.Is(err, sql.ErrTxDone) {
		return err
	}
	return nil
}

// rollback sends ROLLBACK, and releases an owned transaction's resources. The caller holds mu.
func (t *Tx) rollback() (err error) {
	if t.expiryCause() != nil {
		t.cancelDriver()
	}
	switch {
	case t.pipeline != nil:
		err = t.pipeline.Rollback(t.driverCtx)
	case t.driverTx != nil:
		err = t.driverTx.Rollback()
		if sqlTx := t.sqlTx.Load(); sqlTx != nil {
			_ = sqlTx.Rollback() // A plugin's wrapper may ignore Rollback, as gorm.io/sharding's does.
		}
	}
	if !t.isBorrowed {
		t.releaseResources(err)
		t.watcher.stop()
		t.cancelDriver()
	}
	return err
}

// releaseResources gives up the connection and the slot. endErr is the error of COMMIT or ROLLBACK.
func (t *Tx) releaseResources(endErr error) {
	t.releaseConn(endErr)
	t.holdsSlot.Store(false)
	t.releaseSlot()
}

// releaseConn returns the connection to the pool, or closes it if it may still be in the
// transaction. database/sql would reuse it, and later writes on it would never commit.
func (t *Tx) releaseConn(endErr error) {
	if t.conn != nil {
		switch {
		case t.driverCtx.Err() != nil && t.pipeline == nil:
			// database/sql is rolling back concurrently, and decides whether to keep the connection.
		case t.pool.db.Dialect.Embedded:
			if endErr != nil {
				_, _ = t.conn.ExecContext(t.driverCtx, "ROLLBACK") // It fails if the transaction has ended.
			}
		case endErr != nil || t.shouldDiscardConn:
			sqlconn.Discard(t.conn)
		}
		_ = t.conn.Close() // It fails only if the connection is closed already.
		t.conn = nil
	}
	if t.unlockWriter != nil {
		t.unlockWriter()
		t.unlockWriter = nil
	}
}
