package canon

import (
	"crypto/sha256"
	"reflect"

	"github.com/idempotency/idempotency/internal/strictjson"
)

// nullHash is the hash of a request with no payload.
var nullHash, _ = JSON([]byte("null"))

// Value returns the hash of v: of its bytes if it is a byte slice, and otherwise of its
// JSON. It rejects a value whose JSON would silently leave something out.
func Value(v any) (sum [sha256.Size]byte, err error) {
	if v == nil {
		return nullHash, nil
	}
	if value := reflect.ValueOf(v); strictjson.IsRawBytes(value.Type()) {
		return Bytes(value.Bytes()), nil
	}
	text, err := strictjson.MarshalPayload(v)
	if err != nil {
		return sum, err
	}
	sum, ok := JSON(text)
	if !ok {
		return Bytes(text), nil // It is nested too deeply to compare in any other way.
	}
	return sum, nil
}
