package sqlconn_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/gorm/utils/tests"

	"github.com/idempotency/idempotency/model"
)

const postgresVersion = "PostgreSQL 18.6 on x86_64-pc-linux-gnu, compiled by gcc 15.2.0, 64-bit"

// mockServer is a database/sql driver that answers the start-up queries, and records everything.
type mockServer struct {
	dialector string
	settings  [][]driver.Value

	mu sync.Mutex
	// intercept is called with each statement, and with CONNECT, BEGIN, COMMIT and ROLLBACK.
	// Its error fails that operation.
	intercept     func(ctx context.Context, statement string) error
	statements    []string
	openCount     int
	preparedCount int
}

func newMockServer(name string) *mockServer {
	m := &mockServer{dialector: name}
	switch name {
	case "mysql":
		m.settings = [][]driver.Value{{"version", "8.4.0"}, {"innodb_version", "8.4.0"}}
	case "mariadb":
		m.dialector, m.settings = "mysql", [][]driver.Value{{"version", "11.8.2-MariaDB"}}
	case "postgres":
		m.settings = [][]driver.Value{{"version", postgresVersion}}
	}
	return m
}

// open returns a handle on a new pool.
func (m *mockServer) open(t *testing.T) (*gorm.DB, *sql.DB) {
	pool := sql.OpenDB(m)
	t.Cleanup(func() { pool.Close() })
	db, err := gorm.Open(mockDialector{name: m.dialector}, &gorm.Config{ConnPool: pool, Logger: logger.Discard})
	require.NoError(t, err)
	return db, pool
}

func (m *mockServer) setIntercept(intercept func(ctx context.Context, statement string) error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.intercept = intercept
}

// failOn makes every statement that contains part fail with err.
func (m *mockServer) failOn(part string, err error) {
	m.setIntercept(func(_ context.Context, statement string) error {
		if strings.Contains(statement, part) {
			return err
		}
		return nil
	})
}

// takeStatements returns the recorded statements, and clears them.
func (m *mockServer) takeStatements() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	statements := m.statements
	m.statements = nil
	return statements
}

func (m *mockServer) add(counter *int, delta int) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	*counter += delta
	return *counter
}

func (m *mockServer) receive(ctx context.Context, statement string) error {
	m.mu.Lock()
	m.statements = append(m.statements, statement)
	intercept := m.intercept
	m.mu.Unlock()
	if intercept == nil {
		return nil
	}
	return intercept(ctx, statement)
}

func (m *mockServer) selectRows(query string) [][]driver.Value {
	containsAny := func(parts ...string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(query, part) })
	}
	switch {
	case containsAny("SHOW SESSION VARIABLES", "version()", "sys.databases"):
		return m.settings
	case containsAny("information_schema", "pg_attribute", "sys.columns"):
		var rows [][]driver.Value
		for _, c := range model.Columns(m.dialector) {
			rows = append(rows, []driver.Value{c.Name, c.Type, c.Collation, true, c.Name == "key_hash", false, true, true})
		}
		return rows
	case containsAny("DATABASE()", "pg_namespace"):
		return [][]driver.Value{{nil, "app"}}
	case containsAny("DB_NAME()"):
		return [][]driver.Value{{"shop", "app"}}
	case containsAny("VITESS_SHARDS"):
		return [][]driver.Value{{"shop/-80"}, {"shop/80-"}}
	case containsAny("@@transaction_mode"):
		return [][]driver.Value{{"transaction_mode", "MULTI"}}
	case query == "SELECT 1,2":
		return [][]driver.Value{{1}, {2}}
	}
	return nil
}

func (m *mockServer) Driver() driver.Driver { return nil }

func (m *mockServer) Connect(ctx context.Context) (driver.Conn, error) {
	if err := m.receive(ctx, "CONNECT"); err != nil {
		return nil, err
	}
	m.add(&m.openCount, 1)
	return mockConn{m}, nil
}

type mockConn struct{ *mockServer }

func (c mockConn) Close() error {
	c.add(&c.openCount, -1)
	return nil
}

func (c mockConn) Begin() (driver.Tx, error) { return c, c.receive(context.Background(), "BEGIN") }
func (c mockConn) Commit() error             { return c.receive(context.Background(), "COMMIT") }
func (c mockConn) Rollback() error           { return c.receive(context.Background(), "ROLLBACK") }

func (c mockConn) Prepare(query string) (driver.Stmt, error) {
	c.add(&c.preparedCount, 1)
	return mockStmt{c, query}, nil
}

func (c mockConn) ExecContext(ctx context.Context, query string, _ []driver.NamedValue) (driver.Result, error) {
	return driver.RowsAffected(1), c.receive(ctx, query)
}

func (c mockConn) QueryContext(ctx context.Context, query string, _ []driver.NamedValue) (driver.Rows, error) {
	rows := &mockRows{rows: c.selectRows(query)}
	if len(rows.rows) > 0 {
		rows.columns = make([]string, len(rows.rows[0]))
	}
	return rows, c.receive(ctx, query)
}

type mockStmt struct {
	conn  mockConn
	query string
}

func (s mockStmt) NumInput() int { return -1 }

func (s mockStmt) Close() error {
	s.conn.add(&s.conn.preparedCount, -1)
	return nil
}

func (s mockStmt) Exec([]driver.Value) (driver.Result, error) {
	return s.conn.ExecContext(context.Background(), s.query, nil)
}

func (s mockStmt) Query([]driver.Value) (driver.Rows, error) {
	return s.conn.QueryContext(context.Background(), s.query, nil)
}

type mockRows struct {
	columns []string
	rows    [][]driver.Value
}

func (r *mockRows) Close() error      { return nil }
func (r *mockRows) Columns() []string { return r.columns }

func (r *mockRows) Next(destination []driver.Value) error {
	if len(r.rows) == 0 {
		return io.EOF
	}
	copy(destination, r.rows[0])
	r.rows = r.rows[1:]
	return nil
}

type mockDialector struct {
	tests.DummyDialector
	name string
}

func (d mockDialector) Name() string { return d.name }

type postgresError string

func (e postgresError) Error() string    { return "SQLSTATE " + string(e) }
func (e postgresError) SQLState() string { return string(e) }

type sqlserverError int32

func (e sqlserverError) Error() string         { return fmt.Sprint("mssql: error ", int32(e)) }
func (e sqlserverError) SQLErrorNumber() int32 { return int32(e) }
