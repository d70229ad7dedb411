package dialect

import (
	"database/sql/driver"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/model"
)

func detectTable(t *testing.T, name string, query SettingsQuery) *Table {
	d, err := Detect(name, query)
	require.NoError(t, err)
	table, err := d.Table("")
	require.NoError(t, err)
	return table
}

func TestDetect_SelectsEngineAndTrustsOnlyTestedRowCounts(t *testing.T) {
	const build = " on x86_64-pc-linux-gnu, compiled by gcc (Debian 14.2.0-19) 14.2.0, 64-bit"
	for _, c := range []struct {
		dialector, engine string
		settings          Settings
		countsRows        bool
	}{
		{"postgres", "postgres", Settings{"version": "PostgreSQL 18.6 (Debian 18.6-1.pgdg13+1)" + build}, true},
		{"postgres", "postgres", Settings{"version": "PostgreSQL 19beta1" + build}, true},
		{"postgres", "postgres", Settings{"version": "PostgreSQL 16.1, compiled by Visual C++ build 1937, 64-bit"}, true},
		{"postgres", "postgres", Settings{"version": "PostgreSQL 8.0.2 on i686-pc-linux-gnu, compiled by GCC 3.4.2, Redshift 1.0"}, false},
		{"postgres", "postgres", nil, false},
		{"postgres", "citus", Settings{"version": "PostgreSQL 18.6" + build, "citus.version": "15.0.0"}, true},
		{"postgres", "yugabytedb", Settings{"version": "PostgreSQL 15.2-YB-2.25.0.0-b0" + build}, false},
		{"postgres", "cockroachdb", Settings{"version": "CockroachDB CCL v25.2.0 (x86_64-pc-linux-gnu)"}, false},
		{"mysql", "mysql", Settings{"version": "8.0.36-0ubuntu0.22.04.1", "innodb_version": "8.0.36"}, true},
		{"mysql", "mysql", Settings{"version": "8.4.3-3", "innodb_version": "8.4.3-3"}, true},
		{"mysql", "mysql", Settings{"version": "5.7.25-OceanBase-v4.2.1", "innodb_version": "5.7.38"}, false},
		{"mysql", "mysql", nil, false},
		{"mysql", "mariadb", Settings{"version": "11.8.2-MariaDB-log"}, true},
		{"mysql", "tidb", Settings{"version": "8.0.11-TiDB-v8.5.8", "innodb_version": "5.6.25"}, false},
		{"mysql", "vitess", Settings{"version": "8.4.6-Vitess", "innodb_version": "8.4.6"}, false},
	} {
		t.Run(c.engine+" "+c.settings["version"], func(t *testing.T) {
			table := detectTable(t, c.dialector, func(sql string) (Settings, error) {
				if sql == "SHOW VITESS_SHARDS" {
					return nil, nil
				}
				return c.settings, nil
			})
			expected, ids := tableFor(t, c.engine), []model.ID{{1}, {2}}
			purge := func(table *Table) string {
				s, _ := table.DeleteExpired(ids)
				return s.SQL + table.LockExpired(ids).SQL + table.Create()[0]
			}
			assert.Equal(t, purge(expected), purge(table))
			swap := table.Swap([]model.Change{{Next: &model.Record{}}}, Session{})
			assert.Equal(t, c.countsRows, swap.WroteAll(driver.RowsAffected(1)))
		})
	}
}

func TestDetect_VitessRejectsNonAtomicTransactions(t *testing.T) {
	sharded := Settings{"shop/-80": "", "shop/80-": ""}
	for _, c := range []struct {
		shards          Settings
		mode            string
		isRejected      bool
		expectedMaxRows int
	}{
		{Settings{"shop/0": ""}, "MULTI", false, 256},
		{sharded, "MULTI", true, 256},
		{sharded, "TWOPC", false, 256},
		{sharded, "SINGLE", false, 1},
	} {
		table := detectTable(t, "mysql", func(sql string) (Settings, error) {
			if sql == "SHOW VITESS_SHARDS" {
				return c.shards, nil
			}
			return Settings{"version": "8.4.6-Vitess", "transaction_mode": c.mode}, nil
		})
		assert.Equal(t, c.isRejected, table.TxError != nil, c)
		assert.Equal(t, c.expectedMaxRows, table.MaxRows, c)
	}
}

func TestClassify_TiDB(t *testing.T) {
	for _, c := range []struct {
		message  string
		expected Failure
	}{
		{"Error 9002 (HY000): TiKV server timeout", Disconnected},
		{"Error 9005 (HY000): Region is unavailable", Disconnected},
		{"Error 9007 (HY000): Write conflict", Rejected},
		{"Error 1205 (HY000): Lock wait timeout exceeded", Locked},
		{"Error 1105 (HY000): lock wait timeout", Locked},
		{"Error 1105 (HY000): pessimistic lock retry limit reached", Rejected},
		{"Error 1105 (HY000): unknown error", Permanent},
	} {
		assert.Equal(t, c.expected, tableFor(t, "tidb").Classify(errors.New(c.message)), c.message)
	}
}

func TestClassify_CitusWorkerFailureIsTransient(t *testing.T) {
	classify := tableFor(t, "citus").Classify
	assert.Equal(t, Disconnected, classify(fmt.Errorf("server closed the connection unexpectedly: %w", postgresError("XX000"))))
	assert.Equal(t, Permanent, classify(postgresError("XX000")))
}

func TestCitus_TextStaysInsideItsLiteral(t *testing.T) {
	table := tableFor(t, "citus")
	s := table.Put([]*model.Record{{Key: `secret\';é😀 E'$1`, Result: []byte("secret")}}, Session{})
	assert.Empty(t, s.Args)
	assert.Contains(t, s.SQL, `E'secret\U0000005c\U00000027;\U000000e9\U0001f600 E\U00000027$1'`)
	for _, value := range []string{"secret", "736563726574"} {
		assert.Contains(t, s.SQL, value)
		assert.NotContains(t, table.WithoutValues(s.SQL), value)
	}
}

func TestSQLServer_KeepsSnapshotIsolationInTransaction(t *testing.T) {
	table := tableFor(t, "sqlserver")
	condition, _, found := strings.Cut(table.Put([]*model.Record{{}}, Session{InTx: true}).SQL, "SET TRANSACTION ISOLATION LEVEL")
	require.True(t, found)
	assert.Regexp(t, `^IF \(SELECT transaction_isolation_level .*\)<>5 $`, condition)
}
