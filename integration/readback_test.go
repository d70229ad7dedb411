package integration

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

// newUnidentifiedPlace returns a table on a PostgreSQL server whose version() is that of a fork.
func newUnidentifiedPlace(t *testing.T) testdb.Place {
	p, schema := testdb.New(t, "postgres"), testdb.Unique()
	db := p.Connect(t).DB
	runScript(t, db, "CREATE SCHEMA "+schema)
	t.Cleanup(func() { assert.NoError(t, db.Exec("DROP SCHEMA "+schema+" CASCADE").Error) })
	runScript(t, db, "CREATE FUNCTION "+schema+".version() RETURNS text LANGUAGE sql RETURN 'a fork'")
	return p.With("search_path=" + schema + ",pg_catalog")
}

// updateHook is a logger that calls afterUpdate between an UPDATE and the next statement.
type updateHook struct {
	logger.Interface
	afterUpdate func()
}

func (h updateHook) Trace(_ context.Context, _ time.Time, describe func() (string, int64), _ error) {
	if text, _ := describe(); strings.HasPrefix(text, "UPDATE") {
		h.afterUpdate()
	}
}

// Free, MarkDone and CompleteStep hold no lease after their write, so another call can replace
// the record before they have read it back.
func TestFree_SucceedsIfAnotherCallTakesTheKeyBeforeTheReadBack(t *testing.T) {
	t.Parallel()
	p := newUnidentifiedPlace(t)
	rival, _ := p.Store(t, idempotency.Options{})
	require.True(t, reserve(t, rival, "k"))
	b, rivalCount := p.Connect(t), 0
	b.DB.Logger = updateHook{logger.Discard, func() {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		_, _ = rival.TryReserve(ctx, "k") // It times out if the row is still locked.
		rivalCount++
	}}
	s := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{})

	require.NoError(t, s.Free(t.Context(), "k"))
	assert.Equal(t, 1, rivalCount)
}
