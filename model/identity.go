package model

import (
	"crypto/rand"
	"crypto/sha256"
	"database/sql/driver"
	"encoding/binary"
	"fmt"
)

// ID identifies a key within its scopes.
type ID [sha256.Size]byte

// NewID returns the SHA-256 of each scope and then the key, each preceded by
// its length in bytes as a big-endian uint32.
func NewID(scopes []string, key string) ID {
	buf := make([]byte, 0, 256)
	for _, scope := range scopes {
		buf = appendSized(buf, scope)
	}
	return sha256.Sum256(appendSized(buf, key))
}

func appendSized(buf []byte, s string) []byte {
	return append(binary.BigEndian.AppendUint32(buf, uint32(len(s))), s...)
}

// Value implements driver.Valuer.
func (id ID) Value() (driver.Value, error) { return id[:], nil }

// Scan implements sql.Scanner.
func (id *ID) Scan(src any) error { return scanFixed(id[:], src) }

// Token names the one call that owns a record.
type Token [16]byte

// NewToken returns a random token.
func NewToken() (t Token) {
	_, _ = rand.Read(t[:]) // It never fails.
	return t
}

// Value implements driver.Valuer.
func (t Token) Value() (driver.Value, error) { return t[:], nil }

// Scan implements sql.Scanner.
func (t *Token) Scan(src any) error { return scanFixed(t[:], src) }

func scanFixed(dst []byte, src any) error {
	b, ok := src.([]byte)
	if !ok || len(b) != len(dst) {
		return fmt.Errorf("want %d bytes, got a %T of another size or type", len(dst), src)
	}
	copy(dst, b)
	return nil
}
