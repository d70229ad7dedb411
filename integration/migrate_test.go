package integration

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sqlc-dev/teesql/parser"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/automigrate"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

func runScript(t *testing.T, db *gorm.DB, script string) {
	t.Helper()
	pool, err := db.DB()
	require.NoError(t, err)
	for statement := range strings.SplitSeq(strings.TrimSuffix(strings.TrimSpace(script), ";"), ";\n") {
		_, err := pool.ExecContext(t.Context(), statement)
		require.NoError(t, err, statement)
	}
}

// create makes the place's table from its script, with each pattern replaced by the text after it.
func create(t *testing.T, p testdb.Place, db *gorm.DB, edits ...string) *automigrate.Options {
	o := &automigrate.Options{Table: p.Name}
	script, err := automigrate.SQL(p.Backend, o)
	require.NoError(t, err)
	for i := 0; i < len(edits); i += 2 {
		script = regexp.MustCompile(edits[i]).ReplaceAllString(script, edits[i+1])
	}
	runScript(t, db, script)
	return o
}

func migrateEightAtOnce(t *testing.T, p testdb.Place) {
	var wg sync.WaitGroup
	start := make(chan struct{})
	for range 8 {
		b := p.Connect(t)
		wg.Go(func() {
			<-start
			assert.NoError(t, b.Migrate(t.Context(), p.Name))
			assert.NoError(t, automigrate.Verify(t.Context(), b.DB, &automigrate.Options{Table: p.Name}))
			assert.NoError(t, b.Close())
		})
	}
	close(start)
	wg.Wait()
}

func TestEightInstancesMigrateAtOnce(t *testing.T) {
	t.Parallel()
	testdb.Each(t, append([]string{"pgbouncer"}, testdb.SQL...), func(t *testing.T, p testdb.Place) {
		for range 5 {
			migrateEightAtOnce(t, testdb.New(t, p.Backend))
		}
	})
}

func TestTheScriptNeedsNoFurtherDDL(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		o := create(t, p, p.Connect(t).DB)
		db := p.With(readOnly[p.Backend]).Connect(t).DB
		require.NoError(t, automigrate.Verify(t.Context(), db, o))
		require.NoError(t, automigrate.Run(t.Context(), db, o))
	})
}

func TestAWrongCollationIsReportedAndRepaired(t *testing.T) {
	t.Parallel()
	wrong := map[string]string{
		"mysql": "COLLATE utf8mb4_unicode_ci", "mariadb": "COLLATE utf8mb4_general_ci", "postgres": "",
		"sqlite": "COLLATE nocase", "sqlserver": "COLLATE SQL_Latin1_General_CP1_CI_AS",
	}
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		for _, byHand := range []bool{true, false} {
			p := testdb.New(t, p.Backend)
			b := p.Connect(t)
			o := create(t, p, b.DB, `COLLATE \S+`, wrong[p.Backend], `(?s),\s*INDEX [^)]*\)|CREATE INDEX.*`, "",
				`PRIMARY KEY`, "later_release bigint NULL, PRIMARY KEY")
			repo, err := b.Repository(t.Context(), p.Name)
			require.NoError(t, err)
			s, keys := testdb.Wrap(t, repo, idempotency.Options{}), []string{"aBc123", "ABC123", "ABC123 ", "😀"}
			for _, key := range keys {
				require.True(t, reserve(t, s, key), "keys are exact even so")
			}
			require.NoError(t, b.DB.Exec("UPDATE "+p.Name+" SET later_release = 7").Error)

			var drift *automigrate.DriftError
			require.ErrorAs(t, automigrate.Verify(t.Context(), b.DB, o), &drift)
			require.Len(t, drift.Problems, 3, drift)
			if byHand {
				runScript(t, b.DB, drift.Script())
			} else {
				migrateEightAtOnce(t, p)
			}
			require.NoError(t, automigrate.Verify(t.Context(), b.DB, o))
			var kept []string
			require.NoError(t, b.DB.Table(p.Name).Where("later_release = 7").Pluck("idempotency_key", &kept).Error)
			assert.ElementsMatch(t, keys, kept)
			require.NoError(t, b.DB.Table(p.Name).Where("idempotency_key = 'aBc123'").Pluck("idempotency_key", &kept).Error)
			assert.Equal(t, []string{"aBc123"}, kept)
			assert.False(t, reserve(t, s, "aBc123"))
			assert.True(t, reserve(t, s, "abc123"))
		}
	})
}

func TestNewRefusesAnUnsafeTableAndRunMendsIt(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		cases := map[string][]string{"does not exist": nil, "no primary key": {`,\s*PRIMARY KEY [^)]*\)`, ""}}
		if p.Backend != "sqlite" && p.Backend != "sqlserver" {
			cases["outlive a crash"] = map[bool][]string{true: {"CREATE TABLE", "CREATE UNLOGGED TABLE"}, false: {"InnoDB", "MyISAM"}}[p.Backend == "postgres"]
		}
		for want, edits := range cases {
			p := testdb.New(t, p.Backend)
			b := p.Connect(t)
			if edits != nil {
				create(t, p, b.DB, edits...)
			}
			_, err := b.Repository(t.Context(), p.Name)
			require.ErrorContains(t, err, want)
			require.ErrorContains(t, err, "automigrate.Run")
			s, _ := p.Store(t, idempotency.Options{})
			assert.Equal(t, []bool{true, false}, []bool{reserve(t, s, "k"), reserve(t, s, "k")})
		}
	})
}

func TestAnotherShapeIsRefusedUntouched(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		for want, edits := range map[string][]string{
			"no column owner":       {"owner", "holder"},
			"attempt is":            {`(attempt.) bigint`, "$1 smallint"},
			"has no default":        {"PRIMARY KEY", "tenant bigint NOT NULL, PRIMARY KEY"},
			"is in the primary key": {`PRIMARY KEY \(`, "tenant bigint DEFAULT 0 NOT NULL, PRIMARY KEY (tenant,"},
			"unique index":          {"PRIMARY KEY", "UNIQUE (idempotency_key), PRIMARY KEY"},
		} {
			p := testdb.New(t, p.Backend)
			db := p.Connect(t).DB
			o := create(t, p, db, append(edits, `(?s),\s*INDEX [^)]*\)|CREATE INDEX.*`, "")...)
			err := automigrate.Run(t.Context(), db, o)
			require.ErrorIs(t, err, automigrate.ErrOtherShape)
			require.ErrorContains(t, err, want)
			require.ErrorContains(t, err, "idemctl import")
			assert.False(t, db.Migrator().HasIndex(p.Name, "idx_"+p.Name+"_expires_at"))
			_, err = repository.New(t.Context(), db, &repository.Options{Table: p.Name})
			require.ErrorIs(t, err, automigrate.ErrOtherShape)
		}
	})
}

func TestPlainAutoMigrateGivesTheSameTable(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		b := p.Connect(t)
		for i := range 2 {
			require.NoError(t, b.DB.Table(p.Name).AutoMigrate(&model.Record{}))
			require.NoError(t, automigrate.Verify(t.Context(), b.DB, &automigrate.Options{Table: p.Name}))
			repo, err := b.Repository(t.Context(), p.Name)
			require.NoError(t, err)
			assert.Equal(t, i == 0, reserve(t, testdb.Wrap(t, repo, idempotency.Options{}), "k"))
		}
		var r model.Record
		require.NoError(t, b.DB.Table(p.Name).Take(&r).Error)
		assert.Equal(t, model.NewID(nil, string(r.Key)), r.ID)
	})
}

func TestTablesInAnotherSchema(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		b, schema := p.Connect(t), p.Name
		switch p.Backend {
		case "sqlite":
			schema = "main"
		case "mysql", "mariadb": // Their columns hold an emoji only if they name a character set.
			runScript(t, b.DB, "CREATE SCHEMA "+schema+" CHARACTER SET latin1")
			defer runScript(t, b.DB, "DROP SCHEMA "+schema)
		default:
			runScript(t, b.DB, "CREATE SCHEMA "+schema)
			defer runScript(t, b.DB, "DROP SCHEMA "+schema)
		}
		for _, name := range []string{"Order", strings.Repeat("k", 62) + "1", strings.Repeat("k", 62) + "2"} {
			place, clock := p, idemtest.NewClock()
			place.Name = schema + "." + name
			for i := range 2 {
				s := testdb.Wrap(t, place.Repository(t, b, clock.Now), idempotency.Options{TTL: time.Hour})
				assert.Equal(t, i == 0, reserve(t, s, "😀"))
			}
			clock.Advance(2 * time.Hour)
			deleted, err := testdb.Wrap(t, place.Repository(t, b, clock.Now), idempotency.Options{}).Purge(t.Context())
			require.NoError(t, err)
			assert.EqualValues(t, 1, deleted)
			defer runScript(t, b.DB, fmt.Sprint("DROP TABLE ", b.DB.Statement.Quote(place.Name)))
		}
	})
}

// A parser finds syntax errors only. It does not show that SQL Server runs these.
func TestSQLServerStatementsParse(t *testing.T) {
	t.Parallel()
	parse := func(text string) (int, error) {
		// This parser does not know the hints that T-SQL allows between a MERGE's table and alias.
		text = strings.ReplaceAll(text, " WITH (UPDLOCK, ROWLOCK, FORCESEEK) AS t USING ", " AS t USING ")
		script, err := parser.Parse(t.Context(), strings.NewReader(text))
		if err != nil || len(script.Batches) == 0 {
			return 0, err
		}
		return len(script.Batches[0].Statements), nil
	}
	for _, path := range []string{"../dialect/testdata/sqlserver.sql", "../schema/sqlserver.sql"} {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		n, err := parse(string(text))
		require.NoError(t, err)
		assert.Equal(t, strings.Count(string(text), ";"), n)
	}
	for _, broken := range []string{"SELECT a FROM t LIMIT 1;", "MERGE INTO t USING s ON t.a=s.a WHEN MATCHED AND (a= THEN UPDATE SET a=1;"} {
		_, err := parse(broken)
		require.Error(t, err, "the parser must be able to fail")
	}
}
