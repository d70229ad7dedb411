package sqlconn

import (
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"regexp"
	"time"

	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency/dialect"
)

// Executor is a pool, a connection or a transaction.
type Executor interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// Conn runs statements on an Executor, and logs them.
type Conn struct {
	// Session tells the dialect how to render a statement for this Conn.
	dialect.Session
	// Logger receives each statement. It may be nil.
	Logger logger.Interface

	db     *DB
	target Executor
	// receivedRow, unless it is nil, is set when Query receives a row.
	receivedRow *bool
}

// On returns a Conn that runs its statements on target.
func (d *DB) On(target Executor, s dialect.Session) Conn {
	return Conn{Session: s, Logger: d.logger, db: d, target: target}
}

// Exec runs a statement that returns no rows.
func (c Conn) Exec(ctx context.Context, s dialect.Statement) (sql.Result, error) {
	start, rowCount := time.Now(), int64(-1)
	result, err := c.exec(ctx, s)
	if err == nil {
		rowCount, _ = result.RowsAffected()
	}
	c.Log(ctx, start, s.SQL, rowCount, err)
	return result, err
}

func (c Conn) exec(ctx context.Context, s dialect.Statement) (sql.Result, error) {
	if stmt := c.findPrepared(ctx, s); stmt != nil {
		return stmt.ExecContext(ctx, s.Args...)
	}
	return c.target.ExecContext(ctx, s.SQL, s.Args...)
}

// Query runs a statement and calls scanRow for each row.
func (c Conn) Query(ctx context.Context, s dialect.Statement, scanRow func(*sql.Rows) error) error {
	return c.query(ctx, s, func(rows *sql.Rows) (rowCount int64, err error) {
		for ; err == nil && rows.Next(); rowCount++ {
			if c.receivedRow != nil {
				*c.receivedRow = true
			}
			err = scanRow(rows)
		}
		return rowCount, err
	})
}

// ColumnTypes runs a statement and describes its columns.
func (c Conn) ColumnTypes(ctx context.Context, s dialect.Statement) (types []*sql.ColumnType, err error) {
	err = c.query(ctx, s, func(rows *sql.Rows) (_ int64, err error) {
		types, err = rows.ColumnTypes()
		return 0, err
	})
	return types, err
}

func (c Conn) query(ctx context.Context, s dialect.Statement, readRows func(*sql.Rows) (int64, error)) (err error) {
	start, rowCount := time.Now(), int64(-1)
	defer func() { c.Log(ctx, start, s.SQL, rowCount, err) }()
	var rows *sql.Rows
	if stmt := c.findPrepared(ctx, s); stmt != nil {
		rows, err = stmt.QueryContext(ctx, s.Args...)
	} else {
		rows, err = c.target.QueryContext(ctx, s.SQL, s.Args...)
	}
	if err != nil {
		return err
	}
	defer rows.Close()
	rowCount, err = readRows(rows)
	if err != nil {
		return err
	}
	return rows.Err()
}

// quotedText matches the part of an error message in which a server may repeat a value.
var quotedText = regexp.MustCompile(`(?s)'.*'`)

// Log reports a statement to c.Logger, without its values. A panic in the logger is logged to
// slog and not propagated: the statement has already run, perhaps on a background goroutine.
func (c Conn) Log(ctx context.Context, start time.Time, text string, rowCount int64, err error) {
	if c.Logger == nil {
		return
	}
	defer func() {
		if value := recover(); value != nil {
			slog.ErrorContext(ctx, "idempotency: the GORM logger panicked", "panic", value)
		}
	}()
	if err != nil && quotedText.MatchString(err.Error()) {
		err = errors.New(quotedText.ReplaceAllString(err.Error(), "?"))
	}
	d := c.db.Dialect
	c.Logger.Trace(ctx, start, func() (string, int64) { return d.WithoutValues(text), rowCount }, err)
}
