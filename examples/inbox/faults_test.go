package main

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/mattn/go-sqlite3"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
)

// faultyConnector opens SQLite connections that fail on demand.
type faultyConnector struct {
	path string
	// beginFailures is the number of transactions that will fail to begin.
	beginFailures atomic.Int32
	// ioFailures is the number of connections on which credit's UPDATE and all later statements will fail.
	ioFailures atomic.Int32
	// beforeCredit is called before credit's UPDATE, if it is set.
	beforeCredit atomic.Pointer[func(context.Context)]
}

func (c *faultyConnector) Driver() driver.Driver { return &sqlite3.SQLiteDriver{} }

func (c *faultyConnector) Connect(context.Context) (driver.Conn, error) {
	conn, err := c.Driver().Open(c.path)
	if err != nil {
		return nil, err
	}
	return &faultyConn{SQLiteConn: conn.(*sqlite3.SQLiteConn), faults: c}, nil
}

type faultyConn struct {
	*sqlite3.SQLiteConn
	faults   *faultyConnector
	isBroken bool
}

func (c *faultyConn) IsValid() bool { return !c.isBroken }

func (c *faultyConn) BeginTx(ctx context.Context, options driver.TxOptions) (driver.Tx, error) {
	if c.faults.beginFailures.Add(-1) >= 0 {
		return nil, sqlite3.Error{Code: sqlite3.ErrCantOpen}
	}
	return c.SQLiteConn.BeginTx(ctx, options)
}

func (c *faultyConn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	if strings.HasPrefix(query, "UPDATE `accounts`") {
		if hook := c.faults.beforeCredit.Load(); hook != nil {
			(*hook)(ctx)
		}
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		c.isBroken = c.isBroken || c.faults.ioFailures.Add(-1) >= 0
	}
	if c.isBroken {
		return nil, sqlite3.Error{Code: sqlite3.ErrIoErr}
	}
	return c.SQLiteConn.ExecContext(ctx, query, args)
}

// openFaultyDatabase opens a database with an empty account named ann.
func openFaultyDatabase(t *testing.T) (*gorm.DB, *idempotency.Store, *faultyConnector) {
	faults := &faultyConnector{path: filepath.Join(t.TempDir(), "bank.db?_sync=0")}
	pool := sql.OpenDB(faults)
	t.Cleanup(func() { pool.Close() })
	db, err := gorm.Open(sqlite.New(sqlite.Config{Conn: pool}), &gorm.Config{Logger: logger.Discard})
	require.NoError(t, err)
	require.NoError(t, db.AutoMigrate(&Account{}))
	require.NoError(t, db.Create(&Account{Name: "ann"}).Error)
	store, err := idempotency.Open(t.Context(), db, nil)
	require.NoError(t, err)
	return db, store, faults
}

func readBalance(t *testing.T, db *gorm.DB) int64 {
	var account Account
	require.NoError(t, db.Take(&account).Error)
	return account.Cents
}

// interruptionCount exceeds the retry limit of every consumer.
const interruptionCount = 12

var outages = []struct {
	name  string
	start func(*faultyConnector)
}{
	{"BeginFails", func(c *faultyConnector) { c.beginFailures.Store(interruptionCount) }},
	{"ConnectionBreaksInHandler", func(c *faultyConnector) { c.ioFailures.Store(interruptionCount) }},
}
