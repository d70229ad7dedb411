package dialect

import (
	"bytes"

	"github.com/idempotency/idempotency/model"
)

// value is an argument of a statement. Its kind says which of the other fields it uses.
type value struct {
	kind   valueKind
	number int64
	text   string
	bytes  []byte
}

type valueKind int

const (
	kindInteger valueKind = iota
	kindText
	// kindFixed is bytes whose size is always the same, such as an ID.
	kindFixed
	// kindBlob is bytes of any size.
	kindBlob
)

func integer(n int64) value { return value{kind: kindInteger, number: n} }
func text(s string) value   { return value{kind: kindText, text: s} }
func fixed(b []byte) value  { return value{kind: kindFixed, bytes: b} }
func blob(b []byte) value   { return value{kind: kindBlob, bytes: b} }

func (v value) equals(other value) bool {
	return v.number == other.number && v.text == other.text && bytes.Equal(v.bytes, other.bytes)
}

// forDriver returns v as database/sql takes it.
func (v value) forDriver() any {
	switch v.kind {
	case kindInteger:
		return v.number
	case kindText:
		return v.text
	default:
		return v.bytes
	}
}

// These are the positions of a record's columns, and their number. The times come last.
const (
	keyHashColumn = iota
	keyColumn
	scopeColumn
	stateColumn
	ownerColumn
	attemptColumn
	payloadHashColumn
	outcomeColumn
	resultColumn
	versionColumn
	createdAtColumn
	leaseUntilColumn
	expiresAtColumn
	columnCount
)

// updatedColumns are the positions of all columns but key_hash and created_at.
var updatedColumns = []int{
	keyColumn, scopeColumn, stateColumn, ownerColumn, attemptColumn, payloadHashColumn,
	outcomeColumn, resultColumn, versionColumn, leaseUntilColumn, expiresAtColumn,
}

// field returns the value of one of r's columns. For a time, that is its offset from the write.
func field(r *model.Record, column int) value {
	switch column {
	case keyHashColumn:
		return fixed(r.ID[:])
	case keyColumn:
		return text(string(r.Key))
	case scopeColumn:
		return text(string(r.Scope))
	case stateColumn:
		return integer(int64(r.State))
	case ownerColumn:
		return fixed(r.Owner[:])
	case attemptColumn:
		return integer(r.Attempt)
	case payloadHashColumn:
		return blob(r.PayloadHash)
	case outcomeColumn:
		return integer(int64(r.Outcome))
	case resultColumn:
		return blob(r.Result)
	case versionColumn:
		return integer(int64(r.Version))
	default:
		created, lease, expiry := r.Offsets()
		return integer([...]int64{created, lease, expiry}[column-createdAtColumn])
	}
}

// countsFromNow returns 1 if an expiry is an offset from now, and 0 if it is absolute.
// Multiplying the clock by it lets one statement text serve both kinds.
func countsFromNow(expiry int64) int64 {
	if expiry >= model.Unfinished {
		return 0
	}
	return 1
}

// stored appends what a column stores for v, with the current time added to an offset.
func (b *builder) stored(column int, v value) *builder {
	switch column {
	case createdAtColumn, leaseUntilColumn:
		b.now().sql("+")
	case expiresAtColumn:
		b.now().sql("*").arg(integer(countsFromNow(v.number))).sql("+")
	}
	return b.arg(v)
}
