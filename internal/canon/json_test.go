package canon_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/canon"
)

func nested(depth int) []byte {
	return []byte(strings.Repeat(`{"a":`, depth) + "1" + strings.Repeat("}", depth))
}

func TestJSON_DeepNestingUsesLinearMemory(t *testing.T) {
	body := nested(9999)
	var before, after runtime.MemStats
	done := make(chan bool)
	go func() { // A new goroutine starts with a small stack.
		runtime.ReadMemStats(&before)
		_, ok := canon.JSON(body)
		runtime.ReadMemStats(&after)
		done <- ok
	}()
	require.True(t, <-done)
	assert.Less(t, int(after.StackInuse)-int(before.StackInuse), 256<<10)
	assert.Less(t, int(after.TotalAlloc-before.TotalAlloc), 30*len(body))

	_, ok := canon.JSON(nested(10_001))
	assert.False(t, ok, "past the limit, the caller compares bytes")
}

// The first release computed these hashes, and stored records hold them.
func TestJSON_KeepsReleasedHashes(t *testing.T) {
	for text, expected := range map[string]string{
		string(nested(10_000)): "df35735c1682731b51823c3174ebf21f608d46682c594cc7bd682dd090ab6ca5",
		`{ "bb":[{},[],{"z":false,"":null}],"c":"\ud800é","bb":-1.50e3,"a":{ } }`: "2bdfb976b794dcd8f05bade67f15fef4c1e6797adf0dda3b33a69b562b1a5e7b",
	} {
		sum, _ := canon.JSON([]byte(text))
		assert.Equal(t, expected, fmt.Sprintf("%x", sum))
	}
}

// FuzzJSON requires that indenting a text, or decoding and encoding it, keeps its hash.
func FuzzJSON(f *testing.F) {
	for _, seed := range []string{`{"b":[1.0,{}],"a":"\u00e9"}`, `{"a":1,"a":2}`, `"\ud800\u0041"`, `-0e99999999999`, `[[`, "\"\xff\""} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		sum, ok := canon.JSON(text)
		require.Equal(t, json.Valid(text), ok)
		if !ok || len(text) > 4096 {
			return
		}
		var indented bytes.Buffer
		require.NoError(t, json.Indent(&indented, text, "", "\t"))
		other, _ := canon.JSON(indented.Bytes())
		require.Equal(t, sum, other)

		var value any
		d := json.NewDecoder(bytes.NewReader(text))
		d.UseNumber()
		require.NoError(t, d.Decode(&value))
		encoded, err := json.Marshal(value)
		require.NoError(t, err)
		// Decoding drops repeated members and replaces invalid characters, which both count.
		if countTokens(encoded) == countTokens(text) && !bytes.Contains(encoded, []byte(string(utf8.RuneError))) {
			other, _ = canon.JSON(encoded)
			require.Equal(t, sum, other)
		}
		wrapped, _ := canon.JSON([]byte("[" + string(text) + "]"))
		require.NotEqual(t, sum, wrapped)
	})
}

func countTokens(text []byte) (n int) {
	d := json.NewDecoder(bytes.NewReader(text))
	d.UseNumber()
	for _, err := d.Token(); err == nil; _, err = d.Token() {
		n++
	}
	return n
}
