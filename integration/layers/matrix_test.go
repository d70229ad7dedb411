package layers

import (
	"context"
	"path/filepath"
	"testing"

	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverdatabasesql"
	"github.com/riverqueue/river/rivermigrate"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"
	"gorm.io/plugin/opentelemetry/tracing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/shardplugin"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

// cart writes an order in its hook, through the application's repository.
type cart struct {
	ID      int64
	Owner   string `gorm:"size:50"`
	manager txManager
}

func (c *cart) AfterCreate(tx *gorm.DB) error { return c.manager.createOrder(tx.Statement.Context) }

type receiptJob struct{ Item string }

func (receiptJob) Kind() string { return "receipt" }

func createThroughTx(_ context.Context, tx *gorm.DB) error {
	return tx.Create(&order{Item: "book"}).Error
}

// stacks are ways to write one row to the table f.orders, which setUp may change.
var stacks = []struct {
	name     string
	backends []string
	setUp    func(t *testing.T, f *fixture) txFunc
}{
	{"context transaction manager", testdb.SQL, func(_ *testing.T, f *fixture) txFunc {
		return func(ctx context.Context, _ *gorm.DB) error { return f.runInTx(ctx, f.createOrder) }
	}},
	{"generics", testdb.SQL, func(*testing.T, *fixture) txFunc {
		return func(ctx context.Context, _ *gorm.DB) error {
			return gorm.G[order](idempotency.Tx(ctx)).Create(ctx, &order{Item: "book"})
		}
	}},
	{"model hooks", testdb.SQL, func(_ *testing.T, f *fixture) txFunc {
		f.createTable(f.place.Name+"_carts", &cart{})
		return func(_ context.Context, tx *gorm.DB) error {
			return tx.Create(&cart{Owner: "ann", manager: f.txManager}).Error
		}
	}},
	{"dbresolver", testdb.SQL, func(t *testing.T, f *fixture) txFunc {
		resolver := dbresolver.Register(dbresolver.Config{Replicas: []gorm.Dialector{f.db.Dialector}})
		require.NoError(t, f.db.Use(resolver))
		t.Cleanup(func() { resolver.SetMaxIdleConns(0) })
		return func(ctx context.Context, tx *gorm.DB) error {
			require.NoError(t, createThroughTx(ctx, tx))
			return tx.Take(&order{}).Error // A replica would not have the row.
		}
	}},
	{"sharding", testdb.SQL, func(t *testing.T, f *fixture) txFunc {
		plugin := shardplugin.Plugin{Table: f.orders, Shard: f.place.Name + "_shard0"}
		f.createTable(plugin.Shard, &order{})
		require.NoError(t, f.db.Use(plugin))
		f.orders = plugin.Shard
		return createThroughTx
	}},
	{"schema for each tenant", []string{"mysql", "mariadb", "postgres", "sqlite"}, setUpTenantSchema},
	{"OpenTelemetry plugin", testdb.SQL, func(t *testing.T, f *fixture) txFunc {
		spans := tracetest.NewSpanRecorder()
		provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
		require.NoError(t, f.db.Use(tracing.NewPlugin(tracing.WithTracerProvider(provider), tracing.WithoutMetrics())))
		return func(ctx context.Context, tx *gorm.DB) error {
			spans.Reset()
			err := createThroughTx(ctx, tx)
			assert.Len(t, spans.Ended(), 1)
			return err
		}
	}},
	{"river", []string{"postgres"}, setUpRiver},
}

func setUpTenantSchema(t *testing.T, f *fixture) txFunc {
	tenant := f.place.Name + "_tenant"
	var selectTenant string
	switch f.place.Backend {
	case "sqlite": // An attached database belongs to one connection, and cannot be made the default.
		pool, err := f.db.DB()
		require.NoError(t, err)
		pool.SetMaxOpenConns(1)
		require.NoError(t, f.db.Exec("ATTACH ? AS "+tenant, filepath.Join(t.TempDir(), "tenant.db")).Error)
		selectTenant = "SELECT 1"
	case "postgres":
		f.execSQL("CREATE SCHEMA " + tenant)
		t.Cleanup(func() { f.execSQL("DROP SCHEMA " + tenant + " CASCADE") })
		selectTenant = "SET LOCAL search_path=" + tenant
	default:
		f.execSQL("CREATE DATABASE " + tenant)
		t.Cleanup(func() { f.execSQL("DROP DATABASE " + tenant) })
		selectTenant = "USE " + tenant
	}
	f.orders = tenant + ".invoices"
	require.NoError(t, f.db.Exec("CREATE TABLE "+f.orders+" (id int)").Error)
	return func(_ context.Context, tx *gorm.DB) error {
		require.NoError(t, tx.Exec(selectTenant).Error)
		return tx.Exec("INSERT INTO invoices VALUES (1)").Error
	}
}

func setUpRiver(t *testing.T, f *fixture) txFunc {
	schema := f.place.Name + "_river"
	f.execSQL("CREATE SCHEMA " + schema)
	t.Cleanup(func() { f.execSQL("DROP SCHEMA " + schema + " CASCADE") })
	pool, err := f.db.DB()
	require.NoError(t, err)
	driver := riverdatabasesql.New(pool)
	migrator, err := rivermigrate.New(driver, &rivermigrate.Config{Schema: schema})
	require.NoError(t, err)
	_, err = migrator.Migrate(t.Context(), rivermigrate.DirectionUp, nil)
	require.NoError(t, err)
	jobs, err := river.NewClient(driver, &river.Config{Schema: schema})
	require.NoError(t, err)
	f.orders = schema + ".river_job"
	return func(ctx context.Context, tx *gorm.DB) error {
		sqlTx, err := idempotency.SQLTx(tx)
		if err != nil {
			return err
		}
		_, err = jobs.InsertTx(ctx, sqlTx, receiptJob{Item: "book"}, nil)
		return err
	}
}

func TestDoTx_IsAtomicInEachStack(t *testing.T) {
	t.Parallel()
	for _, stack := range stacks {
		t.Run(stack.name, func(t *testing.T) {
			t.Parallel()
			testdb.Each(t, stack.backends, func(t *testing.T, p testdb.Place) {
				f, ctx := newFixture(t, p), t.Context()
				s, write := f.newBoundStore(), stack.setUp(t, f)

				require.ErrorIs(t, runDoTx(ctx, s, "k", func(ctx context.Context, tx *gorm.DB) error {
					require.NoError(t, write(ctx, tx))
					require.ErrorIs(t, f.db.WithContext(ctx).Create(&order{}).Error, idempotency.ErrOutsideTx)
					return errInjected
				}), errInjected)
				require.ErrorIs(t, f.runInTx(ctx, func(ctx context.Context) error {
					require.NoError(t, runDoTx(ctx, s, "k", write))
					return errInjected
				}), errInjected)
				require.Zero(t, f.countOrders())
				require.False(t, hasKey(t, s, "k"))

				for range 2 {
					require.NoError(t, runDoTx(ctx, s, "k", write))
					require.Equal(t, 1, f.countOrders())
				}
				require.NoError(t, f.runInTx(ctx, func(ctx context.Context) error { return runDoTx(ctx, s, "joined", write) }))
				assert.Equal(t, 2, f.countOrders())
			})
		})
	}
}
