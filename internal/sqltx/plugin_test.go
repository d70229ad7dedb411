package sqltx

import (
	"context"
	"database/sql"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
)

var writes = []struct {
	name string
	run  func(db *gorm.DB) error
}{
	{"Create", func(db *gorm.DB) error { return db.Create(&item{}).Error }},
	{"Save", func(db *gorm.DB) error { return db.Save(&item{100}).Error }},
	{"Update", func(db *gorm.DB) error { return db.Model(&item{100}).Update("id", 100).Error }},
	{"Delete", func(db *gorm.DB) error { return db.Delete(&item{100}).Error }},
	{"Exec", func(db *gorm.DB) error { return db.Exec("DELETE FROM items").Error }},
	{"generics", func(db *gorm.DB) error { return gorm.G[item](db).Create(db.Statement.Context, &item{}) }},
	{"Raw with Scan", func(db *gorm.DB) error { return db.Raw(insertReturning).Scan(new(int)).Error }},
	{"Raw with Find", func(db *gorm.DB) error { return db.Raw(insertReturning).Find(&item{}).Error }},
	{"Raw with Row", func(db *gorm.DB) error { return db.Raw(insertReturning).Row().Scan(new(int)) }},
	{"prepared session", func(db *gorm.DB) error { return db.Session(&gorm.Session{PrepareStmt: true}).Create(&item{}).Error }},
	{"Transaction", func(db *gorm.DB) error {
		return db.Transaction(func(tx *gorm.DB) error { return tx.Create(&item{}).Error })
	}},
}

const insertReturning = "INSERT INTO items DEFAULT VALUES RETURNING id"

func TestPlugin_AllowsWritesByScope(t *testing.T) {
	for _, write := range writes {
		t.Run(write.name, func(t *testing.T) {
			f := newFixture(t)
			tx, ctx, handle := f.beginTx(t.Context())
			assert.NoError(t, write.run(handle))
			assert.NoError(t, write.run(handle.WithContext(AllowOutside(ctx))))
			assert.ErrorIs(t, write.run(f.handle.WithContext(ctx)), errWriteOutsideTx)
			assert.ErrorIs(t, write.run(handle.WithContext(LeaveTx(ctx))), errWriteInEnclosingTx)
			require.NoError(t, tx.Rollback())

			flowCtx := ForbidWrites(t.Context())
			assert.ErrorIs(t, write.run(f.handle.WithContext(flowCtx)), errWriteBetweenSteps)
			assert.ErrorIs(t, write.run(f.handle.WithContext(context.WithoutCancel(ctx))), errWriteOutsideTx, "fn has returned")
			f.requireCommitted()
			for _, allowed := range []context.Context{t.Context(), AllowOutside(ctx), LeaveTx(ctx), AllowOutside(flowCtx), LeaveTx(flowCtx)} {
				assert.NoError(t, write.run(f.handle.WithContext(allowed)))
			}
		})
	}
}

func TestPlugin_IgnoresReadsAndDryRuns(t *testing.T) {
	db := newFixture(t).handle.WithContext(ForbidWrites(t.Context()))
	assert.NoError(t, db.Find(&[]item{}).Error)
	assert.NoError(t, db.Raw("SELECT count(*) FROM items").Row().Scan(new(int)))
	assert.Contains(t, db.ToSQL(func(db *gorm.DB) *gorm.DB { return db.Create(&item{1}) }), "INSERT")
}

// fieldWrapper keeps its pool in an unexported field.
type fieldWrapper struct {
	unusedPool
	pool gorm.ConnPool
}

type unusedPool struct{ gorm.ConnPool }

// closureWrapper keeps its pool where reflection cannot reach it.
type closureWrapper struct {
	unusedPool
	getPool func() gorm.ConnPool
}

func (w closureWrapper) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	return w.getPool().PrepareContext(ctx, query)
}

func TestContainsConnPool_SeesThroughWrappers(t *testing.T) {
	f := newFixture(t)
	tx, _, handle := f.beginTx(t.Context())
	own, sqlTx := handle.Statement.ConnPool, tx.sqlTx.Load()
	otherTx := f.handle.Begin()
	defer otherTx.Rollback()
	for index, test := range []struct {
		pool     gorm.ConnPool
		expected bool
	}{
		{sqlTx, true},
		{&unusedPool{&unusedPool{own}}, true},
		{&unusedPool{&gorm.PreparedStmtTX{Tx: sqlTx}}, true},
		{fieldWrapper{pool: own}, true},
		{closureWrapper{getPool: func() gorm.ConnPool { return own }}, true},
		{closureWrapper{getPool: func() gorm.ConnPool { return f.db.Pool }}, false},
		{&unusedPool{f.db.Pool}, false},
		{&unusedPool{otherTx.Statement.ConnPool}, false},
	} {
		assert.Equal(t, test.expected, tx.containsConnPool(test.pool), "pool %d", index)
	}
}

// BenchmarkPlugin measures a write outside the store. DryRun would skip the check, so it runs on
// a database in memory.
func BenchmarkPlugin(b *testing.B) {
	for _, isRegistered := range []bool{false, true} {
		b.Run(fmt.Sprint("registered=", isRegistered), func(b *testing.B) {
			db, err := gorm.Open(sqlite.Open(":memory:"), &gorm.Config{Logger: logger.Discard})
			require.NoError(b, err)
			require.NoError(b, db.Migrator().CreateTable(&item{}))
			if isRegistered {
				require.NoError(b, registerPlugin(db))
			}
			db = db.WithContext(newRequestContext())
			for b.Loop() {
				if err := db.Exec("DELETE FROM items WHERE id=1").Error; err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// BenchmarkCheckWrite measures the callback alone, for a write outside the store.
func BenchmarkCheckWrite(b *testing.B) {
	db := &gorm.DB{Config: &gorm.Config{}, Statement: &gorm.Statement{Context: newRequestContext()}}
	for b.Loop() {
		checkWrite(db)
	}
}

// newRequestContext returns a context with ten values.
func newRequestContext() context.Context {
	type key int
	ctx := context.Background()
	for i := range key(10) {
		ctx = context.WithValue(ctx, i, i) //nolint:fatcontext // The depth is the point.
	}
	return ctx
}
