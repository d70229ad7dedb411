package importer

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

func TestTimesInEveryForm(t *testing.T) {
	noon, east := time.Date(2025, 1, 1, 12, 0, 0, 0, time.UTC), time.FixedZone("", 2*3600)
	for _, value := range []any{
		int64(638713296000000000), []byte("638713296000000000"), noon.Unix(), noon.UnixMilli(), noon.UnixMicro(), float64(noon.Unix()),
		"2025-01-01T10:00:00.0000000-02:00", "2025-01-01 12:00:00+00:00", "2025-01-01T12:00:00Z", "2025-01-01 13:00:00 +01:00",
		"2025-01-01 13:00:00+01", "2025-01-01 12:00:00 +0000 UTC", "2025-01-01 14:00:00", noon.Add(2 * time.Hour),
	} {
		got, err := parseTime(value, false, east)
		require.NoError(t, err, "%v", value)
		assert.Equal(t, noon, got.UTC(), "%v", value)
	}
	got, err := parseTime(noon.In(east), true, nil)
	require.NoError(t, err)
	assert.Equal(t, noon, got.UTC())

	for _, value := range []any{nil, "", "01/02/2025", int64(0), int64(-5), noon.UnixNano(), int64(20250101120000), 2460677.0} {
		_, err := parseTime(value, false, east)
		require.Error(t, err, "%v", value)
	}
	for _, value := range []any{noon, "2025-01-01 12:00:00"} {
		_, err := parseTime(value, false, nil)
		require.ErrorIs(t, err, errNoZone)
	}
}

func TestRunCountsEveryRowAndCanBeRepeated(t *testing.T) {
	db, err := gorm.Open(sqlite.Open(":memory:"))
	require.NoError(t, err)
	pool, err := db.DB()
	require.NoError(t, err)
	defer pool.Close()
	pool.SetMaxOpenConns(1)
	now, long := time.Now().Unix(), strings.Repeat("k", 501)
	require.NoError(t, db.Exec(`CREATE TABLE seen (id text COLLATE NOCASE, "used at" datetime);
		WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i+1 FROM n WHERE i<4500) INSERT INTO seen SELECT 'key'||i, ?-i FROM n;
		INSERT INTO seen VALUES ('KEY1',?),('key1',?),('stale',1000000000),(?,?),(NULL,?),('undated',NULL)`,
		now, now, now-80000, long, now, now).Error)
	store, err := idempotency.Open(t.Context(), db, &idempotency.Options{TTL: 24 * time.Hour})
	require.NoError(t, err)

	_, err = Run(t.Context(), db, store, &Options{Table: "seen"})
	require.ErrorContains(t, err, `name the key column, one of ["id" "used at"]`)

	var progress string
	o := &Options{Table: "seen", KeyColumn: "id", TimeColumn: "used at", Progress: func(done, total int64) { progress += fmt.Sprint(done, "/", total, " ") }}
	report, err := Run(t.Context(), db, store, o)
	require.NoError(t, err)
	assert.Equal(t, []int64{4501, 1, 1}, []int64{report.Imported, report.Present, report.Expired})
	assert.ElementsMatch(t, []Rejection{
		{long, "idempotency: invalid key: the key is longer than 500 characters"},
		{"", "idempotency: invalid key: the key is empty"},
		{"undated", "the time is NULL"},
	}, report.Rejected)
	assert.Equal(t, "2000/4503 4000/4503 4503/4503 ", progress)
	r, err := store.Get(t.Context(), "key1")
	require.NoError(t, err)
	assert.WithinDuration(t, time.Unix(now, 0).Add(24*time.Hour), r.ExpiresAt, time.Hour, "the later of its two rows counts")

	report, err = Run(t.Context(), db, store, o)
	require.NoError(t, err)
	assert.Equal(t, []int64{0, 4502}, []int64{report.Imported, report.Present})
}
