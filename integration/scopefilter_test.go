package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

func TestScan_SelectsScopeSet(t *testing.T) {
	t.Parallel()
	longName := strings.Repeat("😀", 200)
	scopes := []string{
		"", "ann", "ann ", "Ann", "anna", "ann|pay", "ann|pay|card", "bob|ann", `o'"\?%_$1`, longName, longName + "|x",
		"é😀", "é😀|ann", "é😀|ann|pay", "é😀|anna", "é😀|bob", "é😁|ann",
	}
	tests := []struct{ parent, names, expected []string }{
		{nil, []string{"ann"}, []string{"ann", "ann|pay", "ann|pay|card"}},
		{nil, []string{"ann ", `o'"\?%_$1`, longName, "absent"}, []string{"ann ", `o'"\?%_$1`, longName, longName + "|x"}},
		{[]string{"é😀"}, []string{"ann", "bob"}, []string{"é😀|ann", "é😀|ann|pay", "é😀|bob"}},
		{[]string{"ann", "pay"}, []string{"card"}, []string{"ann|pay|card"}},
		{nil, append(numbered("absent", 900), "bob"), []string{"bob|ann"}},
		{nil, append(numbered("absent", 70_000), "bob"), []string{"bob|ann"}}, // No database takes this many parameters.
		{nil, nil, nil},
	}
	testdb.Each(t, slices.Concat(testdb.Main, []string{"redis6", "cluster"}), func(t *testing.T, p testdb.Place) {
		repo := p.Repository(t, p.Connect(t), nil)
		records := make([]*model.Record, len(scopes))
		for i, scope := range scopes {
			records[i] = redisRecord(fmt.Sprint(i), model.Done, 1)
			records[i].Scope = model.Text(strings.ReplaceAll(scope, "|", model.ScopeSeparator))
		}
		_, err := repo.Put(t.Context(), records)
		require.NoError(t, err)
		for i, test := range tests {
			var found []string
			for e, err := range repo.Scan(t.Context(), repository.Filter{Scopes: repository.NewScopeSet(test.parent, test.names...)}) {
				require.NoError(t, err)
				found = append(found, strings.ReplaceAll(string(e.Scope), model.ScopeSeparator, "|"))
			}
			assert.ElementsMatch(t, test.expected, found, "case %d", i)
		}
	})
}
