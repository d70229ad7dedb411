package integration

import (
	"context"
	"database/sql"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	_ "github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

// roundTrips is a pgx tracer that counts queries and batches.
type roundTrips struct{ atomic.Int64 }

func (r *roundTrips) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	r.Add(1)
	return ctx
}

func (r *roundTrips) TraceBatchStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceBatchStartData) context.Context {
	r.Add(1)
	return ctx
}

func (*roundTrips) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (*roundTrips) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (*roundTrips) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}

func postgresOn(t *testing.T, pool *sql.DB) *backend.Backend {
	t.Cleanup(func() { pool.Close() })
	pool.SetMaxOpenConns(16)
	pool.SetMaxIdleConns(16)
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}), &gorm.Config{Logger: logger.Discard})
	require.NoError(t, err)
	return &backend.Backend{DB: db}
}

func TestDoTx_AddsTwoRoundTripsOnPgx(t *testing.T) {
	t.Parallel()
	testdb.Each(t, []string{"postgres", "pgbouncer"}, func(t *testing.T, p testdb.Place) {
		config, err := pgx.ParseConfig(p.URL)
		require.NoError(t, err)
		trips := new(roundTrips)
		config.Tracer = trips
		b := postgresOn(t, stdlib.OpenDB(*config))
		s, table := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{ManualPurge: true}), appTable(t, b.DB)
		trips.Store(0)
		require.NoError(t, inDoTx(t.Context(), s, `k';--\`, func(_ context.Context, tx *gorm.DB) error {
			return tx.Exec("INSERT INTO " + table + " VALUES (1,0)").Error
		}))
		assert.EqualValues(t, 3, trips.Load())
		assert.EqualValues(t, 1, countRows(t, b.DB, table))
		assert.True(t, exists(t, s, `k';--\`))
	})
}

func TestDoTx_PipelinedCommitIsAtomic(t *testing.T) {
	t.Parallel()
	testdb.Each(t, []string{"postgres", "pgbouncer"}, func(t *testing.T, p testdb.Place) {
		b := p.Connect(t)
		table := appTable(t, b.DB)
		insertThroughSQLTx := func(tx *gorm.DB) error {
			sqlTx, err := idempotency.SQLTx(tx)
			if err == nil {
				_, err = sqlTx.Exec("INSERT INTO " + table + " VALUES (2,0)")
			}
			return err
		}
		leaveOpen := func(tx *gorm.DB, query string) {
			_, err := tx.Raw(query).Rows()
			assert.NoError(t, err)
		}
		for name, breakTx := range map[string]func(*gorm.DB) error{
			"deletes its key":  func(tx *gorm.DB) error { return tx.Exec("DELETE FROM " + p.Name).Error },
			"ignores an error": func(tx *gorm.DB) error { tx.Exec("SELECT 1/0"); return nil },
			"unwraps after an error": func(tx *gorm.DB) error {
				tx.Exec("SELECT 1/0")
				assert.Error(t, insertThroughSQLTx(tx))
				return nil
			},
			"fails after unwrapping": func(tx *gorm.DB) error {
				assert.NoError(t, insertThroughSQLTx(tx))
				return errors.New("declined")
			},
			"fails with open rows": func(tx *gorm.DB) error {
				leaveOpen(tx, "SELECT generate_series(1,100000)")
				return errors.New("declined")
			},
			"writes with open rows": func(tx *gorm.DB) error {
				leaveOpen(tx, "SELECT generate_series(1,100000)")
				return tx.Exec("INSERT INTO " + table + " VALUES (2,0)").Error
			},
			"unwraps with open rows": func(tx *gorm.DB) error {
				leaveOpen(tx, "SELECT generate_series(1,100000)")
				return insertThroughSQLTx(tx)
			},
			"leaves an error unread": func(tx *gorm.DB) error {
				leaveOpen(tx, "SELECT 1/(100000-n) FROM generate_series(1,100000) n")
				return nil
			},
		} {
			s := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{ManualPurge: true})
			var leaked *gorm.DB
			require.Error(t, inDoTx(t.Context(), s, name, func(_ context.Context, tx *gorm.DB) error {
				leaked = tx
				require.NoError(t, tx.Exec("INSERT INTO "+table+" VALUES (1,0)").Error)
				return breakTx(tx)
			}), name)
			require.Error(t, leaked.WithContext(t.Context()).Exec("INSERT INTO "+table+" VALUES (3,0)").Error, name)
			require.Zero(t, poolOf(t, b.DB).Stats().InUse, name)
			require.Zero(t, countRows(t, b.DB, table), name)
			require.False(t, exists(t, s, name), name)
		}
	})
}

func TestConformanceOnLibPQ(t *testing.T) {
	t.Parallel()
	testdb.New(t, "postgres") // It skips the test if there is no server.
	idemtest.Run(t, func(t *testing.T, clock func() time.Time) (instances [2]idemtest.Instance) {
		p := testdb.New(t, "postgres")
		for i := range instances {
			pool, err := sql.Open("postgres", p.URL)
			require.NoError(t, err)
			b := postgresOn(t, pool)
			instances[i] = idemtest.Instance{Repository: p.Repository(t, b, clock), DB: b.DB}
		}
		return instances
	})
}
