package pgxconn

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"strings"

	"github.com/idempotency/idempotency/dialect"
)

// firstSavepoint names the savepoint that is sent with a transaction's first statement.
const firstSavepoint = "idem_fn"

// errBusy wraps the error that a *sql.Tx returns in the same state.
var errBusy = fmt.Errorf("the rows of an earlier query in the transaction are still open: %w", driver.ErrBadConn)

// Pipeline runs one transaction on a pgx connection. It sends BEGIN and a savepoint with the
// first statement, and COMMIT with the last; a *sql.Tx takes a round trip for each.
//
// It is not safe for concurrent use, and must not be used after Commit or Rollback. If either
// fails, the connection may still be in the transaction.
type Pipeline struct {
	conn    *sql.Conn
	methods *methods
	// pendingBegin is the BEGIN statement until it has been sent.
	pendingBegin string
	// beginErr rejects every statement after a failed BEGIN, because it would autocommit.
	beginErr error
	// isAtSavepoint means that no statement has followed firstSavepoint.
	isAtSavepoint bool

	// cancelQuery is set until the last query is known to be closed. rows is that query's
	// result, or nil if it returned a *sql.Row.
	cancelQuery context.CancelFunc
	rows        *sql.Rows
}

// NewPipeline returns a Pipeline on conn, or nil if its driver is not pgx. It sends nothing.
// isolation must be the default or one of the four standard levels.
func NewPipeline(conn *sql.Conn, isolation sql.IsolationLevel) *Pipeline {
	var m *methods
	_ = conn.Raw(func(driverConn any) error { // If this fails, so does the next statement on conn.
		m = lookupMethods(driverConn)
		return nil
	})
	if m == nil {
		return nil
	}
	begin := "BEGIN"
	if isolation != sql.LevelDefault {
		begin += " ISOLATION LEVEL " + strings.ToUpper(isolation.String())
	}
	return &Pipeline{conn: conn, methods: m, pendingBegin: begin}
}

// ExecContext runs a statement that returns no rows.
func (p *Pipeline) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	if p.pendingBegin == "" {
		if err := p.PrepareConn(ctx); err != nil {
			return nil, err
		}
		return p.conn.ExecContext(ctx, query, args...)
	}
	rowCounts, err := p.sendBegin(ctx, dialect.Statement{SQL: query, Args: args}, dialect.Statement{SQL: "SAVEPOINT " + firstSavepoint})
	if err != nil {
		return nil, err
	}
	p.isAtSavepoint = true
	return driver.RowsAffected(rowCounts[1]), nil
}

// QueryContext runs a query. Its rows fail with context.Canceled if they are open at Rollback.
func (p *Pipeline) QueryContext(ctx context.Context, query string, args ...any) (rows *sql.Rows, err error) {
	if err := p.PrepareConn(ctx); err != nil {
		return nil, err
	}
	ctx, p.cancelQuery = context.WithCancel(ctx)
	p.rows, err = p.conn.QueryContext(ctx, query, args...)
	return p.rows, err
}

// QueryRowContext runs a query for one row. PrepareConn must have succeeded just before,
// because a *sql.Row cannot carry its error.
func (p *Pipeline) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	ctx, p.cancelQuery = context.WithCancel(ctx)
	return p.conn.QueryRowContext(ctx, query, args...)
}

// PrepareConn makes the connection ready for a statement in the transaction, and sends BEGIN
// if that is pending.
func (p *Pipeline) PrepareConn(ctx context.Context) error {
	p.isAtSavepoint = false
	if p.pendingBegin != "" {
		_, _ = p.sendBegin(ctx) // The error is kept in beginErr.
	}
	if p.beginErr != nil {
		return p.beginErr
	}
	return p.checkIdle()
}

// checkIdle returns errBusy if a query is open. pgx would report a bad connection, and the
// sql.Conn would then block until the query is closed.
func (p *Pipeline) checkIdle() error {
	if p.cancelQuery == nil {
		return nil
	}
	isBusy := false
	if p.rows != nil {
		_, err := p.rows.Columns()
		isBusy = err == nil
	} else {
		_ = p.conn.Raw(func(driverConn any) error { // If this fails, so does the statement.
			isBusy = p.methods.isBusy(driverConn)
			return nil
		})
	}
	if isBusy {
		return errBusy
	}
	p.cancelQuery()
	p.cancelQuery, p.rows = nil, nil
	return nil
}

// TakeSavepoint returns the name of a savepoint that no statement has followed, or "". It
// returns each savepoint once.
func (p *Pipeline) TakeSavepoint() string {
	if !p.isAtSavepoint {
		return ""
	}
	p.isAtSavepoint = false
	return firstSavepoint
}

// Commit sends last and COMMIT, which the server skips if last fails. isLastDone reports
// whether last is known to have succeeded.
func (p *Pipeline) Commit(ctx context.Context, last dialect.Statement) (isLastDone bool, err error) {
	if err := p.PrepareConn(ctx); err != nil {
		_ = p.Rollback(ctx) // It cancels an open query, which would block the connection's Close.
		return false, err
	}
	rowCounts, err := p.sendBatch(ctx, 1, last, dialect.Statement{SQL: "COMMIT"})
	return len(rowCounts) == 1, err
}

// Rollback rolls the transaction back. If a query is open, it cancels the query and fails.
func (p *Pipeline) Rollback(ctx context.Context) error {
	if p.pendingBegin != "" {
		return nil
	}
	if err := p.checkIdle(); err != nil {
		p.cancelQuery()
		return err
	}
	_, err := p.conn.ExecContext(ctx, "ROLLBACK")
	return err
}

func (p *Pipeline) sendBegin(ctx context.Context, statements ...dialect.Statement) (rowCounts []int64, err error) {
	batch := append([]dialect.Statement{{SQL: p.pendingBegin}}, statements...)
	p.pendingBegin = ""
	rowCounts, p.beginErr = p.sendBatch(ctx, len(statements), batch...)
	return rowCounts, p.beginErr
}

func (p *Pipeline) sendBatch(ctx context.Context, readCount int, statements ...dialect.Statement) (rowCounts []int64, err error) {
	err = p.conn.Raw(func(driverConn any) (err error) {
		rowCounts, err = p.methods.sendStatements(ctx, driverConn, readCount, statements)
		return err
	})
	return rowCounts, err
}
