package integration

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/integration/internal/proxy"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// middlebox stands between database/sql and a real driver, as a proxy or a router would.
type middlebox struct {
	// exec may answer a statement that has no parameters. If it returns neither value, the server does.
	exec func(query string) (driver.Result, error)
	// commit ends a transaction in place of tx.Commit.
	commit func(tx driver.Tx) error

	real driver.Driver
	dsn  string
}

// connect returns a pool on p that passes through m.
func (m *middlebox) connect(t *testing.T, p testdb.Place) *backend.Backend {
	plain, pool := p.Connect(t).DB, sql.OpenDB(m)
	t.Cleanup(func() { pool.Close() })
	m.real = poolOf(t, plain).Driver()
	var dialector gorm.Dialector
	switch d := plain.Dialector.(type) {
	case *mysql.Dialector:
		m.dsn, dialector = d.DSN, mysql.New(mysql.Config{Conn: pool})
	case *postgres.Dialector:
		m.dsn, dialector = d.DSN, postgres.New(postgres.Config{Conn: pool})
	}
	db, err := gorm.Open(dialector, &gorm.Config{Logger: logger.Discard})
	require.NoError(t, err)
	return &backend.Backend{DB: db}
}

func (m *middlebox) Driver() driver.Driver { return m.real }

func (m *middlebox) Connect(context.Context) (driver.Conn, error) {
	conn, err := m.real.Open(m.dsn)
	if err != nil {
		return nil, err
	}
	return middleConn{conn.(driverConn), m}, nil
}

type driverConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ExecerContext
	driver.QueryerContext
	driver.SessionResetter
}

type middleConn struct {
	driverConn
	box *middlebox
}

func (c middleConn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	if c.box.exec != nil && len(args) == 0 {
		if result, err := c.box.exec(query); result != nil || err != nil {
			return result, err
		}
	}
	return c.driverConn.ExecContext(ctx, query, args)
}

func (c middleConn) BeginTx(ctx context.Context, o driver.TxOptions) (driver.Tx, error) {
	tx, err := c.driverConn.BeginTx(ctx, o)
	return middleTx{tx, c.box}, err
}

type middleTx struct {
	driver.Tx
	box *middlebox
}

func (tx middleTx) Commit() error {
	if tx.box.commit != nil {
		return tx.box.commit(tx.Tx)
	}
	return tx.Tx.Commit()
}

// mergedResult is what a shard router makes of its shards' results.
type mergedResult struct{ rows, lastID int64 }

func (r mergedResult) RowsAffected() (int64, error) { return r.rows, nil }
func (r mergedResult) LastInsertId() (int64, error) { return r.lastID, nil }

func TestAShardRouterCannotMakeADuplicateWin(t *testing.T) {
	t.Parallel()
	for _, options := range []string{"clientFoundRows=false", "clientFoundRows=true"} {
		p := testdb.New(t, "mysql").With(options)
		direct, _ := p.Store(t, idempotency.Options{})
		shards, splits := []*sql.DB{poolOf(t, p.Connect(t).DB), poolOf(t, p.Connect(t).DB)}, 0
		// It sends the first row to one shard and the rest to another, adds up the row counts,
		// and keeps the last insert ID that is not zero.
		router := &middlebox{exec: func(query string) (driver.Result, error) {
			head, rest, _ := strings.Cut(query, " VALUES (")
			values, tail, _ := strings.Cut(rest, ") ON DUPLICATE")
			first, others, isBatch := strings.Cut(values, "),(")
			if !isBatch {
				return nil, nil
			}
			splits++
			var merged mergedResult
			for i, rows := range []string{others, first} {
				result, err := shards[i].Exec(head + " VALUES (" + rows + ") ON DUPLICATE" + tail)
				if err != nil {
					return nil, err
				}
				n, _ := result.RowsAffected()
				if id, _ := result.LastInsertId(); id != 0 {
					merged.lastID = id
				}
				merged.rows += n
			}
			return merged, nil
		}}
		b := router.connect(t, p)
		for round := range 10 {
			keys := numbered(fmt.Sprint(round, "-"), 4)
			require.True(t, reserve(t, direct, keys[0]))
			outcomes, err := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{}).ReserveAll(t.Context(), keys)
			require.NoError(t, err)
			require.Equal(t, []idempotency.Outcome{"conflict", "new", "new", "new"}, outcomes)
		}
		assert.GreaterOrEqual(t, splits, 10)
	}
}

type sqlState string

func (s sqlState) Error() string    { return "SQLSTATE " + string(s) }
func (s sqlState) SQLState() string { return string(s) }

func TestACommitErrorIsBelievedOnlyIfItMeansARollback(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ unknown, conflict error }{
		"mysql":    {errors.New("Error 1105 (HY000): unknown error"), errors.New("Error 1213 (40001): Deadlock found")},
		"postgres": {sqlState("40003"), sqlState("40001")},
	} {
		t.Run(name, func(t *testing.T) {
			p, box := testdb.New(t, name), &middlebox{}
			s := testdb.Wrap(t, p.Repository(t, box.connect(t, p), nil), idempotency.Options{})
			nothing := func(context.Context, *gorm.DB) error { return nil }

			box.commit = func(tx driver.Tx) error { return errors.Join(c.unknown, tx.Commit()) }
			require.NoError(t, inDoTx(t.Context(), s, "committed", nothing))

			box.commit = func(driver.Tx) error { return c.unknown } // The transaction stays open.
			require.ErrorContains(t, inDoTx(t.Context(), s, "open", nothing), "nothing was committed")

			box.commit = func(tx driver.Tx) error { return errors.Join(c.conflict, tx.Rollback()) }
			require.ErrorIs(t, inDoTx(t.Context(), s, "conflict", nothing), idempotency.ErrTxAborted)
			assert.Equal(t, []bool{true, false, false}, []bool{exists(t, s, "committed"), exists(t, s, "open"), exists(t, s, "conflict")})
		})
	}
}

func TestAWrappedMySQLErrorIsClassedByItsNumber(t *testing.T) {
	t.Parallel()
	var attempts atomic.Int32
	p, box := testdb.New(t, "mysql"), &middlebox{exec: func(query string) (driver.Result, error) {
		if !strings.Contains(query, "INSERT INTO") {
			return nil, nil
		}
		attempts.Add(1)
		return nil, fmt.Errorf("tracing: %w", errors.New("Error 1142 (42000): INSERT command denied"))
	}}
	_, err := p.Repository(t, box.connect(t, p), nil).Put(t.Context(), plainRecords("k", 3))
	require.ErrorContains(t, err, "denied")
	require.NotErrorIs(t, err, repository.ErrUnavailable)
	assert.EqualValues(t, 1, attempts.Load())
}

func TestAConnectionToADemotedServerIsReplaced(t *testing.T) {
	t.Parallel()
	testdb.Each(t, []string{"mysql", "mariadb", "postgres"}, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		poolOf(t, b.DB).SetMaxOpenConns(1)
		demote := "SET SESSION TRANSACTION READ ONLY"
		if p.Backend == "postgres" {
			demote = "SET default_transaction_read_only=on"
		}
		for i := range 3 { // The later rounds use prepared statements.
			runScript(t, b.DB, demote)
			assert.True(t, reserve(t, s, fmt.Sprint(i)))
			runScript(t, b.DB, demote)
			require.NoError(t, inDoTx(t.Context(), s, fmt.Sprint("tx ", i), func(context.Context, *gorm.DB) error { return nil }))
		}
	})
}

func TestAReadOnlyServerIsUnavailableAndAClosedPoolIsNot(t *testing.T) {
	t.Parallel()
	testdb.Each(t, runnableSQL, func(t *testing.T, p testdb.Place) {
		p.Store(t, idempotency.Options{})
		b := p.With(readOnly[p.Backend]).Connect(t)
		repo := p.Repository(t, b, nil)
		_, err := repo.Put(t.Context(), plainRecords("k", 1))
		require.ErrorIs(t, err, repository.ErrUnavailable)
		for _, err := range repo.Purge(t.Context()) {
			require.NoError(t, err, "with nothing expired, Purge only reads")
		}
		require.NoError(t, b.Close())
		_, err = repo.Put(t.Context(), plainRecords("k", 1))
		require.ErrorIs(t, err, repository.ErrClosed)
		require.NotErrorIs(t, err, repository.ErrUnavailable)
	})
}

func TestASlowLinkIsNoLock(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "mysql")
	via, repo, _ := proxied(t, p)
	require.NoError(t, via.Delay(proxy.Replies, 520))
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	_, err := repo.Put(ctx, plainRecords("k", 3))
	require.NoError(t, err)
}

func TestALockedKeyEndsNoSessionAndChangesNone(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.MySQLs, func(t *testing.T, p testdb.Place) {
		holder, holderDB := p.Store(t, idempotency.Options{})
		b := p.Connect(t)
		repo := p.Repository(t, b, nil)
		poolOf(t, b.DB).SetMaxOpenConns(1)
		runScript(t, b.DB, "SET innodb_lock_wait_timeout=77")
		session := func() (text string) {
			require.NoError(t, b.DB.Raw("SELECT CONCAT(CONNECTION_ID(),' ',@@innodb_lock_wait_timeout)").Scan(&text).Error)
			return text
		}
		before, tx := session(), holderDB.DB.Begin()
		defer tx.Rollback()
		require.True(t, reserve(t, holder.WithTx(tx), "k0"))
		_, err := repo.Put(t.Context(), plainRecords("k", 3))
		require.ErrorIs(t, err, repository.ErrLocked)
		assert.Equal(t, before, session())
	})
}

// readOnly holds the URL option that makes each backend refuse writes.
var readOnly = map[string]string{
	"mysql": "transaction_read_only=1", "mariadb": "tx_read_only=1", "postgres": "default_transaction_read_only=on", "sqlite": "_query_only=1",
}

// plainRecords returns n running records that live for an hour.
func plainRecords(prefix string, n int) []*model.Record {
	records := make([]*model.Record, n)
	for i, key := range numbered(prefix, n) {
		records[i] = &model.Record{
			ID: model.NewID(nil, key), Key: model.Text(key), State: model.Running, Owner: model.NewToken(), Attempt: 1, Version: 1,
			LeaseUntil: time.Minute.Microseconds(), ExpiresAt: time.Hour.Microseconds(),
		}
	}
	return records
}
