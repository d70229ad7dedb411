// Package sqlconn runs the module's statements on the database behind a *gorm.DB, outside
// any transaction of the application's.
//
// Statements go straight to the handle's connection pool, so the handle's conditions,
// plugins, replicas and error translation cannot change them. Each is reported to the
// handle's logger, without its values.
package sqlconn

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/singleflight"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/sqltx/pgxconn"
)

// DB is a connection pool with the dialect of its server.
type DB struct {
	Pool    *sql.DB
	Dialect *dialect.Dialect

	logger     logger.Interface
	statements *statementCache
	// cacheFull means that statements had no room for one of this DB's statements.
	cacheFull atomic.Bool
	// writerLock has an element during a write or a transaction on an embedded database.
	writerLock chan struct{}
	// idle holds the connections that Write keeps between statements.
	idle idleConns
	// detachedWrites has an element for each call of writeDetached whose statement is in flight.
	detachedWrites chan struct{}
	// standbyPoll lets all detached commits share one query for waiting commits.
	standbyPoll singleflight.Group
}

// Open identifies the server behind db, and selects its dialect.
func Open(ctx context.Context, db *gorm.DB) (*DB, error) {
	pool, err := poolOf(db)
	if err != nil {
		return nil, err
	}
	d, err := dialect.For(db.Name())
	if err != nil {
		return nil, err
	}
	opened := newDB(pool, d, db.Logger) // The default dialect serves until the server is identified.
	opened.Dialect, err = dialect.Detect(db.Name(), func(query string) (dialect.Settings, error) {
		return opened.querySettings(ctx, query)
	})
	if err != nil {
		return nil, err
	}
	return opened, nil
}

func (d *DB) querySettings(ctx context.Context, query string) (dialect.Settings, error) {
	settings := dialect.Settings{}
	err := d.ReadCatalog(ctx, dialect.Statement{SQL: query}, func(rows *sql.Rows) error {
		columns, err := rows.Columns()
		if err != nil {
			return err
		}
		var name, value string
		err = rows.Scan([]any{&name, &value}[:min(len(columns), 2)]...)
		settings[name] = value
		return err
	})
	return settings, err
}

func newDB(pool *sql.DB, d *dialect.Dialect, log logger.Interface) *DB {
	return &DB{
		Pool: pool, Dialect: d, logger: log, statements: statementCacheOf(pool),
		writerLock: make(chan struct{}, 1), detachedWrites: make(chan struct{}, maxDetachedWrites),
	}
}

// poolOf returns the pool that db was opened with.
func poolOf(db *gorm.DB) (*sql.DB, error) {
	if db == nil || db.Config == nil || db.Dialector == nil || db.Statement == nil {
		return nil, errors.New("the *gorm.DB is nil or was not opened")
	}
	if _, ok := db.Statement.ConnPool.(gorm.TxCommitter); ok {
		return nil, errors.New("the *gorm.DB is a transaction: pass the database, and give transactions to WithTx")
	}
	pool, err := (&gorm.DB{Config: db.Config}).DB()
	if err != nil {
		return nil, fmt.Errorf("the *gorm.DB has no connection pool: %w", err)
	}
	// A handle that only prefers a replica still belongs to this database. One that is
	// routed in any other way may not, and its owner expects the work to go elsewhere.
	_, prefersReplica := db.Statement.Settings.Load("gorm:db_resolver:read")
	_, named := db.Statement.Clauses["gorm:db_resolver:using"]
	if routed, _ := db.DB(); routed != pool && (named || !prefersReplica) {
		return nil, errors.New("the *gorm.DB is routed away from the pool that it was opened with, as by dbresolver.Use: " +
			"pass a *gorm.DB that was opened on the database in which the keys and the work belong")
	}
	return pool, nil
}

// FindTable returns the existing table called name, qualified with the schema in which the
// server finds it now. A later change of a session's search path cannot redirect its statements.
func (d *DB) FindTable(ctx context.Context, name string) (*dialect.Table, error) {
	table, err := d.Dialect.Table(name)
	if err != nil {
		return nil, err
	}
	s, ok := table.Locate()
	if !ok {
		return table, nil
	}
	var database, schema sql.NullString
	err = d.ReadCatalog(ctx, s, func(rows *sql.Rows) error { return rows.Scan(&database, &schema) })
	if err != nil {
		return nil, fmt.Errorf("find the schema of table %s: %w", table, err)
	}
	table.QualifyWith(database.String, schema.String)
	return table, nil
}

// Connect takes a connection from the pool. Its error is a *ConnectError.
func (d *DB) Connect(ctx context.Context) (*sql.Conn, error) {
	conn, err := d.Pool.Conn(ctx)
	if err != nil {
		return nil, NewConnectError(err)
	}
	return conn, nil
}

// Discard closes conn instead of returning it to the pool.
func Discard(conn *sql.Conn) {
	_ = conn.Raw(func(driverConn any) error {
		pgxconn.CloseSession(driverConn)
		return driver.ErrBadConn
	})
}
