package canon_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/canon"
)

// shape is a body that repeats an element between a prefix and a suffix. %x in the element
// becomes a pseudorandom number.
type shape struct {
	name, prefix, element, suffix string
	releasedHash                  string // The first release computed this prefix of the hash of 64 KiB.
}

var shapes = []shape{
	{"orders", `{"orders":[`, `{"id":"ord_%x","cents":1250,"currency":"EUR","paid":true,"note":null,"tags":["a","b"]},`, `{}]}`, "3e7587315e70c1b8"},
	{"indented", "[", "\n  {\n    \"id\": \"%x\",\n    \"cents\": 1250\n  },", "0]", "bf5d8f6ca1aabf31"},
	{"long-string", `{"file":"`, "QUJDREVGRw", `"}`, "ab680e36578d8ca3"},
	{"escapes", `"`, `\n\u00e9\ud83d\ude00\ud800`, `"`, "7f22be9260ef3f0b"},
	{"empty-strings", `{"a":[`, `"",`, `0]}`, "1b16547290a23bbe"},
	{"digits", `{"a":[`, `1,`, `0]}`, "7dcc185b45d9ebf3"},
	{"decimals", `[`, `-12.3450e-7,0.00100,`, `0]`, "71eb6316c1aa19e0"},
	{"long-number", `1`, `0123456789`, `.50`, "5ae44db904850daf"},
	{"large-exponents", `[`, `1e2147483648,1e-2147483648,`, `0]`, "2da32ba73c907219"},
	{"empty-objects", `{"a":[`, `{},`, `"}"]}`, "75e109a91117038e"},
	{"small-objects", `{"a":[`, `{"":0},`, `0]}`, "028ab343d121ddde"},
	{"unsorted-members", `{`, `"%x":1,`, `"":0}`, "75d6be1da6c8ee86"},
	{"repeated-members", `{`, `"":1,`, `"":0}`, "b24f6506df870602"},
	{"nested-objects", `[`, strings.Repeat(`{"":`, 9000) + "0" + strings.Repeat("}", 9000) + ",", `0]`, "03fb192829f8e779"},
	{"nested-arrays", `[`, strings.Repeat("[", 9000) + strings.Repeat("]", 9000) + ",", `0]`, "1d64afadd65bf9c6"},
}

// buildBody returns a body of at least size bytes.
func (s shape) buildBody(size int) []byte {
	body := []byte(s.prefix)
	for i := uint32(0); len(body) < size; i++ {
		if strings.Contains(s.element, "%x") {
			body = fmt.Appendf(body, s.element, i*2654435761>>12)
		} else {
			body = append(body, s.element...)
		}
	}
	return append(body, s.suffix...)
}

func TestJSON_KeepsReleasedHashOfEachShape(t *testing.T) {
	for _, s := range shapes {
		t.Run(s.name, func(t *testing.T) {
			sum, ok := canon.JSON(s.buildBody(64 << 10))
			require.True(t, ok)
			assert.Equal(t, s.releasedHash, fmt.Sprintf("%x", sum[:8]))
		})
	}
}

func TestJSON_AllocatesAtMostEightTimesTheBody(t *testing.T) {
	for _, s := range shapes {
		t.Run(s.name, func(t *testing.T) {
			body := s.buildBody(512 << 10)
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			canon.JSON(body)
			runtime.ReadMemStats(&after)
			assert.LessOrEqual(t, int(after.TotalAlloc-before.TotalAlloc), 8*len(body))
		})
	}
}

// BenchmarkJSON hashes 1 MiB. Its baseline is json.Valid and SHA-256 of the same body.
func BenchmarkJSON(b *testing.B) {
	for _, s := range shapes {
		body := s.buildBody(1 << 20)
		b.Run("shape="+s.name+"/hash=canonical", func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				canon.JSON(body)
			}
		})
		b.Run("shape="+s.name+"/hash=baseline", func(b *testing.B) {
			for b.Loop() {
				json.Valid(body)
				sha256.Sum256(body)
			}
		})
	}
}
