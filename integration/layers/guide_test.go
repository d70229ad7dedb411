package layers

import (
	"context"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"testing"
	"testing/fstest"

	"github.com/glebarez/sqlite"
	"github.com/pressly/goose/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/repository"
)

func loadMigrations(t *testing.T) fs.FS {
	script, err := os.ReadFile("../../schema/postgres.sql")
	require.NoError(t, err)
	return fstest.MapFS{"00001_idempotency_keys.sql": {Data: append([]byte("-- +goose Up\n"), script...)}}
}

func TestGoose_OwnsTableOfRoleWithoutDDLRights(t *testing.T) {
	t.Parallel()
	f, ctx := newFixture(t, testdb.New(t, "postgres")), t.Context()
	name := f.place.Name + "_app" // It names both the schema and the role.
	f.execSQL("CREATE SCHEMA " + name + "; CREATE ROLE " + name + " LOGIN PASSWORD 'test'; GRANT USAGE ON SCHEMA " + name + " TO " + name)
	t.Cleanup(func() { f.execSQL("DROP SCHEMA " + name + " CASCADE; DROP ROLE " + name) })
	place := f.place.With("search_path=" + name)
	owner := place.Connect(t).DB
	ownerPool, err := owner.DB()
	require.NoError(t, err)

	migrator, err := goose.NewProvider(goose.DialectPostgres, ownerPool, loadMigrations(t))
	require.NoError(t, err)
	_, err = migrator.Up(ctx)
	require.NoError(t, err)
	require.NoError(t, owner.Exec("GRANT SELECT, INSERT, UPDATE, DELETE ON idempotency_keys TO "+name).Error)

	address, err := url.Parse(place.URL)
	require.NoError(t, err)
	address.User = url.UserPassword(name, "test")
	place.URL = address.String()
	db := place.Connect(t).DB
	require.ErrorContains(t, db.Exec("CREATE TABLE forbidden (id int)").Error, "permission denied")

	openStore := func() (*idempotency.Store, error) {
		repo, err := repository.New(ctx, db, nil) // It checks the table, and sends no DDL.
		if err != nil {
			return nil, err
		}
		return idempotency.New(repo, &idempotency.Options{BindTx: bindTx, CurrentTx: findTx})
	}
	s, err := openStore()
	require.NoError(t, err)
	for _, isReplay := range []bool{false, true} {
		result, err := idempotency.DoTx(ctx, s, idempotency.Request{Key: "k"}, func(_ context.Context, _ *gorm.DB) (int, error) { return 1, nil })
		require.NoError(t, err)
		assert.Equal(t, isReplay, result.Replayed)
	}
	_, err = s.Purge(ctx)
	assert.NoError(t, err)
}

func newOrderHandler(t *testing.T, db *gorm.DB, store *idempotency.Store) http.Handler {
	require.NoError(t, db.AutoMigrate(&order{}))
	once, err := idemhttp.New(store.Scope("order"), idemhttp.SingleTenant, &idemhttp.Options{Transaction: true})
	require.NoError(t, err)
	return once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(t, txManager{db}.createOrder(r.Context()))
		w.WriteHeader(http.StatusCreated)
	}))
}

func TestHandler_RunsOnceWithoutServerOrCgo(t *testing.T) {
	t.Parallel()
	db, err := gorm.Open(sqlite.Open(":memory:")) // github.com/glebarez/sqlite
	require.NoError(t, err)
	pool, err := db.DB()
	require.NoError(t, err)
	pool.SetMaxOpenConns(1) // Each connection would have its own database.
	defer pool.Close()
	store, err := idempotency.Open(t.Context(), db, &idempotency.Options{BindTx: bindTx, CurrentTx: findTx})
	require.NoError(t, err)

	handler := newOrderHandler(t, db, store)
	for range 2 {
		request, response := httptest.NewRequestWithContext(t.Context(), "POST", "/orders", nil), httptest.NewRecorder()
		request.Header.Set("Idempotency-Key", "order-42")
		handler.ServeHTTP(response, request)
		require.Equal(t, 201, response.Code)
	}
	orderCount, err := gorm.G[order](db).Count(t.Context(), "*")
	require.NoError(t, err)
	require.EqualValues(t, 1, orderCount)
}
