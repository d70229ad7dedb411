package sqltx

import (
	"context"
	"database/sql"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency/internal/sqlconn"
)

type item struct{ ID int }

// fixture is a Pool on a SQLite file with a table of items.
type fixture struct {
	*Pool
	t *testing.T
}

func newFixture(t *testing.T) fixture {
	db, err := gorm.Open(sqlite.Open(filepath.Join(t.TempDir(), "test.db")+"?_journal_mode=WAL&_synchronous=OFF"), &gorm.Config{Logger: logger.Discard})
	require.NoError(t, err)
	require.NoError(t, db.Migrator().CreateTable(&item{}))
	conn, err := sqlconn.Open(t.Context(), db)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Pool.Close() })
	pool, err := NewPool(conn, db)
	require.NoError(t, err)
	return fixture{pool, t}
}

func (f fixture) beginTx(ctx context.Context) (*Tx, context.Context, *gorm.DB) {
	tx, err := f.NewTx(ctx, Options{})
	require.NoError(f.t, err)
	f.t.Cleanup(func() { assert.NoError(f.t, tx.Rollback()) })
	require.NoError(f.t, tx.Begin())
	ctx, handle := tx.Bind(ctx, f.handle)
	return tx, ctx, handle
}

// requireCommitted also checks that no transaction holds a connection or a slot.
func (f fixture) requireCommitted(expectedIDs ...int) {
	f.t.Helper()
	var ids []int
	require.NoError(f.t, f.handle.Model(&item{}).Pluck("id", &ids).Error)
	require.ElementsMatch(f.t, expectedIDs, ids)
	require.Zero(f.t, f.db.Pool.Stats().InUse)
	require.Zero(f.t, f.queue.usedSlotCount)
}

func TestTx_CommitRunsCallbacksAndEndsHandle(t *testing.T) {
	f := newFixture(t)
	tx, _, handle := f.beginTx(t.Context())
	callbackCount := 0
	require.True(t, tx.AfterCommit(func() {
		callbackCount++
		f.requireCommitted(1)
	}))
	require.NoError(t, handle.Create(&item{1}).Error)
	require.NoError(t, tx.Commit(nil, nil))
	assert.Equal(t, 1, callbackCount)

	assert.ErrorIs(t, handle.Create(&item{2}).Error, sql.ErrTxDone)
	assert.ErrorIs(t, handle.Raw("SELECT 1").Row().Scan(new(int)), sql.ErrTxDone)
	_, err := (*connPool)(tx).StmtContext(t.Context(), nil).ExecContext(t.Context())
	assert.ErrorIs(t, err, sql.ErrTxDone)
	_, err = UnwrapSQLTx(handle)
	assert.ErrorIs(t, err, sql.ErrTxDone)
}

func TestTx_ExpiryRollsBackAndSkipsCallbacks(t *testing.T) {
	f := newFixture(t)
	ctx, cancel := context.WithCancel(t.Context())
	tx, _, handle := f.beginTx(ctx)
	tx.AfterCommit(func() { t.Error("the callback was called") })
	require.NoError(t, handle.Create(&item{1}).Error)
	cancel()
	next, _, _ := f.beginTx(t.Context()) // It waits for the writer lock, which the watcher releases.
	require.NoError(t, next.Rollback())

	err := tx.Commit(nil, nil)
	require.ErrorIs(t, err, context.Canceled)
	require.NotErrorIs(t, err, ErrUnavailable)
	f.requireCommitted()
}

func TestTx_SavepointEndsWithEarlierOne(t *testing.T) {
	f := newFixture(t)
	tx, ctx, handle := f.beginTx(t.Context())
	names := make([]string, 3)
	for i := range names {
		var err error
		names[i], err = tx.SetSavepoint(ctx, nil)
		require.NoError(t, err)
		require.NoError(t, handle.Create(&item{i + 1}).Error)
	}
	require.NoError(t, tx.RollbackToSavepoint(ctx, nil, names[1]))
	var ids []int
	require.NoError(t, handle.Model(&item{}).Pluck("id", &ids).Error)
	require.Equal(t, []int{1}, ids)

	require.ErrorIs(t, tx.ReleaseSavepoint(ctx, nil, names[2]), errSavepointEnded)
	f.requireCommitted()
}

func TestTx_RejectsStatementsAfterHiddenRollback(t *testing.T) {
	f := newFixture(t)
	tx, ctx, handle := f.beginTx(t.Context())
	sqlTx, err := UnwrapSQLTx(handle)
	require.NoError(t, err)
	require.NoError(t, handle.Create(&item{1}).Error)
	_, err = sqlTx.ExecContext(ctx, "INSERT OR ROLLBACK INTO items VALUES (1)")
	require.Error(t, err)

	require.ErrorIs(t, handle.Create(&item{2}).Error, errEndedByServer)
	require.Error(t, tx.Commit(nil, nil))
	f.requireCommitted()
}

func TestJoin_ApplicationCommitsOnlyOutsideSavepoint(t *testing.T) {
	for _, isInSavepoint := range []bool{false, true} {
		f := newFixture(t)
		handle := f.handle.Begin()
		tx, err := f.Join(handle)
		require.NoError(t, err)
		require.False(t, tx.AfterCommit(nil))
		name, err := tx.SetSavepoint(t.Context(), nil)
		require.NoError(t, err)
		require.NoError(t, handle.Create(&item{1}).Error)
		if isInSavepoint {
			require.ErrorIs(t, handle.Commit().Error, errTxControlForbidden)
			require.Error(t, tx.ReleaseSavepoint(t.Context(), nil, name))
			f.requireCommitted()
		} else {
			require.NoError(t, tx.ReleaseSavepoint(t.Context(), nil, name))
			require.NoError(t, handle.Commit().Error)
			f.requireCommitted(1)
		}
	}
}

func TestFindJoinable_FollowsScopeAndPool(t *testing.T) {
	f, other := newFixture(t), newFixture(t)
	_, ctx, handle := f.beginTx(t.Context())
	found, err := f.FindJoinable(ctx)
	require.NoError(t, err)
	assert.Same(t, handle, found)
	for _, outside := range []context.Context{t.Context(), AllowOutside(ctx), LeaveTx(ctx)} {
		found, err = f.FindJoinable(outside)
		require.NoError(t, err)
		assert.Nil(t, found)
	}
	_, err = other.FindJoinable(ctx)
	require.ErrorIs(t, err, ErrOutsideTx)
	_, err = f.FindJoinable(ForbidWrites(t.Context()))
	require.ErrorIs(t, err, ErrOutsideTx)
}
