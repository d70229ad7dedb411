package dialect_test

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/automigrate"
	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/model"
)

var update = flag.Bool("update", false, "rewrite the golden files and the schema scripts")

func golden(t *testing.T, path, got string) {
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(got), 0o600))
	}
	want, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, string(want), got, "run go test ./dialect -update")
}

func TestTheSchemaScriptsAreWhatRunDoes(t *testing.T) {
	for name, collation := range map[string]string{
		"mysql": "utf8mb4_bin", "postgres": `"C"`, "sqlite": "BINARY", "sqlserver": "Latin1_General_100_BIN2",
	} {
		script, err := automigrate.SQL(name, nil)
		require.NoError(t, err)
		assert.Regexp(t, "idempotency_key. .* COLLATE "+collation, script)
		golden(t, "../schema/"+name+".sql", script)
	}
}

func TestStatementsArePinned(t *testing.T) {
	records := []*model.Record{
		{ID: model.ID{1}, Key: "k'", State: model.Done, Owner: model.Token{2}, Attempt: 1, Version: model.Format1, ExpiresAt: model.Never},
		{ID: model.ID{3}, Key: "é", Scope: "s", State: model.Running, PayloadHash: []byte{4}, Result: []byte{5}, LeaseUntil: 30, ExpiresAt: 90},
	}
	ids := []model.ID{{1}, {3}}
	for _, name := range []string{"mysql", "mariadb", "tidb", "vitess", "postgres", "citus", "cockroachdb", "yugabytedb", "sqlite", "sqlserver"} {
		d, err := dialect.For(name)
		require.NoError(t, err)
		table, err := d.Table("app.keys")
		require.NoError(t, err)
		var text strings.Builder
		add := func(title string, statements ...string) {
			fmt.Fprintf(&text, "-- %s\n%s;\n\n", title, strings.TrimSuffix(strings.Join(statements, ";\n"), ";"))
		}
		add("create", table.Create()...)
		add("mend", append(table.AlterColumn(table.Columns[1]), table.AddPrimaryKey(), table.CreateIndex())...)
		add("catalog", table.Catalog().SQL)
		if s, ok := table.Locate(); ok {
			add("locate", s.SQL)
		}
		shared, own, borrowed := dialect.Session{}, dialect.Session{InTx: true, CanPrepare: true}, dialect.Session{InTx: true, Borrowed: true}
		changes := []model.Change{
			{Expect: model.Expect{Owner: model.Token{2}, State: model.Running, Lapsed: true}, Next: records[1]},
			{Expect: model.Expect{State: model.Done}, Next: records[0]},
		}
		add("put", table.Put(records, shared).SQL)
		add("put, one", table.Put(records[:1], shared).SQL)
		add("add", table.Add(records, shared).SQL)
		add("add, in a transaction", table.Add(records[1:], own).SQL)
		add("add, in the application's transaction", table.Add(records[1:], borrowed).SQL)
		add("get", table.Get(ids, shared, false).SQL)
		add("get, after a write in a transaction", table.Get(ids[:1], own, true).SQL)
		if table.MaxChanges() > 1 {
			add("swap", table.Swap(changes, shared).SQL)
		}
		add("swap, one", table.Swap(changes[:1], shared).SQL)
		if table.CanPipeline {
			add("swap, before a pipelined commit", table.SwapOrFail(changes[0]).SQL)
		}
		add("scan", table.Page(dialect.Selection{OnlyRunning: true}, records[0], 10, shared).SQL,
			table.Page(dialect.Selection{MinExpiry: 5, MaxExpiry: 9}, records[1], 10, shared).SQL)
		add("scan of scopes", table.Unordered(dialect.Selection{ScopePrefix: "é\x1f", ScopeNames: []string{"a", "b"}}, 10, shared).SQL)
		add("now", table.Now().SQL)
		add("savepoint", table.Savepoint+"s", table.RollbackTo+"s")
		table.InTransaction(nil, func(query string) error {
			add("is the transaction open?", query)
			return nil
		})
		if s, ok := table.DeleteExpired(ids); ok {
			add("purge", table.Expired(10).SQL, s.SQL)
		} else {
			add("purge", table.Expired(10).SQL, table.LockExpired(ids).SQL, table.Delete(ids).SQL)
		}
		assert.NotContains(t, text.String(), "IGNORE")
		golden(t, "testdata/"+name+".sql", regexp.MustCompile(`LAST_INSERT_ID\(\d\d+\)`).ReplaceAllString(text.String(), "LAST_INSERT_ID(random)"))
	}
}

func TestTableNamesStayNames(t *testing.T) {
	for _, name := range []string{"a.b.c", "keys; DROP TABLE x", "a`b", `a"b`, "a?", ".a", "a.", strings.Repeat("k", 64)} {
		_, err := automigrate.SQL("mysql", &automigrate.Options{Table: name})
		require.ErrorContains(t, err, "table name")
	}
}
