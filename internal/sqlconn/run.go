package sqlconn

import (
	"cmp"
	"context"
	"database/sql"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/retry"
)

// Read calls fn with a Conn that sees only committed rows, outside any longer transaction.
// If fn fails before it has received a row, Read may call it a second time.
func (d *DB) Read(ctx context.Context, fn func(Conn) error) error {
	if d.Dialect.NeedsTransaction {
		return d.Transaction(ctx, fn)
	}
	pool := d.On(d.Pool, dialect.Session{CanPrepare: !d.cacheFull.Load()})
	receivedRow := false
	pool.receivedRow = &receivedRow
	err := fn(pool)
	if err == nil || receivedRow || d.Dialect.Embedded {
		return err
	}
	if failure := d.Classify(err); failure != dialect.Unwritable && failure != dialect.Permanent {
		return err
	}
	// The pool does not report which connection failed, or whether it could open one at all.
	// A second attempt on an explicit connection shows both. The pool returns the most recently
	// used connection first, which is the one to close if its server was demoted.
	conn, err := d.Connect(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	err = fn(d.On(conn, dialect.Session{}))
	d.discardIfUnwritable(conn, err)
	return err
}

// ReadCatalog runs a query of the server's catalog or settings. While another instance's DDL
// locks the catalog, it retries until ctx ends, so scanRow may receive a row twice.
func (d *DB) ReadCatalog(ctx context.Context, s dialect.Statement, scanRow func(*sql.Rows) error) error {
	isLockConflict := func(err error) bool {
		failure := d.Classify(err)
		return failure == dialect.Locked || failure == dialect.Rejected
	}
	err := retry.Do(ctx, retry.NoTimeout, isLockConflict, func() error {
		return d.Read(ctx, func(conn Conn) error { return conn.Query(ctx, s, scanRow) })
	})
	if err != nil {
		return retry.JoinContextError(ctx, err)
	}
	return nil
}

// WriteSession returns the session for which to render a statement for Write.
func (d *DB) WriteSession() dialect.Session {
	return dialect.Session{CanPrepare: d.Dialect.ShortenLockWait == "" && !d.cacheFull.Load()}
}

// Write runs s, which commits by itself and has a short lock timeout. It may send s twice.
func (d *DB) Write(ctx context.Context, s dialect.Statement) (result sql.Result, err error) {
	switch {
	case d.Dialect.ShortenLockWait != "":
		return d.writeWithShortLockWait(ctx, s)
	case d.Dialect.StandbyWaits != "" && s.StoresResult:
		return d.writeDetached(ctx, s)
	}
	unlock, err := d.LockWriter(ctx)
	if err != nil {
		return nil, err
	}
	defer unlock()
	err = d.Read(ctx, func(conn Conn) (err error) {
		result, err = conn.Exec(ctx, s)
		return err
	})
	return result, err
}

// Transaction calls fn in a short transaction, and commits unless fn fails.
func (d *DB) Transaction(ctx context.Context, fn func(Conn) error) (err error) {
	unlock, err := d.LockWriter(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	conn, err := d.Connect(ctx)
	if err != nil {
		return err
	}
	// The driver watches txCtx. On an embedded database ctx must not cancel it, because that
	// closes the connection, and an in-memory database with it.
	txCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stopWatching := func() bool { return true }
	if !d.Dialect.Embedded {
		stopWatching = context.AfterFunc(ctx, cancel)
	}
	var options sql.TxOptions
	if d.Dialect.NeedsTransaction {
		options.Isolation = sql.LevelRepeatableRead
	}
	tx, err := conn.BeginTx(txCtx, &options)
	if err != nil {
		stopWatching()
		cancel()
		d.discardIfUnwritable(conn, err)
		_ = conn.Close()
		return err
	}

	fnErr := sql.ErrTxDone // A panic in fn leaves this value, and so rolls back.
	defer func() {
		stopWatching()
		if d.Dialect.Embedded {
			defer cancel()
			err = d.endTransaction(txCtx, conn, tx, fnErr)
			return
		}
		err = d.RunDetached(ctx, cancel, func() error { return d.endTransaction(txCtx, conn, tx, fnErr) })
	}()
	fnErr = fn(d.On(tx, dialect.Session{CanPrepare: !d.cacheFull.Load()}))
	return fnErr
}

// endTransaction commits tx if fnErr is nil, rolls it back otherwise, and releases conn.
// database/sql would return conn to the pool even if a failed COMMIT left the transaction open.
func (d *DB) endTransaction(ctx context.Context, conn *sql.Conn, tx *sql.Tx, fnErr error) error {
	defer conn.Close()
	var endErr error
	if fnErr == nil {
		endErr = tx.Commit()
	} else {
		endErr = tx.Rollback()
	}
	switch {
	case endErr == nil:
		d.discardIfUnwritable(conn, fnErr)
	case d.Dialect.Embedded:
		_, _ = conn.ExecContext(ctx, "ROLLBACK") // It fails if the transaction has ended after all.
	case ctx.Err() == nil: // Otherwise database/sql is rolling back, and closes conn if that fails.
		Discard(conn)
	}
	return cmp.Or(fnErr, endErr)
}

// LockWriter serializes the writes and transactions of an embedded database in order of
// arrival. In the database they would sleep and poll, so a stream of reservations could starve
// a transaction for seconds, or a renewal until its lease expired.
func (d *DB) LockWriter(ctx context.Context) (unlock func(), err error) {
	if !d.Dialect.Embedded {
		return func() {}, nil
	}
	select {
	case d.writerLock <- struct{}{}:
		return func() { <-d.writerLock }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// discardIfUnwritable closes conn if err shows that its server accepts no writes, so that the
// next connection can reach a new primary.
func (d *DB) discardIfUnwritable(conn *sql.Conn, err error) {
	if err != nil && !d.Dialect.Embedded && d.Classify(err) == dialect.Unwritable {
		Discard(conn)
	}
}
