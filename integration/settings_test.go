package integration

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	glebarez "github.com/glebarez/sqlite"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/gorm/schema"
	"gorm.io/plugin/dbresolver"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/automigrate"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/repository"
)

// The whole suite again, under the settings that break a plain upsert.
func TestConformanceUnderOtherSettings(t *testing.T) {
	t.Parallel()
	for _, c := range [][2]string{
		{"mysql", "clientFoundRows=true&charset=latin1&parseTime=false&loc=Asia/Tokyo&time_zone='-08:00'&sql_mode='ANSI,NO_BACKSLASH_ESCAPES'"},
		{"mysql", "charset=utf8&interpolateParams=true&transaction_isolation='READ-UNCOMMITTED'"},
		{"mariadb", "sql_mode='ORACLE,EMPTY_STRING_IS_NULL'&clientFoundRows=true&innodb_snapshot_isolation=ON&charset=latin1"},
		{"postgres", "default_transaction_isolation=serializable&timezone=Asia/Tokyo"},
		{"sqlite", "_journal_mode=WAL&_txlock=immediate&_busy_timeout=1000"},
	} {
		t.Run(c[0], func(t *testing.T) {
			t.Parallel()
			idemtest.Run(t, setup(c[0], c[1]))
		})
	}
	t.Run("sqlite without cgo", func(t *testing.T) {
		t.Parallel()
		idemtest.Run(t, func(t *testing.T, clock func() time.Time) (instances [2]idemtest.Instance) {
			p := testdb.New(t, "sqlite")
			for i := range instances {
				db, err := gorm.Open(glebarez.Open(strings.TrimPrefix(p.URL, "sqlite:")), &gorm.Config{Logger: logger.Discard})
				require.NoError(t, err)
				b := &backend.Backend{DB: db}
				t.Cleanup(func() { b.Close() })
				instances[i] = idemtest.Instance{Repository: p.Repository(t, b, clock), DB: db}
			}
			return instances
		})
	})
}

func reserve(t *testing.T, s *idempotency.Store, key string) bool {
	t.Helper()
	won, err := s.TryReserve(t.Context(), key)
	require.NoError(t, err)
	return won
}

func exists(t *testing.T, s *idempotency.Store, key string) bool {
	t.Helper()
	found, err := s.Exists(t.Context(), key)
	require.NoError(t, err)
	return found
}

func do(t *testing.T, s *idempotency.Store, key, value string) (idempotency.Result[string], error) {
	return idempotency.Do(t.Context(), s, idempotency.Request{Key: key}, func(context.Context) (string, error) { return value, nil })
}

func TestClientsWithOtherSettingsAgree(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.MySQLs, func(t *testing.T, p testdb.Place) {
		plain, b := p.Store(t, idempotency.Options{})
		for _, options := range []string{"charset=latin1", "charset=utf8", "autocommit=0"} {
			other, _ := p.With(options).Store(t, idempotency.Options{})
			for i := range 5 { // The statements are prepared after the first round.
				key, value := fmt.Sprint("é😀 ", options, i), strings.Repeat("é😀", 1+2000*(i%2))
				assert.False(t, exists(t, other, key))
				_, err := do(t, other, key, value)
				require.NoError(t, err)
				got, err := do(t, plain, key, "again")
				require.NoError(t, err)
				assert.Equal(t, value, got.Value)
				var n int64
				require.NoError(t, b.DB.Table(p.Name).Where("idempotency_key = ?", key).Count(&n).Error)
				assert.EqualValues(t, 1, n, "people can query the key as it was sent")
				require.True(t, reserve(t, plain, key+"!"))
				assert.True(t, exists(t, other, key+"!"))
			}
		}
	})
}

// A session may convert the bytes of a parameter, and a driver may write them into the text.
func TestRawBytesArriveWholeInAnySession(t *testing.T) {
	t.Parallel()
	random := rand.NewChaCha8([32]byte{})
	large := make(idempotency.Raw, 20_000)
	_, _ = random.Read(large)
	testdb.Each(t, testdb.MySQLs, func(t *testing.T, p testdb.Place) {
		plain, admin := p.Store(t, idempotency.Options{})
		for i, c := range []struct{ options, later string }{
			{},
			{options: "charset=latin1"},
			{options: "character_set_client=gbk&character_set_connection=gbk&interpolateParams=true"},
			{options: "character_set_connection=utf8mb3"},
			{options: "character_set_client=latin1"},
			{later: "SET character_set_connection=latin1"},
			{later: "SET NAMES latin1"},
			{options: "charset=latin1", later: "SET NAMES utf8mb4"},
			{later: "/*M! SET sql_mode='EMPTY_STRING_IS_NULL' */ /*!80000 DO 1 */"},
		} {
			for j, inTx := range []bool{false, true} {
				s, b := p.With(c.options).Store(t, idempotency.Options{})
				pool, err := b.DB.DB()
				require.NoError(t, err)
				pool.SetMaxOpenConns(1)
				for round := range 4 { // The statements are prepared after the first round.
					if round == 2 && c.later != "" {
						require.NoError(t, b.DB.Exec(c.later).Error)
					}
					name := fmt.Sprint("é😀縗'", i, j, round)
					if inTx {
						_, err = idempotency.DoTx(t.Context(), s, idempotency.Request{Key: name},
							func(context.Context, *gorm.DB) (idempotency.Raw, error) { return large, nil })
						require.NoError(t, err, c)
						got, err := plain.Get(t.Context(), name)
						require.NoError(t, err)
						require.True(t, bytes.Equal(large, got.Result), c)
						continue
					}
					keys := numbered(name+"-", 36)
					outcomes, err := s.ReserveAll(t.Context(), keys)
					require.NoError(t, err, c)
					require.NotContains(t, outcomes, idempotency.OutcomeConflict, c)
					outcomes, err = plain.ReserveAll(t.Context(), keys)
					require.NoError(t, err)
					require.NotContains(t, outcomes, idempotency.OutcomeNew, c)
					var n int64
					require.NoError(t, admin.DB.Table(p.Name).Where("idempotency_key IN ?", keys).Count(&n).Error)
					require.EqualValues(t, len(keys), n, c)
				}
			}
		}
	})
}

func TestAnUncommittedKeyIsNoConflictUnderDirtyReads(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "mysql").With("transaction_isolation='READ-UNCOMMITTED'")
	s, b := p.Store(t, idempotency.Options{})
	tx := b.DB.Begin()
	defer tx.Rollback()
	require.True(t, reserve(t, s.WithTx(tx), "k"))
	assert.False(t, exists(t, s, "k"))
}

func TestTheHandlesStateStaysOut(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		var logged strings.Builder
		db, err := backend.OpenSQL(p.URL, &gorm.Config{
			PrepareStmt: true, TranslateError: true, NamingStrategy: schema.NamingStrategy{TablePrefix: "app_", NoLowerCase: true},
			Logger: logger.New(log.New(&logged, "", 0), logger.Config{LogLevel: logger.Info}),
		})
		require.NoError(t, err)
		b := &backend.Backend{DB: db}
		defer b.Close()
		replica := testdb.New(t, "sqlite").Connect(t) // It has no such table.
		require.NoError(t, db.Use(dbresolver.Register(dbresolver.Config{Replicas: []gorm.Dialector{sqlite.New(sqlite.Config{Conn: replica.DB.ConnPool})}})))
		tenant := func(db *gorm.DB) { _ = db.AddError(errors.New("no tenant")) }
		require.NoError(t, errors.Join(db.Callback().Create().Before("*").Register("tenant", tenant), db.Callback().Query().Before("*").Register("tenant", tenant)))

		dirty := &backend.Backend{DB: db.Clauses(dbresolver.Read).Table("elsewhere").Where("1 = 0").Omit("owner")}
		s := testdb.Wrap(t, p.Repository(t, dirty, nil), idempotency.Options{})
		assert.True(t, reserve(t, s, "secret"))
		assert.False(t, reserve(t, s, "secret"))
		assert.True(t, exists(t, s, "secret"))
		require.NoError(t, db.Transaction(func(tx *gorm.DB) error {
			assert.False(t, reserve(t, s.WithTx(tx.Where("1 = 0")), "secret"))
			return nil
		}))
		got, err := idempotency.DoTx(t.Context(), s, idempotency.Request{Key: "secret 2"}, func(_ context.Context, tx *gorm.DB) (string, error) {
			changed := tx.Table(p.Name).Where("attempt = 1").Update("attempt", 2)
			return fmt.Sprint("secret ", changed.RowsAffected), changed.Error
		})
		require.NoError(t, err)
		assert.Equal(t, "secret 2", got.Value, "the work's handle has no condition of its own")
		assert.NotContains(t, logged.String(), "secret")
	})
}

func TestATransactionIsNoDatabase(t *testing.T) {
	t.Parallel()
	tx := testdb.New(t, "sqlite").Connect(t).DB.Begin()
	defer tx.Rollback()
	_, err := idempotency.Open(t.Context(), tx, nil)
	require.ErrorContains(t, err, "is a transaction")
}

func TestAPoolOfInMemoryDatabasesIsRefused(t *testing.T) {
	t.Parallel()
	b := testdb.Place{URL: "sqlite::memory:"}.Connect(t)
	require.NoError(t, automigrate.Run(t.Context(), b.DB, nil))
	_, err := repository.New(t.Context(), b.DB, nil)
	require.ErrorContains(t, err, "SetMaxOpenConns(1)")
}

func TestSessionsComeBackUnchanged(t *testing.T) {
	t.Parallel()
	testdb.Each(t, []string{"mysql", "mariadb", "postgres"}, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		pool, err := b.DB.DB()
		require.NoError(t, err)
		pool.SetMaxOpenConns(1)
		query := map[string]string{
			"mysql":    "SELECT CONCAT_WS(' ',@@sql_mode,@@innodb_lock_wait_timeout,@@autocommit)",
			"mariadb":  "SELECT CONCAT_WS(' ',@@sql_mode,@@innodb_lock_wait_timeout,@@autocommit,@@max_statement_time)",
			"postgres": "SHOW lock_timeout",
		}[p.Backend]
		var before, after string
		require.NoError(t, b.DB.Raw(query).Scan(&before).Error)
		_, err = s.ReserveAll(t.Context(), []string{"a", "b"})
		require.NoError(t, err)
		require.NoError(t, b.DB.Raw(query).Scan(&after).Error)
		assert.Equal(t, before, after)

		if p.Backend != "postgres" {
			require.NoError(t, b.DB.Transaction(func(tx *gorm.DB) error {
				require.NoError(t, tx.Exec("DO LAST_INSERT_ID(41)").Error)
				assert.False(t, reserve(t, s.WithTx(tx), "a"))
				assert.True(t, reserve(t, s.WithTx(tx), "c"))
				return tx.Raw("SELECT LAST_INSERT_ID()").Scan(&after).Error
			}))
			assert.Equal(t, "41", after)
		}
	})
}

// This changes the server, so it runs before the parallel tests.
func TestBatchesFitTheServersPackets(t *testing.T) {
	for _, name := range testdb.MySQLs {
		t.Run(name, func(t *testing.T) {
			p := testdb.New(t, name)
			admin := p.Connect(t).DB
			runScript(t, admin, "SET GLOBAL max_allowed_packet=65536")
			defer runScript(t, admin, "SET GLOBAL max_allowed_packet=DEFAULT")
			s, _ := p.Store(t, idempotency.Options{})
			outcomes, err := s.ReserveAll(t.Context(), numbered(strings.Repeat("😀", 490), 300))
			require.NoError(t, err)
			assert.NotContains(t, outcomes, idempotency.OutcomeConflict)

			got, err := do(t, s, "large", strings.Repeat("x", 100_000))
			require.NoError(t, err)
			assert.False(t, got.Stored)
			_, err = do(t, s, "large", "")
			require.ErrorIs(t, err, idempotency.ErrNoResult)
		})
	}
}

func TestFewStatementsStayPrepared(t *testing.T) {
	t.Parallel()
	testdb.Each(t, []string{"mysql", "mariadb", "postgres"}, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		pool, err := b.DB.DB()
		require.NoError(t, err)
		pool.SetMaxOpenConns(1)
		var keys []string
		for i := range 100 {
			keys = append(keys, fmt.Sprint(i))
			_, err := s.ReserveAll(t.Context(), keys)
			require.NoError(t, err)
			_, err = do(t, s, fmt.Sprint("do ", i), "v")
			require.NoError(t, err)
		}
		var count struct{ Value int }
		query := "SHOW SESSION STATUS LIKE 'Com_stmt_prepare'"
		if p.Backend == "postgres" {
			query = `SELECT count(*) AS "Value" FROM pg_prepared_statements`
		}
		require.NoError(t, b.DB.Raw(query).Scan(&count).Error)
		assert.Positive(t, count.Value)
		assert.Less(t, count.Value, 32) // A first use takes two of them.
	})
}
