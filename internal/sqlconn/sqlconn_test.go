package sqlconn_test

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/sqlconn"
)

var insertStatement = dialect.Statement{SQL: "INSERT"}

func openDB(t *testing.T, name string) (*sqlconn.DB, *mockServer) {
	server := newMockServer(name)
	handle, _ := server.open(t)
	db, err := sqlconn.Open(t.Context(), handle)
	require.NoError(t, err)
	server.takeStatements()
	return db, server
}

func TestWrite_SharesAndRestoresTheModifiedSession(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db, server := openDB(t, "mysql")
		for range 2 {
			_, err := db.Write(t.Context(), insertStatement)
			require.NoError(t, err)
		}
		time.Sleep(time.Second)
		assert.Equal(t, []string{db.Dialect.ShortenLockWait, "INSERT", "INSERT", db.Dialect.RestoreLockWait}, server.takeStatements())
		assert.Equal(t, 1, db.Pool.Stats().Idle)
	})
}

func TestWrite_ClosesSessionThatCannotBeRestored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db, server := openDB(t, "mysql")
		server.failOn(db.Dialect.RestoreLockWait, errors.New("Error 1105 (HY000): unknown"))
		_, err := db.Write(t.Context(), insertStatement)
		require.NoError(t, err)
		time.Sleep(time.Second)
		assert.Zero(t, server.add(&server.openCount, 0))
	})
}

func TestWrite_ClosesConnectionToReadOnlyServer(t *testing.T) {
	for _, c := range []struct {
		server       string
		err          error
		storesResult bool
	}{
		{"postgres", postgresError("25006"), false},
		{"postgres", postgresError("25006"), true},
		{"mysql", errors.New("Error 1290 (HY000): read-only"), false},
		{"mariadb", errors.New("Error 1290 (HY000): read-only"), false},
	} {
		db, server := openDB(t, c.server)
		server.failOn("INSERT", c.err)
		_, err := db.Write(t.Context(), dialect.Statement{SQL: "INSERT", StoresResult: c.storesResult})
		require.ErrorIs(t, err, c.err)
		assert.Zero(t, server.add(&server.openCount, 0), c)
	}
}

func TestWrite_ResultOutlivesItsCallerUntilNoCommitWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db, server := openDB(t, "postgres")
		server.setIntercept(func(ctx context.Context, statement string) error {
			if statement == "INSERT" {
				<-ctx.Done()
			}
			return ctx.Err()
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, err := db.Write(ctx, dialect.Statement{SQL: "INSERT", StoresResult: true})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		synctest.Wait()
		assert.Equal(t, 1, db.Pool.Stats().InUse)

		time.Sleep(2 * time.Second)
		assert.Contains(t, server.takeStatements(), db.Dialect.StandbyWaits)
		assert.Zero(t, db.Pool.Stats().InUse)
	})
}

func TestRead_DoesNotRepeatAfterARow(t *testing.T) {
	db, _ := openDB(t, "postgres")
	rowCount := 0
	err := db.Read(t.Context(), func(conn sqlconn.Conn) error {
		return conn.Query(t.Context(), dialect.Statement{SQL: "SELECT 1,2"}, func(*sql.Rows) error {
			rowCount++
			return postgresError("42501")
		})
	})
	require.ErrorIs(t, err, postgresError("42501"))
	assert.Equal(t, 1, rowCount)
}

func TestTransaction_ReleasesItsConnection(t *testing.T) {
	failure := postgresError("XX000")
	for _, c := range []struct {
		failingStatement  string
		expectedSequence  string
		expectedOpenCount int
	}{
		{"none", "BEGIN INSERT COMMIT", 1},
		{"BEGIN", "BEGIN", 1},
		{"INSERT", "BEGIN INSERT ROLLBACK", 1},
		{"COMMIT", "BEGIN INSERT COMMIT", 0}, // The transaction may still be open.
	} {
		t.Run(c.failingStatement, func(t *testing.T) {
			db, server := openDB(t, "postgres")
			server.failOn(c.failingStatement, failure)
			err := db.Transaction(t.Context(), func(conn sqlconn.Conn) error {
				_, err := conn.Exec(t.Context(), insertStatement)
				return err
			})
			assert.Equal(t, c.failingStatement != "none", errors.Is(err, failure))
			assert.Equal(t, c.expectedSequence, strings.Join(server.takeStatements(), " "))
			assert.Equal(t, c.expectedOpenCount, server.add(&server.openCount, 0))
			assert.Zero(t, db.Pool.Stats().InUse)
		})
	}
}

func TestTransaction_RollsBackAfterPanic(t *testing.T) {
	db, server := openDB(t, "sqlite")
	assert.Panics(t, func() { _ = db.Transaction(t.Context(), func(sqlconn.Conn) error { panic("failure") }) })
	_, err := db.Write(t.Context(), insertStatement) // It would block if the writer lock were still held.
	require.NoError(t, err)
	assert.Equal(t, []string{"BEGIN", "ROLLBACK", "INSERT"}, server.takeStatements())
}

type panickingLogger struct{ logger.Interface }

func (panickingLogger) Trace(context.Context, time.Time, func() (string, int64), error) {
	panic("logger failure")
}

func TestExec_SurvivesPanickingLogger(t *testing.T) {
	db, _ := openDB(t, "postgres")
	conn := db.On(db.Pool, dialect.Session{})
	conn.Logger = panickingLogger{}
	result, err := conn.Exec(t.Context(), insertStatement)
	require.NoError(t, err)
	assert.NotNil(t, result)
}

func TestClassify_ClosedPoolIsPermanent(t *testing.T) {
	db, _ := openDB(t, "mysql")
	require.NoError(t, db.Pool.Close())
	_, err := db.Write(t.Context(), insertStatement)
	assert.True(t, sqlconn.IsPoolClosed(err))
	assert.Equal(t, dialect.Permanent, db.Classify(err))
}
