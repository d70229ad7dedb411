package integration

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	glebarez "github.com/glebarez/sqlite"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/plugin/dbresolver"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/repository"
)

var runnableSQL = []string{"mysql", "mariadb", "postgres", "sqlite"}

// appTable creates a table of the application's, with the given IDs in it.
func appTable(t *testing.T, db *gorm.DB, ids ...int) string {
	name := testdb.Unique()
	runScript(t, db, "CREATE TABLE "+name+" (id int PRIMARY KEY, n int)")
	t.Cleanup(func() { db.Exec("DROP TABLE " + name) })
	for _, id := range ids {
		require.NoError(t, db.Exec("INSERT INTO "+name+" VALUES (?,0)", id).Error)
	}
	return name
}

func countRows(t *testing.T, db *gorm.DB, table string) (n int64) {
	require.NoError(t, db.Table(table).Count(&n).Error)
	return n
}

func poolOf(t *testing.T, db *gorm.DB) *sql.DB {
	pool, err := db.DB()
	require.NoError(t, err)
	return pool
}

// inDoTx runs fn under key, and returns DoTx's error.
func inDoTx(ctx context.Context, s *idempotency.Store, key string, fn func(context.Context, *gorm.DB) error) error {
	_, err := idempotency.DoTx(ctx, s, idempotency.Request{Key: key}, func(ctx context.Context, tx *gorm.DB) (int, error) {
		return 1, fn(ctx, tx)
	})
	return err
}

// loseDeadlock makes tx the victim of a deadlock, in the statement that send runs.
func loseDeadlock(t *testing.T, db, tx *gorm.DB, table string, send func(tx *gorm.DB, query string)) {
	otherTx := db.Begin()
	defer otherTx.Rollback()
	for id := 100; id < 130; id++ { // The server rolls back the smaller transaction.
		require.NoError(t, otherTx.Exec("INSERT INTO "+table+" VALUES (?,0)", id).Error)
	}
	require.NoError(t, otherTx.Exec("UPDATE "+table+" SET n=1 WHERE id=3").Error)
	require.NoError(t, tx.Exec("UPDATE "+table+" SET n=1 WHERE id=1").Error)
	var blocked sync.WaitGroup
	blocked.Go(func() { assert.NoError(t, otherTx.Exec("UPDATE "+table+" SET n=1 WHERE id=1").Error) })
	send(tx, "SELECT n FROM "+table+" WHERE id>=3 ORDER BY id FOR UPDATE")
	blocked.Wait()
}

func TestDoTx_WritesNothingAfterIgnoredDeadlock(t *testing.T) {
	t.Parallel()
	exec := func(tx *gorm.DB, query string) { tx.Exec(query) }
	senders := map[string]func(*gorm.DB, string){
		"Exec": exec,
		"Scan": func(tx *gorm.DB, query string) { tx.Raw(query).Scan(new([]int)) },
		"Row":  func(tx *gorm.DB, query string) { _ = tx.Raw(query).Row().Scan(new(int)) },
		"Rows": func(tx *gorm.DB, query string) {
			if rows, err := tx.Raw(query).Rows(); err == nil {
				rows.Next()
				rows.Close()
			}
		},
		"a prepared session": func(tx *gorm.DB, query string) { tx.Session(&gorm.Session{PrepareStmt: true}).Exec(query) },
		"a nested transaction": func(tx *gorm.DB, query string) {
			_ = tx.Transaction(func(tx *gorm.DB) error { return tx.Exec(query).Error })
		},
	}
	testdb.Each(t, testdb.MySQLs, func(t *testing.T, p testdb.Place) {
		for _, prepare := range []bool{false, true} {
			db, err := backend.OpenSQL(p.URL, &gorm.Config{PrepareStmt: prepare, Logger: logger.Discard})
			require.NoError(t, err)
			b := &backend.Backend{DB: db}
			t.Cleanup(func() { b.Close() })
			s, plain := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{}), p.Connect(t).DB
			locks, payments, id := appTable(t, plain, 1, 2, 3), appTable(t, plain), 0
			for name, send := range senders {
				fn := func(_ context.Context, tx *gorm.DB) error {
					loseDeadlock(t, plain, tx, locks, send)
					id++
					assert.Error(t, tx.Exec("INSERT INTO "+payments+" VALUES (?,0)", id).Error, name)
					return nil
				}
				assert.ErrorIs(t, inDoTx(t.Context(), s, name, fn), idempotency.ErrTxAborted, name)
				assert.Error(t, db.Transaction(func(tx *gorm.DB) error {
					require.True(t, reserve(t, s.WithTx(tx), name))
					return fn(t.Context(), tx)
				}), name)
			}
			assert.Zero(t, countRows(t, plain, payments))
		}
	})
}

func TestDoTx_WritesNothingAfterSQLiteRollsBack(t *testing.T) {
	t.Parallel()
	s, b := testdb.New(t, "sqlite").Store(t, idempotency.Options{})
	table := appTable(t, b.DB, 1)
	require.Error(t, inDoTx(t.Context(), s, "k", func(_ context.Context, tx *gorm.DB) error {
		tx.Exec("INSERT OR ROLLBACK INTO " + table + " VALUES (1,0)")
		tx.Exec("INSERT INTO " + table + " VALUES (2,0)")
		return nil
	}))
	assert.EqualValues(t, 1, countRows(t, b.DB, table))
}

func TestDoTx_CommitsAfterHandledError(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		table := appTable(t, b.DB, 1)
		require.NoError(t, inDoTx(t.Context(), s, "k", func(_ context.Context, tx *gorm.DB) error {
			require.Error(t, tx.Transaction(func(tx *gorm.DB) error { return tx.Exec("INSERT INTO " + table + " VALUES (1,0)").Error }))
			require.NoError(t, tx.Raw("SELECT n FROM "+table).Row().Scan(new(int)))
			require.NoError(t, tx.Exec("/* a comment */ INSERT INTO "+table+" VALUES (2,0)").Error)
			assert.Same(t, poolOf(t, b.DB), poolOf(t, tx))
			sqlTx := tx.Statement.ConnPool.(interface{ Unwrap() *sql.Tx }).Unwrap()
			_, err := sqlTx.Exec("INSERT INTO " + table + " VALUES (3,0)")
			return err
		}))
		assert.EqualValues(t, 3, countRows(t, b.DB, table))
	})
}

func TestDoTx_FnCannotEndTransaction(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		table := appTable(t, b.DB)
		for name, end := range map[string]func(*gorm.DB){
			"Commit":   func(tx *gorm.DB) { tx.Commit() },
			"Rollback": func(tx *gorm.DB) { tx.Rollback() },
			"COMMIT":   func(tx *gorm.DB) { tx.Exec(" commit;") },
			"ROLLBACK": func(tx *gorm.DB) { tx.Exec("ROLLBACK") },
			"BEGIN":    func(tx *gorm.DB) { tx.Exec("BEGIN") },
		} {
			err := inDoTx(t.Context(), s, name, func(ctx context.Context, tx *gorm.DB) error {
				tx.Exec("INSERT INTO " + table + " VALUES (1,0)")
				end(tx.WithContext(ctx))
				tx.Exec("INSERT INTO " + table + " VALUES (2,0)")
				return nil
			})
			require.ErrorContains(t, err, "fn may not", name)
			require.Zero(t, countRows(t, b.DB, table), name)
			require.False(t, exists(t, s, name))
		}
	})
}

func TestDoTx_ImplicitCommitIsReportedAndNotRerun(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.MySQLs, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		table, runs := appTable(t, b.DB), 0
		fn := func(_ context.Context, tx *gorm.DB) error {
			runs++
			return tx.Exec("TRUNCATE TABLE " + table).Error
		}
		require.ErrorContains(t, inDoTx(t.Context(), s, "k", fn), "may have been committed")
		require.ErrorIs(t, inDoTx(t.Context(), s, "k", fn), idempotency.ErrInProgress)
		assert.Equal(t, 1, runs)
	})
}

func TestOpen_RejectsHandleRoutedToAnotherDatabase(t *testing.T) {
	t.Parallel()
	db, eu := testdb.New(t, "sqlite").Connect(t).DB, testdb.New(t, "sqlite").Connect(t).DB
	require.NoError(t, db.Use(dbresolver.Register(dbresolver.Config{Sources: []gorm.Dialector{sqlite.New(sqlite.Config{Conn: eu.ConnPool})}}, "eu")))
	for _, routed := range []*gorm.DB{db.Clauses(dbresolver.Use("eu")), db.Clauses(dbresolver.Use("eu"), dbresolver.Read)} {
		_, err := idempotency.Open(t.Context(), routed, nil)
		require.ErrorContains(t, err, "dbresolver.Use")
	}
	_, err := idempotency.Open(t.Context(), db.Clauses(dbresolver.Write), nil)
	require.NoError(t, err)
}

func TestDoTx_FailedCommitLeavesNoTransactionInPool(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "sqlite")
	open := func() (*idempotency.Store, *gorm.DB) {
		db, err := gorm.Open(glebarez.Open(strings.TrimPrefix(p.URL, "sqlite:")+"?_pragma=foreign_keys(1)&_pragma=busy_timeout(50)"),
			&gorm.Config{Logger: logger.Discard})
		require.NoError(t, err)
		b := &backend.Backend{DB: db}
		t.Cleanup(func() { b.Close() })
		poolOf(t, db).SetMaxOpenConns(1)
		return testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{}), db
	}
	s, db := open()
	other, otherDB := open()
	runScript(t, db, "CREATE TABLE child (id int REFERENCES "+appTable(t, db)+"(id) DEFERRABLE INITIALLY DEFERRED)")

	err := inDoTx(t.Context(), s, "orphan", func(_ context.Context, tx *gorm.DB) error { return tx.Exec("INSERT INTO child VALUES (1)").Error })
	require.ErrorContains(t, err, "FOREIGN KEY")
	require.NotErrorIs(t, err, idempotency.ErrUnavailable)
	require.True(t, reserve(t, s, "after a constraint"))
	require.True(t, exists(t, other, "after a constraint"))

	reader := otherDB.Begin()
	defer reader.Rollback()
	require.False(t, exists(t, other.WithTx(reader), "blocked")) // Its shared lock stops every commit.
	require.ErrorIs(t, inDoTx(t.Context(), s, "blocked", func(context.Context, *gorm.DB) error { return nil }), idempotency.ErrTxAborted)
	require.NoError(t, reader.Rollback().Error)
	require.True(t, reserve(t, s, "after a reader"))
	assert.True(t, exists(t, other, "after a reader"))
	assert.False(t, exists(t, other, "blocked") || exists(t, other, "orphan"))
}

func TestDoTx_DefaultTransactionTimeoutAppliesOnlyWithoutDeadline(t *testing.T) {
	t.Parallel()
	testdb.Each(t, runnableSQL, func(t *testing.T, p testdb.Place) {
		b := p.Connect(t)
		b.DB.DefaultTransactionTimeout = 200 * time.Millisecond
		s := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{})
		slow := func(context.Context, *gorm.DB) error {
			time.Sleep(400 * time.Millisecond)
			return nil
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		require.NoError(t, inDoTx(ctx, s, "deadline", slow))
		require.ErrorIs(t, inDoTx(t.Context(), s, "none", slow), context.DeadlineExceeded)
		assert.False(t, exists(t, s, "none"))
	})
}

// countingPool is an application's own wrapper of its pool.
type countingPool struct {
	*sql.DB
	begun atomic.Int32
}

func (p *countingPool) GetDBConn() (*sql.DB, error) { return p.DB, nil }

func (p *countingPool) BeginTx(ctx context.Context, o *sql.TxOptions) (gorm.ConnPool, error) {
	p.begun.Add(1)
	return p.DB.BeginTx(ctx, o)
}

func TestDoTx_BeginsThroughApplicationsWrapper(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.Servers, func(t *testing.T, p testdb.Place) {
		b := p.Connect(t)
		table, wrapper := appTable(t, b.DB), &countingPool{DB: poolOf(t, b.DB)}
		b.DB.ConnPool, b.DB.Statement.ConnPool = wrapper, wrapper
		s := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{})
		require.NoError(t, inDoTx(t.Context(), s, "k", func(_ context.Context, tx *gorm.DB) error {
			return tx.Exec("INSERT INTO " + table + " VALUES (1,0)").Error
		}))
		assert.EqualValues(t, 1, wrapper.begun.Load())
		assert.EqualValues(t, 1, countRows(t, b.DB, table))
	})
}

func TestDoTx_NestedCallSucceedsOrIsRejectedAtOnce(t *testing.T) {
	t.Parallel()
	testdb.Each(t, runnableSQL, func(t *testing.T, p testdb.Place) {
		for _, size := range []int{1, 2, 4, 0} {
			outer, b := p.Store(t, idempotency.Options{})
			inner := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{}) // It shares only the pool.
			poolOf(t, b.DB).SetMaxOpenConns(size)
			ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
			defer cancel()
			impossible := size == 1 || p.Backend == "sqlite"
			var callers sync.WaitGroup
			for i := range 8 {
				key := fmt.Sprint(size, "/", i)
				call := func(ctx context.Context, _ *gorm.DB) error {
					if err := inner.Store(ctx, "inner "+key); !errors.Is(err, idempotency.ErrConflict) {
						return err
					}
					return nil
				}
				fn := func(ctx context.Context, tx *gorm.DB) error {
					time.Sleep(20 * time.Millisecond) // The other callers fill the pool meanwhile.
					if i%2 == 0 && size != 2 {
						return inDoTx(ctx, inner, "middle "+key, call)
					}
					return call(ctx, tx)
				}
				callers.Go(func() {
					err := inDoTx(ctx, outer, key, fn)
					for !impossible && size > 0 && err != nil && strings.Contains(err.Error(), "WithTx") {
						time.Sleep(time.Duration(i*10) * time.Millisecond)
						err = inDoTx(ctx, outer, key, fn)
					}
					if impossible {
						assert.ErrorContains(t, err, "WithTx")
					} else {
						assert.NoError(t, err)
					}
				})
			}
			callers.Wait()
			require.NoError(t, ctx.Err())
		}
	})
}

func TestWithTx_ApplicationsTransactionOccupiesSlot(t *testing.T) {
	t.Parallel()
	testdb.Each(t, runnableSQL, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		poolOf(t, b.DB).SetMaxOpenConns(1)
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		var leaked context.Context
		require.NoError(t, b.DB.Transaction(func(tx *gorm.DB) error {
			return inDoTx(ctx, s.WithTx(tx), "k", func(ctx context.Context, tx *gorm.DB) error {
				leaked = context.WithoutCancel(ctx)
				assert.ErrorIs(t, s.Store(ctx, "inner"), repository.ErrUnavailable)
				return s.WithTx(tx).Store(ctx, "inner")
			})
		}))
		require.NoError(t, s.Store(leaked, "later"), "the transaction has ended")
		require.NoError(t, inDoTx(ctx, s, "next", func(context.Context, *gorm.DB) error { return nil }), "its slot is free")
	})
}
