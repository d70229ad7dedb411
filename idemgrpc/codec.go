package idemgrpc

import (
	"bytes"
	"fmt"
	"reflect"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency/internal/strictjson"
)

// Codec is an idempotency.Options.Codec for work that returns a protobuf message. It keeps
// every field, oneofs included, which the default codec cannot. It stores any other result
// as the default codec does, and it reads whatever the default codec has stored.
//
// The interceptor does not need it.
type Codec struct{}

// messagePrefix precedes a stored message, which is an Any. No JSON text starts with it.
const messagePrefix = "\x00pb"

// Check returns an error if part of a result of type t would silently be lost.
func (Codec) Check(t reflect.Type) error {
	if isMessage(t) {
		return nil
	}
	if err := strictjson.Check(t); err != nil {
		return fmt.Errorf("idemgrpc.Codec uses JSON unless the whole result is a pointer to a message, and %w", err)
	}
	return nil
}

// Marshal encodes a result.
func (Codec) Marshal(v any) ([]byte, error) {
	if !isMessage(reflect.TypeOf(v)) || reflect.ValueOf(v).IsNil() {
		return strictjson.Marshal(v)
	}
	wrapped, err := anypb.New(v.(proto.Message))
	if err != nil {
		return nil, err
	}
	return proto.MarshalOptions{}.MarshalAppend([]byte(messagePrefix), wrapped)
}

// Unmarshal decodes a result into the value that v points to. It returns an error if the
// stored message is of another type.
func (Codec) Unmarshal(data []byte, v any) error {
	encoded, ok := bytes.CutPrefix(data, []byte(messagePrefix))
	if !ok {
		return strictjson.Unmarshal(data, v)
	}
	var wrapped anypb.Any
	if err := proto.Unmarshal(encoded, &wrapped); err != nil {
		return err
	}
	message, err := wrapped.UnmarshalNew()
	if err != nil {
		return fmt.Errorf("the stored %s: %w", wrapped.MessageName(), err)
	}
	target := reflect.Indirect(reflect.ValueOf(v))
	if !target.CanSet() || !reflect.TypeOf(message).AssignableTo(target.Type()) {
		return fmt.Errorf("the stored %s does not fit %T", wrapped.MessageName(), v)
	}
	target.Set(reflect.ValueOf(message))
	return nil
}

// isMessage is false for a struct that only embeds a message, whose other fields would be lost.
func isMessage(t reflect.Type) bool {
	if t == nil || t.Kind() != reflect.Pointer || t.Elem().Kind() != reflect.Struct || !t.Implements(reflect.TypeFor[proto.Message]()) {
		return false
	}
	for field := range t.Elem().Fields() {
		if field.Anonymous {
			return false
		}
	}
	return true
}
