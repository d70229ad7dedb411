package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/importer"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

func TestImportFromPulse(t *testing.T) {
	t.Parallel()
	const ticks, zoned = "638713296000000000", "'2025-01-01T10:00:00.0000000-02:00'"
	layouts := map[string][][3]string{ // Each has a table, its columns, and noon on 1 January 2025.
		"mysql":     {{"IdempotencyKey", "IdempotencyKey varchar(500) COLLATE utf8mb4_unicode_ci PRIMARY KEY, CreatedAt bigint", ticks}},
		"sqlserver": {{"pulse.IdempotencyKey", "IdempotencyKey nvarchar(500), CreatedAt datetimeoffset", zoned}},
		"postgres": {
			{`pulse."IdempotencyKey"`, "idempotency_key varchar(500) PRIMARY KEY, created_at timestamptz", zoned},
			{`pulse."IdempotencyKey"`, `"IdempotencyKey" varchar(500) PRIMARY KEY, "CreatedAt" timestamptz`, zoned},
		},
		"sqlite": {
			{"IdempotencyKey", "IdempotencyKey text PRIMARY KEY, CreatedAt text", zoned},
			{"IdempotencyKey", "IdempotencyKey text PRIMARY KEY, CreatedAt integer", ticks},
		},
	}
	layouts["mariadb"] = layouts["mysql"]
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		for _, layout := range layouts[p.Backend] {
			source := p.Connect(t).DB
			drop := "DROP TABLE " + layout[0]
			if strings.HasPrefix(layout[0], "pulse.") {
				runScript(t, source, "CREATE SCHEMA pulse")
				drop += ";\nDROP SCHEMA pulse"
			}
			runScript(t, source, fmt.Sprintf("CREATE TABLE %s (%s)", layout[0], layout[1]))
			require.NoError(t, source.Exec(fmt.Sprintf("INSERT INTO %s VALUES (?, %s), (' ', %[2]s)", layout[0], layout[2]), "aBc😀 ").Error)
			for _, name := range []string{p.Backend, "redis"} {
				t.Run(name, func(t *testing.T) {
					target := testdb.New(t, name)
					s := testdb.Wrap(t, target.Repository(t, target.Connect(t), idemtest.NewClock().Now), idempotency.Options{})
					report, err := importer.Run(t.Context(), source, s, nil)
					require.NoError(t, err)
					assert.Equal(t, importer.Report{Imported: 1, Rejected: []importer.Rejection{
						{Key: " ", Reason: "idempotency: invalid key: the key is only white space"},
					}}, report)
					r, err := s.Get(t.Context(), "aBc😀 ")
					require.NoError(t, err)
					assert.Equal(t, time.Date(2025, 1, 1, 12, 0, 0, 0, time.UTC), r.CreatedAt)
				})
			}
			var rows int64
			require.NoError(t, source.Raw("SELECT count(*) FROM "+layout[0]).Scan(&rows).Error)
			assert.EqualValues(t, 2, rows)
			runScript(t, source, drop)
		}
	})
}

func TestImportReadsEachTimeTypeInItsZone(t *testing.T) {
	t.Parallel()
	used := time.Now().Add(-time.Hour).Truncate(time.Second).UTC()
	for _, c := range []struct {
		backend, options, key, at string
		zoned                     bool
	}{
		{"mysql", "time_zone='%2B09:00'&charset=latin1", "varbinary(40)", "timestamp", true},
		{"mysql", "loc=America/Lima", "char(40)", "datetime(6)", false},
		{"mariadb", "time_zone='%2B09:00'", "text", "timestamp", true},
		{"mariadb", "parseTime=false", "uuid", "datetime", false},
		{"postgres", "timezone=America/Lima", "uuid", "timestamp", false},
		{"postgres", "timezone=Asia/Tokyo", "char(40)", "timestamptz", true},
		{"sqlite", "_loc=auto", "blob", "datetime", false},
	} {
		t.Run(c.backend, func(t *testing.T) {
			const key = "0b6e2f4a-1c3d-4e5f-8a7b-9c0d1e2f3a4b"
			tokyo, p := time.FixedZone("", 9*3600), testdb.New(t, c.backend).With(c.options)
			source := p.Connect(t).DB
			runScript(t, source, fmt.Sprintf("CREATE TABLE %s (id %s, seen %s);\nINSERT INTO %[1]s VALUES ('%[4]s', '%s')",
				p.Name, c.key, c.at, key, used.In(tokyo).Format(time.DateTime)))
			s, _ := testdb.New(t, c.backend).Store(t, idempotency.Options{TTL: 2 * time.Hour})
			o := &importer.Options{Table: p.Name, KeyColumn: "id", TimeColumn: "seen"}
			if !c.zoned {
				_, err := importer.Run(t.Context(), source, s, o)
				require.ErrorContains(t, err, "--zone")
				o.Zone = tokyo
			}
			_, err := importer.Run(t.Context(), source, s, o)
			require.NoError(t, err)
			r, err := s.Get(t.Context(), key)
			require.NoError(t, err)
			assert.WithinDuration(t, used.Add(2*time.Hour), r.ExpiresAt, time.Minute)
		})
	}
}
