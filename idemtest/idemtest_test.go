package idemtest_test

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency/automigrate"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/repository"
	"github.com/idempotency/idempotency/repository/memrepo"
)

func TestMemory(t *testing.T) {
	t.Parallel()
	idemtest.Run(t, func(_ *testing.T, clock func() time.Time) [2]idemtest.Instance {
		repo := memrepo.New(&memrepo.Options{Clock: clock})
		return [2]idemtest.Instance{{Repository: repo}, {Repository: repo}}
	})
}

func TestSQLite(t *testing.T) {
	t.Parallel()
	idemtest.Run(t, func(t *testing.T, clock func() time.Time) (instances [2]idemtest.Instance) {
		path := filepath.Join(t.TempDir(), "keys.db")
		for i := range instances {
			db, err := gorm.Open(sqlite.Open(path), &gorm.Config{Logger: logger.Discard})
			require.NoError(t, err)
			pool, err := db.DB()
			require.NoError(t, err)
			t.Cleanup(func() { pool.Close() })
			require.NoError(t, automigrate.Run(t.Context(), db, nil))
			repo, err := repository.New(t.Context(), db, &repository.Options{Clock: clock})
			require.NoError(t, err)
			instances[i] = idemtest.Instance{Repository: repo, DB: db}
		}
		return instances
	})
}
