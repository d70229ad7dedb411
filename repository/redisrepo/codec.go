package redisrepo

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/idempotency/idempotency/model"
)

const (
	headSize = 55
	never    = -1 // This is how model.Never is stored.
)

var errCorrupt = errors.New("a value under the prefix is not an idempotency record")

// appendRecord appends r to b, laid out as below. Numbers are big-endian.
//
//	offset  size
//	     0     1  format version
//	     1     1  state
//	     2    16  owner
//	    18     8  created
//	    26     8  lease deadline
//	    34     8  expiry, or -1 for never
//	    42     1  outcome
//	    43     8  attempt
//	    51     4  size of the next three fields together
//	    55        payload hash, scope and key, each after its 2-byte size
//	              result, to the end
func appendRecord(b []byte, r *model.Record) []byte {
	expiry := r.ExpiresAt
	if expiry == model.Never {
		expiry = never
	}
	identity := 6 + len(r.PayloadHash) + len(r.Scope) + len(r.Key)
	b = slices.Grow(b, headSize+identity+len(r.Result))
	b = append(append(b, byte(r.Version), byte(r.State)), r.Owner[:]...)
	for _, t := range [...]int64{r.CreatedAt, r.LeaseUntil, expiry} {
		b = binary.BigEndian.AppendUint64(b, uint64(t))
	}
	b = binary.BigEndian.AppendUint64(append(b, byte(r.Outcome)), uint64(r.Attempt))
	b = binary.BigEndian.AppendUint32(b, uint32(identity))
	b = appendField(appendField(appendField(b, r.PayloadHash), r.Scope), r.Key)
	return append(b, r.Result...)
}

func appendField[T model.Bytes | model.Text](b []byte, field T) []byte {
	return append(binary.BigEndian.AppendUint16(b, uint16(len(field))), field...)
}

// decode reads a value that appendRecord wrote. The record shares b's memory.
func decode(id model.ID, b []byte) (*model.Record, error) {
	if len(b) < headSize {
		return nil, errCorrupt
	}
	number := func(at int) int64 { return int64(binary.BigEndian.Uint64(b[at:])) }
	r := &model.Record{
		ID: id, Version: int16(b[0]), State: model.State(b[1]), Owner: model.Token(b[2:18]),
		CreatedAt: number(18), LeaseUntil: number(26), ExpiresAt: number(34),
		Outcome: model.Outcome(b[42]), Attempt: number(43),
	}
	if r.ExpiresAt == never {
		r.ExpiresAt = model.Never
	}
	end := headSize + int64(binary.BigEndian.Uint32(b[51:]))
	if end > int64(len(b)) {
		return nil, errCorrupt
	}
	var fields [3][]byte
	rest := b[headSize:end]
	for i := range fields {
		if len(rest) < 2 || len(rest)-2 < int(binary.BigEndian.Uint16(rest)) {
			return nil, errCorrupt
		}
		n := 2 + int(binary.BigEndian.Uint16(rest))
		fields[i], rest = rest[2:n], rest[n:]
	}
	r.PayloadHash, r.Scope, r.Key, r.Result = fields[0], model.Text(fields[1]), model.Text(fields[2]), b[end:]
	return r, nil
}
