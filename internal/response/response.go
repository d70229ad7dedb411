// Package response is the storage format of HTTP and gRPC responses. It imports nothing
// of this module, so that the root package can check the kind of a result.
package response

import (
	"encoding/binary"
	"errors"
	"strings"
)

// The kinds of result that an adapter replays. Running records store these values.
const (
	KindHTTP = "http"
	KindGRPC = "grpc"
)

// KindOf returns KindHTTP or KindGRPC if data is an encoded response, and "" otherwise.
func KindOf(data []byte) string {
	switch stored, err := Decode(data); {
	case err != nil:
		return ""
	case stored.IsHTTP():
		return KindHTTP
	}
	return KindGRPC
}

// KindOfLabel returns the kind of the adapter whose labels have the prefix of label, or "".
// It is for records of earlier releases, which have a label and no kind.
func KindOfLabel(label string) string {
	switch {
	case strings.HasPrefix(label, HTTPLabelPrefix):
		return KindHTTP
	case strings.HasPrefix(label, GRPCLabelPrefix):
		return KindGRPC
	}
	return ""
}

// ErrMalformed means that a stored result is not an encoded response.
var ErrMalformed = errors.New("the stored result is not an HTTP or gRPC response")

// The label of a key that an adapter reserved starts with one of these prefixes, as
// in "HTTP POST /payments" and "gRPC /pkg.Service/Method".
const (
	HTTPLabelPrefix = "HTTP "
	GRPCLabelPrefix = "gRPC "
)

// Stored is an HTTP or gRPC response as a record holds it.
//
// Its encoding is the record's result, as an idempotency.Raw. The exception is a
// failure in transaction mode, whose encoding is the Detail of an
// idempotency.FinalError, because that is how DoTx stores an answer without
// committing the handler's rows. Both forms replay in both modes.
type Stored struct {
	// Code is an HTTP status or a gRPC code.
	Code   int
	Fields []Field
	// Body is the HTTP body. For gRPC it is a google.protobuf.Any that holds the
	// message if Code is 0, and otherwise a google.rpc.Status.
	Body []byte
}

// IsHTTP reports whether r is an HTTP response rather than a gRPC reply. HTTP
// statuses start at 100, and gRPC codes end well below that.
func (r *Stored) IsHTTP() bool { return r.Code >= 100 }

// Field is an HTTP header or an entry of gRPC metadata.
type Field struct {
	Kind   FieldKind
	Name   string
	Values []string
}

// FieldKind says how a field is replayed. Its numbers are stored.
type FieldKind int

const (
	// Set replaces the header. With no values, it removes the header.
	Set FieldKind = 0
	// Add appends to the values that outer middleware gave the header.
	Add FieldKind = 1
	// Trailer is gRPC trailer metadata.
	Trailer FieldKind = 2
)

const (
	replyFormat = 1
	maxCode     = 999
)

// Encode returns r as it is stored, or nil if r is nil.
//
// It writes the format, the code and the number of fields. Each field follows as its
// kind, name, number of values and values. The body comes last. Numbers are uvarints,
// and each string is preceded by its length.
func (r *Stored) Encode() []byte {
	if r == nil {
		return nil
	}
	b := make([]byte, 0, 128+len(r.Body))
	number := func(n int) { b = binary.AppendUvarint(b, uint64(n)) }
	text := func(s string) {
		number(len(s))
		b = append(b, s...)
	}
	number(replyFormat)
	number(r.Code)
	number(len(r.Fields))
	for _, f := range r.Fields {
		number(int(f.Kind))
		text(f.Name)
		number(len(f.Values))
		for _, v := range f.Values {
			text(v)
		}
	}
	return append(b, r.Body...)
}

// Decode reads what Encode wrote. The reply's Body shares memory with b. If b is not
// a reply, the error is ErrMalformed.
func Decode(b []byte) (*Stored, error) {
	ok := true // Once this is false, number and text return zero values.
	number := func(limit int) int {
		n, size := binary.Uvarint(b)
		if ok = ok && size > 0 && n <= uint64(limit); !ok {
			return 0
		}
		b = b[size:]
		return int(n)
	}
	text := func() (s string) {
		n := number(len(b))
		if ok = ok && n <= len(b); ok {
			s, b = string(b[:n]), b[n:]
		}
		return s
	}
	known := number(replyFormat) == replyFormat
	r := &Stored{Code: number(maxCode)}
	for n := number(len(b)); n > 0 && ok; n-- {
		f := Field{Kind: FieldKind(number(int(Trailer))), Name: text()}
		for n := number(len(b)); n > 0 && ok; n-- {
			f.Values = append(f.Values, text())
		}
		r.Fields = append(r.Fields, f)
	}
	if !ok || !known {
		return nil, ErrMalformed
	}
	r.Body = b
	return r, nil
}
