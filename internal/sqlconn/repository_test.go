package sqlconn_test

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/automigrate"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// These tests check what the callers of this package observe.

func newRecords(outcome model.Outcome) []*model.Record {
	return []*model.Record{{ID: model.ID{1}, State: model.Done, Owner: model.Token{1}, Outcome: outcome}}
}

func TestRepository_ConnectFailureIsTransient(t *testing.T) {
	for _, c := range []struct {
		server string
		err    error
	}{
		{"postgres", postgresError("55000")},
		{"postgres", postgresError("28P01")},
		{"mysql", errors.New("Error 3032 (HY000): The server is currently in offline mode")},
		{"mariadb", errors.New("Error 1045 (28000): Access denied")},
		{"sqlserver", sqlserverError(4063)},
		{"sqlserver", sqlserverError(18456)},
		{"sqlserver", sqlserverError(18487)},
	} {
		t.Run(fmt.Sprint(c.server, " ", c.err), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := newMockServer(c.server)
				db, pool := server.open(t)
				repo, err := repository.New(t.Context(), db, nil)
				require.NoError(t, err)
				pool.SetMaxIdleConns(0)
				server.failOn("CONNECT", c.err)

				_, reserveErr := repo.Put(t.Context(), newRecords(model.NoOutcome))
				_, completeErr := repo.Put(t.Context(), newRecords(model.Value))
				_, getErr := repo.Get(t.Context(), []model.ID{{1}})
				_, beginErr := repo.Begin(t.Context(), repository.TxOptions{})
				for _, err := range []error{reserveErr, completeErr, getErr, beginErr} {
					assert.ErrorIs(t, err, repository.ErrUnavailable)
					assert.ErrorIs(t, err, c.err)
				}
			})
		})
	}
}

func TestRepository_PreparedStatementsAreBoundedPerPool(t *testing.T) {
	for _, tableCount := range []int{1, 200} {
		t.Run(fmt.Sprint(tableCount, " tables"), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := newMockServer("mariadb")
				db, pool := server.open(t)
				pool.SetMaxOpenConns(1)
				repos := make([]*repository.GORM, 200)
				for i := range repos {
					repo, err := repository.New(t.Context(), db, &repository.Options{Table: fmt.Sprint("keys", i%tableCount)})
					require.NoError(t, err)
					_, err = repo.Get(t.Context(), []model.ID{{1}})
					require.NoError(t, err)
					repos[i] = repo
				}
				synctest.Wait()
				assert.Equal(t, min(tableCount, 48), server.add(&server.preparedCount, 0))
				runtime.KeepAlive(repos)
			})
		})
	}
}

func TestRepository_StatementsNameTheSchemaFoundAtStartUp(t *testing.T) {
	for _, c := range []struct{ server, table, expected string }{
		{"postgres", "keys", `"app"."keys"`},
		{"mysql", "keys", "`app`.`keys`"},
		{"mysql", "other.keys", "`other`.`keys`"},
		{"sqlserver", "keys", "[shop].[app].[keys]"},
	} {
		server := newMockServer(c.server)
		db, _ := server.open(t)
		repo, err := repository.New(t.Context(), db, &repository.Options{Table: c.table})
		require.NoError(t, err)
		server.takeStatements()
		_, err = repo.Get(t.Context(), []model.ID{{1}, {2}})
		require.NoError(t, err)
		assert.Contains(t, server.takeStatements()[0], " FROM "+c.expected+" ")
	}
}

// The mock reports one affected row, but stores nothing.
func TestRepository_RowCountIsTrustedOnlyOnAnIdentifiedServer(t *testing.T) {
	for _, c := range []struct {
		version   string
		isTrusted bool
	}{
		{postgresVersion, true},
		{"PostgreSQL 12.12 (Greenplum Database 7.1.0) on x86_64-pc-linux-gnu, compiled by gcc 8.5.0, 64-bit compiled on Jan 19 2024", false},
	} {
		server := newMockServer("postgres")
		server.settings = [][]driver.Value{{"version", c.version}}
		db, _ := server.open(t)
		repo, err := repository.New(t.Context(), db, nil)
		require.NoError(t, err)
		_, err = repo.Put(t.Context(), newRecords(model.NoOutcome))
		if c.isTrusted {
			require.NoError(t, err)
		} else {
			require.ErrorContains(t, err, "cannot be read back")
		}
	}
}

func TestVerify_RetriesLockTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, timeoutCount := newMockServer("sqlserver"), 0
		db, _ := server.open(t)
		server.setIntercept(func(_ context.Context, statement string) error {
			if strings.Contains(statement, "sys.columns") && timeoutCount < 50 {
				timeoutCount++
				return sqlserverError(1222)
			}
			return nil
		})
		require.NoError(t, automigrate.Verify(t.Context(), db, nil))
		assert.Equal(t, 50, timeoutCount)
	})
}

func TestStore_RejectsDoTxAndFlowsWithoutAtomicCommits(t *testing.T) {
	server := newMockServer("mysql")
	server.settings = [][]driver.Value{{"version", "8.4.6-Vitess"}}
	db, _ := server.open(t)
	s, err := idempotency.Open(t.Context(), db, nil)
	require.NoError(t, err)

	flow := idempotency.NewFlow[int, int]("checkout", nil)
	_, txErr := idempotency.DoTx[int](t.Context(), s, idempotency.Request{Key: "k"}, nil)
	_, doErr := flow.Do(t.Context(), s, "k", 0)
	_, startErr := flow.Start(t.Context(), s, "k", 0)
	for _, err := range []error{txErr, doErr, startErr, s.Recover(t.Context(), flow)} {
		assert.ErrorContains(t, err, "set transaction_mode to TWOPC")
	}
}
