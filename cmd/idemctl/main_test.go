package main

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
)

// runCommand runs the tool, requires its exit code, and returns all that it printed.
func runCommand(t *testing.T, code int, args ...string) string {
	t.Helper()
	var out strings.Builder
	require.Equal(t, code, runTool(t.Context(), args, strings.NewReader(""), &out, &out), out.String())
	return out.String()
}

func openDatabase(t *testing.T) *gorm.DB {
	url := "sqlite:" + filepath.Join(t.TempDir(), "keys.db")
	t.Setenv("IDEMPOTENCY_URL", url)
	b, err := backend.Open(url)
	require.NoError(t, err)
	t.Cleanup(func() { b.Close() })
	return b.DB
}

func TestSchemaCommands(t *testing.T) {
	openDatabase(t)
	script, err := os.ReadFile("../../schema/sqlite.sql")
	require.NoError(t, err)
	assert.Equal(t, string(script), runCommand(t, 0, "sql", "sqlite"))
	assert.Contains(t, runCommand(t, 1, "sql", "oracle"), "unsupported")
	assert.Contains(t, runCommand(t, 1, "verify"), string(script))
	assert.Contains(t, runCommand(t, 1, "verify", "--json"), `{"ok":false,"problems":[{"what":"the table does not exist"`)
	assert.Contains(t, runCommand(t, 1, "stats"), "idemctl migrate")
	assert.Equal(t, "ok\n", runCommand(t, 0, "migrate"))
	assert.JSONEq(t, `{"ok":true}`, runCommand(t, 0, "verify", "--json"))
}

func TestKeyCommands(t *testing.T) {
	const hostile = "a\x1b[2J\n\u009b\u202e\x7f"
	store, err := idempotency.Open(t.Context(), openDatabase(t), nil)
	require.NoError(t, err)
	do := func(s *idempotency.Store, r idempotency.Request, err error) (idempotency.Result[string], error) {
		return idempotency.Do(t.Context(), s, r, func(context.Context) (string, error) { return "private", err })
	}
	_, _ = do(store, idempotency.Request{Key: "paid"}, nil)
	_, _ = do(store, idempotency.Request{Key: "brief", TTL: 1}, nil)
	_, _ = do(store, idempotency.Request{Key: "lost"}, context.Canceled)
	_, _ = do(store.Scope("a").Scope("b"), idempotency.Request{Key: hostile}, context.Canceled)
	time.Sleep(5 * time.Millisecond)

	assert.NotContains(t, runCommand(t, 0, "show", "paid")+runCommand(t, 0, "show", "paid", "--json"), "private")
	assert.Regexp(t, `(?s)STATUS +done.*EXPIRES +never.*RESULT +"private"`, runCommand(t, 0, "show", "paid", "--result"))
	assert.Contains(t, runCommand(t, 1, "show", hostile), `no record: "a\x1b[2J`)

	table, lines := runCommand(t, 0, "list"), runCommand(t, 0, "list", "--scope", "a", "--json")
	assert.Len(t, strings.Split(strings.TrimSpace(table), "\n"), 3)
	assert.False(t, strings.ContainsAny(table+lines, "\x1b\u009b\u202e\x7f"))
	var listed recordView
	require.NoError(t, json.Unmarshal([]byte(lines), &listed))
	assert.Equal(t, []string{"a", "b", hostile}, append(listed.Scopes, listed.Key))
	assert.Contains(t, runCommand(t, 1, "list", "--status", "stuck"), "stuck")

	runCommand(t, 1, "resolve", "lost")
	runCommand(t, 1, "resolve", "lost", "--free=false")
	runCommand(t, 0, "resolve", "lost", "--done", "--result", `"by hand"`)
	got, err := do(store, idempotency.Request{Key: "lost"}, nil)
	require.NoError(t, err)
	assert.Equal(t, "by hand", got.Value)
	runCommand(t, 0, "resolve", hostile, "--scope", "a", "--scope", "b", "--free")

	assert.JSONEq(t, `{"running":0,"abandoned":0,"done":2,"released":1,"expired":1}`, runCommand(t, 0, "stats", "--json"))
	assert.Equal(t, "deleted  1\n", runCommand(t, 0, "purge"))
}

func TestImport(t *testing.T) {
	require.NoError(t, openDatabase(t).Exec(`CREATE TABLE IdempotencyKey (IdempotencyKey text, CreatedAt text);
		INSERT INTO IdempotencyKey VALUES ('old','2025-01-01T10:00:00.0000000+00:00'),('bad'||char(27),'soon')`).Error)
	assert.Contains(t, runCommand(t, 1, "migrate", "--table", "IdempotencyKey"), "idemctl import")
	runCommand(t, 0, "migrate")
	assert.Regexp(t, `(?s)imported +1.*rejected +1\n"bad\\x1b": the time "soon"`, runCommand(t, 1, "import", "--scope", "s"))
	assert.Contains(t, runCommand(t, 0, "show", "old", "--scope", "s"), "2025-01-01T10:00:00Z")
}

func TestNoPasswordIsPrinted(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	go func() { // This server hangs up on every client.
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			conn.Close()
		}
	}()
	host := listener.Addr().String()
	for _, scheme := range []string{"mysql", "postgres", "sqlserver", "redis", "redis+cluster", "oracle"} {
		for _, rest := range []string{"u:s3cret@" + host + "/0", "u:s3cret%zz@" + host, "u:s3cret/x@" + host, "u:s3cret@" + host + "/0?timeout=x&sslmode=x"} {
			url := scheme + "://" + rest
			t.Setenv("IDEMPOTENCY_URL", url)
			assert.NotContains(t, runCommand(t, 1, "verify")+runCommand(t, 1, url)+runCommand(t, 1, "stats", url)+runCommand(t, 0, "--help"), "s3cret")
		}
	}
}
