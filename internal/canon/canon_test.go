package canon_test

import (
	"encoding/json"
	"fmt"
	"math"
	"math/big"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/canon"
)

func TestJSON_MatchesOnlyWithinGroup(t *testing.T) {
	groups := [][]string{
		{`{"a":1,"b":[2,{"c":null,"d":true}]}`, " {\"b\" : [2, {\"d\":true,\"c\":null}],\r\n\t\"\\u0061\":1} "},
		{`[1,2]`},
		{`[2,1]`},
		{`[12]`},
		{`[[1],2]`},
		{`[[1,2]]`},
		{`[]`},
		{`{}`},
		{`""`},
		{`null`},
		{`"null"`},
		{`false`},
		{`true`},
		{`10`, `10.0`, `1e1`, `0.1E+2`, `100e-1`},
		{`"10"`},
		{`-10`},
		{`1`},
		{`0.1`},
		{`0`, `-0`, `0.00`, `0e9`},
		{`9007199254740992`},
		{`9007199254740993`},
		{`0.10000000000000000001`},
		{`1e400`},
		{`1e99999999999999999999`},
		{`2e99999999999999999999`},
		{`"é/😀\n"`, `"\u00E9\/\ud83d\ude00\u000a"`},
		{`"\ud800"`},
		{`"\ud801"`},
		{`"\ufffd"`},
		{"\"\xff\""},
		{"\"\xfe\""},
		{`"\ud800\u0041"`, `"\ud800A"`},
		{`["a","b"]`},
		{`["ab"]`},
		{`["a\",\"b"]`},
		{`{"a":1,"a":2}`},
		{`{"a":2,"a":1}`},
		{`{"a":2}`},
		{`{"a":null}`},
	}
	seen := map[[32]byte]int{}
	for i, group := range groups {
		for _, text := range group {
			sum, ok := canon.JSON([]byte(text))
			require.True(t, ok, text)
			if _, known := seen[sum]; !known {
				seen[sum] = i
			}
			assert.Equal(t, i, seen[sum], text)
		}
	}
	assert.Len(t, seen, len(groups))
	for _, text := range []string{``, `{`, `1 2`, `{"a":01}`, strings.Repeat("[", 20000) + strings.Repeat("]", 20000)} {
		_, ok := canon.JSON([]byte(text))
		assert.False(t, ok)
	}
}

func TestJSON_AgreesWithEncodingJSON(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var value func(depth int) any
	value = func(depth int) any {
		word := func() string { return []string{"", "a", "<", "\"", "\\", "\u2028", "😀"}[random.IntN(7)] }
		list, object := []any{}, map[string]any{}
		for range random.IntN(depth + 1) {
			list, object[word()] = append(list, value(depth-1)), value(depth-1)
		}
		return []any{list, object, word(), random.IntN(3) * 50, nil}[random.IntN(5)]
	}
	texts := map[[32]byte]string{}
	for range 3000 {
		v := value(3)
		compact, err := json.Marshal(v)
		require.NoError(t, err)
		var loose strings.Builder
		e := json.NewEncoder(&loose)
		e.SetIndent("", " ")
		e.SetEscapeHTML(false)
		require.NoError(t, e.Encode(v))
		sum, _ := canon.JSON(compact)
		other, _ := canon.JSON([]byte(loose.String()))
		require.Equal(t, sum, other, "%s", compact)
		if before, ok := texts[sum]; ok {
			require.Equal(t, before, string(compact))
		}
		texts[sum] = string(compact)
	}
}

type (
	private struct{ cents int }
	base    struct{ ID int }
	node    struct {
		*node
		Next *node
	}
)

func TestValue_RejectsLossyValues(t *testing.T) {
	cycle := &node{node: &node{}}
	cycle.Next = cycle
	for i, v := range []any{
		private{1},
		&private{1},
		[]any{map[string]any{"a": private{1}}},
		struct{ Inner [1]private }{},
		struct{ private }{},
		struct{ N big.Int }{}, // Its method is on the pointer.
		struct {
			base
			ID int
		}{},
		struct {
			time.Time
			Cents int
		}{},
		"\xff",
		map[string]int{"\xff": 1},
		math.NaN(), make(chan int), cycle,
	} {
		_, err := canon.Value(v)
		assert.Error(t, err, "%d: %T", i, v)
	}
}

func TestValue_MatchesEquivalentValues(t *testing.T) {
	hash := func(v any) string {
		sum, err := canon.Value(v)
		require.NoError(t, err)
		return fmt.Sprintf("%x", sum)
	}
	type order struct {
		At time.Time
		base
		N       *big.Int
		skipped int `json:"-"`
	}
	assert.Equal(t, hash(json.RawMessage(`{"N":7,"ID":9007199254740993,"At":"0001-01-01T00:00:00Z"}`)),
		hash(order{base: base{9007199254740993}, N: big.NewInt(7), skipped: 1}))
	assert.NotEqual(t, hash([]byte(`{"a":1}`)), hash([]byte(`{"a": 1}`)))
	assert.NotEqual(t, hash([]byte(`1`)), hash(1))

	// Stored records hold these, so they must never change.
	assert.Equal(t, "226a193ae269296d44f3efd3d66fead575a9ed15e14320b088c7c3d3cb2b9d8d", hash([]byte("p")))
	assert.Equal(t, "f94e292b42137e8bc2ae4008304d17d3ab6eaec01b307662d16c8ec6371ef58c", hash(nil))
	assert.Equal(t, "9f269a6833a2ad1f3dafb4a3f5b84c1c2436be4cec87e9512a0193cdcda568c9", hash(map[string]any{"b": "x", "a": []any{-1.5, true}}))
}
