// Package strictjson is encoding/json, except that it returns an error wherever
// encoding/json would silently lose part of a value. Stored results and payload hashes
// both depend on that.
//
// inspectType walks a type once and caches a graph of nodes. The checks of values and of
// stored JSON follow that graph.
//
// No error message quotes a value, because errors are logged and values are customer data.
package strictjson

import (
	"bytes"
	"encoding/json"
	jsonv2 "encoding/json/v2"
	"errors"
	"io"
	"reflect"
)

// Check returns an error, which names the field, if JSON would silently lose part of a
// value of type t. A type that json.Marshal rejects, such as a channel, passes, because
// that failure is not silent.
func Check(t reflect.Type) error {
	if t == nil {
		return nil
	}
	return inspectType(t).err
}

// Marshal returns the JSON of the result v. It also detects the losses that Check cannot:
// those in the dynamic type of an interface, and strings that are not valid UTF-8.
func Marshal(v any) ([]byte, error) {
	return marshalChecked(v, field.checkInResult)
}

// MarshalPayload is Marshal for a value that is hashed and never decoded. It also rejects
// a protobuf message, whose unknown fields the hash would not cover.
func MarshalPayload(v any) ([]byte, error) {
	return marshalChecked(v, field.check)
}

// marshalChecked returns the JSON of v, if checkField accepts each struct field in v.
func marshalChecked(v any, checkField func(field) error) ([]byte, error) {
	// json.Marshal runs first because it detects cycles, and walkValue does not.
	data, err := json.Marshal(v)
	if err != nil {
		return nil, redactError(err, reflect.TypeOf(v))
	}
	if v == nil {
		return data, nil
	}
	info := inspectType(reflect.TypeOf(v))
	// JSON replaces invalid UTF-8 with U+FFFD, so output without it came from valid strings.
	hasReplacement := bytes.Contains(data, []byte(`\ufffd`)) || bytes.Contains(data, []byte("\ufffd"))
	if hasReplacement || info.hasInterface || info.hasSkippedField || info.err != nil {
		if err := checkValue(reflect.ValueOf(v), info.root, checkField); err != nil {
			return nil, err
		}
	}
	return data, nil
}

// CheckOmitted returns an error, which names the field, if v contains a non-zero exported
// field that is tagged `json:"-"`. It does not look inside a type that has both a marshal
// and an unmarshal method, since those may encode the field.
func CheckOmitted(v any) error {
	if v == nil {
		return nil
	}
	info := inspectType(reflect.TypeOf(v))
	if !info.hasOmittedField && !info.hasInterface {
		return nil
	}
	if _, err := json.Marshal(v); err != nil { // This detects cycles.
		return redactError(err, reflect.TypeOf(v))
	}
	return walkValue(reflect.ValueOf(v), info.root, checkOmittedFields)
}

// IsRawBytes reports whether t is a byte slice that has no marshal method.
func IsRawBytes(t reflect.Type) bool {
	return isByteSlice(t) && findMarshalMethod(t, false) == ""
}

// Unmarshal decodes data into the zero value that v points to. A number in an interface becomes
// a json.Number, which loses no digit. It returns an error if data was evidently encoded
// from a different type, unless fields were only added or only removed.
func Unmarshal(data []byte, v any) error {
	t := reflect.TypeOf(v)
	if t == nil || t.Kind() != reflect.Pointer {
		return &json.InvalidUnmarshalError{Type: t}
	}
	info := inspectType(t.Elem())
	fitsType := !info.hasInterface && !info.hidesUnknownMembers && decodeExactly(data, v)
	if !fitsType {
		if err := decodeJSON(data, v, info.hasInterface); err != nil {
			return redactError(err, t)
		}
	}
	if (fitsType || !info.hasFixedShape) && !bytes.Contains(data, []byte("null")) {
		return nil
	}
	// The type is usually unchanged, and then v encodes to the same bytes.
	if encoded := marshalDecoded(v); encoded != nil && bytes.Equal(encoded, data) {
		return nil
	}
	var stored any
	if err := decodeJSON(data, &stored, true); err != nil {
		return redactError(err, t)
	}
	return checkStored(stored, info.root)
}

// exactOptions decode as encoding/json does, but reject an unknown member and an array of another
// length. They also skip the validation pass that serves only its way of reporting errors.
var exactOptions = jsonv2.JoinOptions(json.DefaultOptionsV1(), jsonv2.RejectUnknownMembers(true),
	json.UnmarshalArrayFromAnyLength(false), json.ReportErrorsWithLegacySemantics(false))

// decodeExactly reports whether data decodes under exactOptions. If not, it zeroes what v points to.
func decodeExactly(data []byte, v any) bool {
	if jsonv2.Unmarshal(data, v, exactOptions) == nil {
		return true
	}
	if target := reflect.ValueOf(v); !target.IsNil() {
		target.Elem().SetZero()
	}
	return false
}

// marshalDecoded returns the JSON of the decoded value v, or nil on an error or a panic.
// v lacks whatever was not stored, which its MarshalJSON may not expect.
func marshalDecoded(v any) (data []byte) {
	defer func() { _ = recover() }()
	data, _ = json.Marshal(v)
	return data
}

// decodeJSON uses a json.Decoder only for useNumber, because one doubles the allocations.
func decodeJSON(data []byte, v any, useNumber bool) error {
	if !useNumber {
		return json.Unmarshal(data, v)
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(v); err != nil {
		return err
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return &json.SyntaxError{Offset: decoder.InputOffset()}
	}
	return nil
}
