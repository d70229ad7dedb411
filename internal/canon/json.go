// Package canon hashes payloads so that equal ones match however they were
// serialised. The hashes are stored, so they must never change.
package canon

import (
	"bytes"
	"crypto/sha256"
	"encoding/json/jsontext"
	"errors"
	"io"
)

// maxTextSize keeps the offsets of a span within 32 bits.
const maxTextSize = 800 << 20

// JSON returns the hash of a JSON text. It returns false if the text is not JSON, is over
// 800 MiB, or is nested more than 10,000 deep, the limit of encoding/json. Callers then use Bytes.
//
// White space, the order of an object's members, escapes in strings and the
// spelling of numbers do not affect it. Numbers are compared exactly at any size.
// The order of array elements and of repeated members affects it.
func JSON(text []byte) ([sha256.Size]byte, bool) {
	if len(text) > maxTextSize || !IsJSON(text) {
		return [sha256.Size]byte{}, false
	}
	p := parser{text: text, out: make([]byte, 0, len(text)+len(text)/4+128)}
	return p.hashText(), true
}

// IsJSON returns the same as json.Valid. It reads token by token, because json.Valid
// recurses, and 60 KB of nested objects would grow the goroutine's stack to 4 MiB.
func IsJSON(text []byte) bool {
	d := jsontext.NewDecoder(bytes.NewBuffer(text), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	for {
		if _, err := d.ReadToken(); err != nil {
			return false
		}
		if d.StackDepth() == 0 {
			_, err := d.ReadToken()
			return errors.Is(err, io.EOF)
		}
	}
}

// Bytes returns the hash of b as it is, which no JSON text shares.
func Bytes(b []byte) (sum [sha256.Size]byte) {
	h := sha256.New()
	h.Write([]byte{'b'})
	h.Write(b)
	h.Sum(sum[:0])
	return sum
}
