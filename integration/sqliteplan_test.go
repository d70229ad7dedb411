package integration

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
)

func TestSwap_FullBatchUsesPrimaryKeyOnSQLite(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "sqlite")
	b := p.Connect(t)
	require.NoError(t, b.Migrate(t.Context(), p.Name))
	d, err := dialect.For("sqlite")
	require.NoError(t, err)
	table, err := d.Table(p.Name)
	require.NoError(t, err)
	var changes []model.Change
	for _, key := range numbered("k", d.MaxRows) {
		changes = append(changes, model.Change{Expect: model.Expect{Owner: model.NewToken(), State: model.Running}, Next: redisRecord(key, model.Done, 1)})
	}
	statement := table.Swap(changes, dialect.Session{})

	pool, err := b.DB.DB()
	require.NoError(t, err)
	rows, err := pool.QueryContext(t.Context(), "EXPLAIN QUERY PLAN "+statement.SQL, statement.Args...)
	require.NoError(t, err)
	defer rows.Close()
	var plan string
	for rows.Next() {
		var detail string
		require.NoError(t, rows.Scan(new(int), new(int), new(int), &detail))
		plan += detail + "\n"
	}
	require.NoError(t, rows.Err())
	assert.Regexp(t, `SEARCH t USING INDEX \w+ \(key_hash=`, plan)
}
