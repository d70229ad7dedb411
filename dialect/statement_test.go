package dialect

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm/clause"

	"github.com/idempotency/idempotency/model"
)

func tableFor(t *testing.T, name string) *Table {
	d, err := For(name)
	require.NoError(t, err)
	table, err := d.Table("")
	require.NoError(t, err)
	return table
}

func TestEveryInsertEndsWithItsOnConflictClause(t *testing.T) {
	for _, name := range []string{"mysql", "mariadb", "postgres", "sqlite"} {
		table, rows := tableFor(t, name), []*model.Record{{}}
		ends := func(s Statement, c clause.OnConflict) bool {
			return strings.HasSuffix(s.SQL, strings.Replace(table.conflict(table, c), nowMark, table.clock, 1))
		}
		assert.Equal(t, table.Name == "mysql", ends(table.Add(rows, Session{}), keepExisting()), name)
		assert.True(t, ends(table.Put(rows, Session{}), replaceIfFree(table)), name)

		// The text follows the clause, and is not written out beside it.
		edited := replaceIfFree(table)
		edited.DoUpdates = edited.DoUpdates[1:]
		assert.False(t, ends(table.Put(rows, Session{}), edited), name)
		edited.DoUpdates, edited.DoNothing = nil, false
		assert.False(t, ends(table.Add(rows, Session{}), edited), name)
	}
}

func TestColumnPositionsFollowTheModel(t *testing.T) {
	r := &model.Record{
		ID: model.ID{1}, Key: "key", Scope: "scope", State: 2, Owner: model.Token{3}, Attempt: 4, PayloadHash: []byte{5},
		Outcome: 6, Result: []byte{7}, Version: 8, CreatedAt: 9, LeaseUntil: 10, ExpiresAt: 11,
	}
	got := map[string]any{}
	for i, c := range model.Columns("sqlite") {
		got[c.Name] = field(r, i).forDriver()
	}
	assert.Equal(t, map[string]any{
		"key_hash": r.ID[:], "idempotency_key": "key", "scope": "scope", "state": int64(2), "owner": r.Owner[:], "attempt": int64(4),
		"payload_hash": []byte(r.PayloadHash), "outcome": int64(6), "result": []byte(r.Result), "format_version": int64(8),
		"created_at": int64(9), "lease_until": int64(10), "expires_at": int64(11),
	}, got)
}

// randomRecords differ in everything that could change a statement's text or its parameters' types.
func randomRecords(random *rand.Rand, n int) []*model.Record {
	rows := make([]*model.Record, n)
	for i := range rows {
		rows[i] = &model.Record{
			Key: model.Text(strings.Repeat("é", random.IntN(60))), Result: make([]byte, random.IntN(2)*random.IntN(20_000)),
			PayloadHash: make([]byte, 32*random.IntN(2)), CreatedAt: -random.Int64N(2),
			ExpiresAt: []int64{9, model.Never, model.Unfinished}[random.IntN(3)],
		}
	}
	return rows
}

func TestBatchesOfOneSizeHaveTwoPreparedTexts(t *testing.T) {
	table, random, texts := tableFor(t, "mariadb"), rand.New(rand.NewPCG(1, 2)), map[string]bool{}
	for range 100 {
		rows, plain := randomRecords(random, 16), randomRecords(random, 16)
		for i, r := range rows {
			r.CreatedAt, r.ExpiresAt = 0, []int64{9, model.Never}[random.IntN(2)]
			plain[i] = &model.Record{Key: plain[i].Key, State: model.Done, Attempt: 1, Version: model.Format1, ExpiresAt: r.ExpiresAt}
		}
		session := Session{CanPrepare: true}
		for _, s := range []Statement{table.Add(rows, session), table.Put(rows, session), table.Add(plain, session), table.Put(plain, session)} {
			require.True(t, s.Prepare)
			texts[s.SQL] = true
		}
	}
	assert.Len(t, texts, 2)
}

// The server caches a plan for each text and each list of parameter types. go-mssqldb
// declares a parameter of up to 8,000 bytes with its length.
func TestSQLServerBatchesOfOneSizeHaveTwoPlans(t *testing.T) {
	table, random, plans := tableFor(t, "sqlserver"), rand.New(rand.NewPCG(1, 2)), map[string]bool{}
	for range 1000 {
		s := table.Put(randomRecords(random, 4), Session{InTx: true})
		plan := s.SQL
		for _, arg := range s.Args {
			switch v := arg.(type) {
			case []byte:
				plan += fmt.Sprint(" varbinary", min(len(v), 8001))
			case string:
				plan += fmt.Sprint(" nvarchar", len(v))
			}
		}
		plans[plan] = true
	}
	assert.Len(t, plans, 2)
}

func TestSQLServerValuesAreCutFromTheFirstParameter(t *testing.T) {
	s := tableFor(t, "sqlserver").statement(Session{}, true).arg(text("a😀")).arg(blob([]byte{0, 7})).done()
	assert.Contains(t, s.SQL, "CAST(SUBSTRING(@p1,@p2,@p3) AS nvarchar(1000))SUBSTRING(@p1,@p4,@p5)")
	assert.Equal(t, []any{int32(1), int32(6), int32(7), int32(2)}, s.Args[1:])
	assert.Equal(t, []byte{'a', 0, 0x3d, 0xd8, 0, 0xde, 0, 7}, s.Args[0].([]byte)[:8])
}

func TestAFullSQLServerBatchFitsItsParameterLimit(t *testing.T) {
	table := tableFor(t, "sqlserver")
	rows := randomRecords(rand.New(rand.NewPCG(1, 2)), table.MaxRows)
	changes := make([]model.Change, len(rows))
	for i, r := range rows {
		changes[i].Next = r
	}
	for _, s := range []Statement{table.Put(rows, Session{InTx: true}), table.Swap(changes, Session{})} {
		assert.Less(t, len(s.Args), 2098) // sp_executesql takes two of the 2,100 itself.
		assert.NotContains(t, s.SQL, "HOLDLOCK")
	}
}

type sqlserverError int32

func (e sqlserverError) Error() string         { return "mssql" }
func (e sqlserverError) SQLErrorNumber() int32 { return int32(e) }

type postgresError string

func (e postgresError) Error() string    { return "pg" }
func (e postgresError) SQLState() string { return string(e) }

func TestErrorsAreClassedThroughWrappers(t *testing.T) {
	for _, c := range []struct {
		dialect string
		err     error
		want    Failure
	}{
		{"mysql", errors.New("Error 1290 (HY000): --super-read-only"), Unwritable},
		{"mariadb", errors.New("Error 1047 (08S01): WSREP has not yet prepared node"), Unwritable},
		{"mysql", errors.New("Error 1114: The table is full"), Unwritable},
		{"mysql", errors.New("Error 1062 (23000): Duplicate entry 'Error 1213: '"), Permanent},
		{"mysql", errors.New("invalid connection"), Disconnected},
		{"postgres", postgresError("53100"), Unwritable},
		{"postgres", postgresError("57P03"), Disconnected},
		{"postgres", postgresError("23503"), Violation},
		{"postgres", postgresError("42501"), Permanent},
		{"sqlite", errors.New("database or disk is full"), Unwritable},
		{"sqlserver", sqlserverError(3906), Unwritable},
		{"sqlserver", sqlserverError(976), Unwritable},
		{"sqlserver", sqlserverError(49918), Disconnected},
		{"sqlserver", sqlserverError(2627), Rejected},
		{"sqlserver", sqlserverError(229), Permanent},
	} {
		assert.Equal(t, c.want, tableFor(t, c.dialect).Classify(fmt.Errorf("wrapped: %w", c.err)), c)
	}
}
