package layers

import (
	"cmp"
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/gorm/schema"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/repository"
)

var errInjected = errors.New("injected failure")

type order struct {
	ID   int64
	Item string `gorm:"size:50"`
}

// txFunc is an fn of DoTx or StepTx that has no result.
type txFunc = func(context.Context, *gorm.DB) error

// txManager keeps the application's transaction in the context, as go-transaction-manager does.
type txManager struct{ db *gorm.DB }

type txKey struct{}

func bindTx(ctx context.Context, tx *gorm.DB) context.Context {
	return context.WithValue(ctx, txKey{}, tx)
}

func findTx(ctx context.Context) *gorm.DB {
	tx, _ := ctx.Value(txKey{}).(*gorm.DB)
	return tx
}

// runInTx calls fn in the transaction that ctx has, or else in a new one.
func (m txManager) runInTx(ctx context.Context, fn func(context.Context) error) error {
	if findTx(ctx) != nil {
		return fn(ctx)
	}
	return m.db.WithContext(ctx).Transaction(func(tx *gorm.DB) error { return fn(bindTx(ctx, tx)) })
}

// createOrder is a repository's method, which falls back to the pool.
func (m txManager) createOrder(ctx context.Context) error {
	return cmp.Or(findTx(ctx), m.db).WithContext(ctx).Create(&order{Item: "book"}).Error
}

// fixture is an application with a table of orders.
type fixture struct {
	txManager
	t      *testing.T
	place  testdb.Place
	repo   repository.Repository
	orders string
}

func newFixture(t *testing.T, p testdb.Place) *fixture {
	db, err := backend.OpenSQL(p.URL, &gorm.Config{Logger: logger.Discard, NamingStrategy: schema.NamingStrategy{TablePrefix: p.Name + "_"}})
	require.NoError(t, err)
	b := &backend.Backend{DB: db}
	t.Cleanup(func() { b.Close() })
	f := &fixture{txManager: txManager{db}, t: t, place: p, repo: p.Repository(t, b, nil), orders: p.Name + "_orders"}
	f.createTable(f.orders, &order{})
	return f
}

func (f *fixture) createTable(name string, model any) {
	require.NoError(f.t, f.db.Table(name).Migrator().CreateTable(model))
	f.t.Cleanup(func() { f.execSQL("DROP TABLE " + name) })
}

// execSQL runs a statement on a new connection, without the application's plugins.
func (f *fixture) execSQL(statement string) {
	b, err := backend.Open(f.place.URL)
	require.NoError(f.t, err)
	defer b.Close()
	assert.NoError(f.t, b.DB.Exec(statement).Error, statement)
}

func (f *fixture) newStore(o idempotency.Options) *idempotency.Store {
	o.ManualPurge = true
	return testdb.Wrap(f.t, f.repo, o)
}

// newBoundStore returns a store that shares its transactions with txManager.
func (f *fixture) newBoundStore() *idempotency.Store {
	return f.newStore(idempotency.Options{BindTx: bindTx, CurrentTx: findTx})
}

// countOrders reads past the application's plugins.
func (f *fixture) countOrders() (rowCount int) {
	require.NoError(f.t, f.db.ConnPool.QueryRowContext(f.t.Context(), "SELECT count(*) FROM "+f.orders).Scan(&rowCount))
	return rowCount
}

func hasKey(t *testing.T, s *idempotency.Store, key string) bool {
	exists, err := s.Exists(t.Context(), key)
	require.NoError(t, err)
	return exists
}

func runDoTx(ctx context.Context, s *idempotency.Store, key string, fn txFunc) error {
	return runRequest(ctx, s, idempotency.Request{Key: key}, fn)
}

func runRequest(ctx context.Context, s *idempotency.Store, r idempotency.Request, fn txFunc) error {
	_, err := idempotency.DoTx(ctx, s, r, func(ctx context.Context, tx *gorm.DB) (int, error) { return 1, fn(ctx, tx) })
	return err
}

func runDoBatchTx(ctx context.Context, s *idempotency.Store, key string, fn txFunc) error {
	results, err := idempotency.DoBatchTx(ctx, s, []idempotency.Request{{Key: key}}, func(ctx context.Context, tx *gorm.DB, _ int) (int, error) {
		return 1, fn(ctx, tx)
	})
	if err != nil {
		return err
	}
	return results[0].Err
}

func runFlow(ctx context.Context, s *idempotency.Store, key string, fn func(context.Context) error) error {
	_, err := idempotency.NewFlow("flow", func(ctx context.Context, _ int) (int, error) { return 1, fn(ctx) }).Do(ctx, s, key, 0)
	return err
}

func runStepTx(ctx context.Context, s *idempotency.Store, key string, fn txFunc) error {
	return runFlow(ctx, s, key, func(ctx context.Context) error {
		_, err := idempotency.StepTx(ctx, "step", func(ctx context.Context, tx *gorm.DB) (int, error) { return 1, fn(ctx, tx) })
		return err
	})
}

// txCall is a way to run fn in a transaction that the store begins.
type txCall struct {
	name string
	run  func(ctx context.Context, s *idempotency.Store, key string, fn txFunc) error
}

var storeCalls = []txCall{{"DoTx", runDoTx}, {"DoBatchTx", runDoBatchTx}, {"StepTx", runStepTx}}
