package repository

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/automigrate"
	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/sqlconn"
	"github.com/idempotency/idempotency/internal/sqltx"
)

// Options configure a GORM repository. Nil means all defaults.
type Options struct {
	// Table is a name or schema.name. The default is idempotency_keys.
	Table string
	// Migrate makes New create or repair the table, as automigrate.Run does. By default
	// New runs no DDL.
	Migrate bool
	// Clock replaces the database's clock, for tests. Leave it nil elsewhere, because
	// hosts whose clocks differ would free each other's keys.
	Clock func() time.Time
}

// GORM is the Repository on MySQL, MariaDB, PostgreSQL, SQLite and SQL Server.
type GORM struct {
	*shared
	// handle has the plugins and settings for the handle of fn.
	handle *gorm.DB
	// tx is nil outside a transaction.
	tx *sqltx.Tx
}

// shared is what a repository has in common with those inside its transactions.
type shared struct {
	db     *sqlconn.DB
	table  *dialect.Table
	txPool *sqltx.Pool
	// sawDuplicate means that the last reservation met another owner's record.
	sawDuplicate atomic.Bool
}

var _ Transactor = (*GORM)(nil)

// New returns a repository on db's connection pool. Unless Options.Migrate is set, it
// refuses a table that is missing or unsafe, with an error that holds the SQL to repair it.
//
// The first call for a gorm.Config registers the plugin that rejects writes outside fn's
// transaction. Like db.Use, it must not run concurrently with statements on db.
func New(ctx context.Context, db *gorm.DB, o *Options) (*GORM, error) {
	if o == nil {
		o = &Options{}
	}
	g, err := newGORM(ctx, db, o)
	if err != nil {
		return nil, fmt.Errorf("repository: %w", err)
	}
	return g, nil
}

func newGORM(ctx context.Context, db *gorm.DB, o *Options) (*GORM, error) {
	conn, err := sqlconn.Open(ctx, db)
	if err != nil {
		return nil, err
	}
	check := automigrate.Verify
	if o.Migrate {
		check = automigrate.Run
	}
	err = check(ctx, db, &automigrate.Options{Table: o.Table})
	drift, drifted := errors.AsType[*automigrate.DriftError](err)
	if drifted && !slices.ContainsFunc(drift.Problems, func(p automigrate.Problem) bool { return p.Unsafe }) {
		err = nil // Keys are exact under any collation.
	}
	if err != nil {
		return nil, err
	}
	table, err := conn.FindTable(ctx, o.Table)
	if err != nil {
		return nil, err
	}
	table.Clock = o.Clock
	txPool, err := sqltx.NewPool(conn, db)
	if err != nil {
		return nil, err
	}
	g := &GORM{handle: db, shared: &shared{db: conn, table: table, txPool: txPool}}
	return g, g.checkOneDatabase(ctx)
}

// Batching implements BatchSizer.
func (g *GORM) Batching() Batching {
	return Batching{Serial: g.table.Embedded, Sizes: g.table.Prepared, SwapNeedsTx: !g.table.CountsRows() && g.table.TxError == nil}
}

// checkOneDatabase refuses a pool in which each connection has its own database in memory.
func (g *GORM) checkOneDatabase(ctx context.Context) error {
	if !g.table.Embedded || g.table.File != "" || g.txPool.Size() == 1 {
		return nil
	}
	for range 2 {
		conn, err := g.db.Pool.Conn(ctx)
		if err != nil {
			return err
		}
		defer conn.Close() // The first is still held when the second is taken, so the two differ.
		if _, err := conn.ExecContext(ctx, g.table.NoRows().SQL); err != nil {
			return fmt.Errorf("each connection to this in-memory database is a database of its own; "+
				"call SetMaxOpenConns(1) on the pool, or use a file: %w", err)
		}
	}
	return nil
}
