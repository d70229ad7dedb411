package integration

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

func TestDoTx_MissingPrivilegeIsPermanentError(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "postgres")
	s, b := p.Store(t, idempotency.Options{})
	role := testdb.Unique()
	runScript(t, b.DB, "CREATE ROLE "+role)
	t.Cleanup(func() { assert.NoError(t, b.DB.Exec("DROP OWNED BY "+role).Exec("DROP ROLE "+role).Error) })
	setRole := func(_ context.Context, tx *gorm.DB) error { return tx.Exec("SET LOCAL ROLE " + role).Error }

	err := inDoTx(t.Context(), s, "k", setRole)
	require.ErrorContains(t, err, "permission denied for table "+p.Name)
	require.NotErrorIs(t, err, idempotency.ErrUnavailable)
	require.NotErrorIs(t, err, idempotency.ErrTxAborted)

	runScript(t, b.DB, "GRANT SELECT, UPDATE ON "+p.Name+" TO "+role)
	require.NoError(t, inDoTx(t.Context(), s, "k", setRole))
}

func TestDoTx_TimeoutDuringRowsIsReported(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "postgres")
	b := p.Connect(t)
	b.DB.DefaultTransactionTimeout = time.Second
	s := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{ManualPurge: true})
	var rowsErr error
	hasReadRow := false
	for !hasReadRow { // On a loaded machine the timeout can expire before the query.
		err := inDoTx(t.Context(), s, "k", func(_ context.Context, tx *gorm.DB) error {
			rows, err := tx.Raw("SELECT generate_series(1,100)").Rows()
			if err != nil {
				return err
			}
			defer rows.Close()
			hasReadRow = rows.Next()
			require.Eventually(t, func() bool { return poolOf(t, b.DB).Stats().InUse == 0 }, time.Minute, 10*time.Millisecond)
			assert.False(t, rows.Next())
			rowsErr = rows.Err()
			return nil
		})
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
	assert.Error(t, rowsErr)
}

// warningRecorder is a GORM logger that keeps warnings.
type warningRecorder struct {
	logger.Interface
	warnings []string
}

func (r *warningRecorder) Warn(_ context.Context, format string, args ...any) {
	r.warnings = append(r.warnings, fmt.Sprintf(format, args...))
}

func TestDoTx_RowKeepsPipeliningAndSQLTxLogsItsSuspension(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "postgres")
	config, err := pgx.ParseConfig(p.URL)
	require.NoError(t, err)
	trips, log := new(roundTrips), &warningRecorder{Interface: logger.Discard}
	config.Tracer = trips
	b := postgresOn(t, stdlib.OpenDB(*config))
	b.DB.Logger = log
	s := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{ManualPurge: true})

	for _, key := range []string{"first Row", "second Row"} {
		trips.Store(0)
		require.NoError(t, inDoTx(t.Context(), s, key, func(_ context.Context, tx *gorm.DB) error { return tx.Raw("SELECT 1").Row().Scan(new(int)) }))
		require.EqualValues(t, 3, trips.Load())
	}
	require.Empty(t, log.warnings)
	for _, key := range []string{"first SQLTx", "second SQLTx"} {
		require.NoError(t, inDoTx(t.Context(), s, key, func(_ context.Context, tx *gorm.DB) error {
			_, err := idempotency.SQLTx(tx)
			return err
		}))
	}
	require.Len(t, log.warnings, 1)
	assert.Contains(t, log.warnings[0], "turns pgx pipelining off")
}

// openPgxPool returns a backend on a pgxpool.Pool.
func openPgxPool(t *testing.T, p testdb.Place, maxConns int) *backend.Backend {
	pgxPool, err := pgxpool.New(t.Context(), p.With(fmt.Sprint("pool_max_conns=", maxConns)).URL)
	require.NoError(t, err)
	t.Cleanup(pgxPool.Close)
	pool := stdlib.OpenDBFromPool(pgxPool)
	b := postgresOn(t, pool)
	pool.SetMaxOpenConns(0)
	pool.SetMaxIdleConns(0)
	return b
}

func TestOpenDBFromPool_ReplacesReadOnlyConnection(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "postgres")
	b := openPgxPool(t, p, 1)
	s := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{ManualPurge: true})
	runScript(t, b.DB, "SET default_transaction_read_only=on")
	require.NoError(t, s.Store(t.Context(), "Store"))
	runScript(t, b.DB, "SET default_transaction_read_only=on")
	require.NoError(t, inDoTx(t.Context(), s, "DoTx", func(context.Context, *gorm.DB) error { return nil }))
}

func TestOpenDBFromPool_NestedCallsDoNotDeadlock(t *testing.T) {
	t.Parallel()
	const poolSize = 4
	p := testdb.New(t, "postgres")
	s := testdb.Wrap(t, p.Repository(t, openPgxPool(t, p, poolSize), nil), idempotency.Options{ManualPurge: true})
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	var callers, inTx, rejected sync.WaitGroup
	inTx.Add(poolSize)
	rejected.Add(poolSize)
	for i := range poolSize {
		callers.Go(func() {
			assert.NoError(t, inDoTx(ctx, s, fmt.Sprint(i), func(ctx context.Context, _ *gorm.DB) error {
				inTx.Done()
				inTx.Wait()
				assert.ErrorContains(t, s.Store(ctx, "nested"), "hold all 4 connections")
				rejected.Done()
				rejected.Wait()
				return nil
			}))
		})
	}
	callers.Wait()
}
