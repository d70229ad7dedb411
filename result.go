package idempotency

import (
	"bytes"
	"fmt"
	"reflect"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/strictjson"
	"github.com/idempotency/idempotency/model"
)

// Result is what the work returned, now or before.
type Result[T any] struct {
	Value T
	// Replayed means that an earlier call ran the work.
	Replayed bool
	// Stored means that a retry will get this value, or this final error. If it is false
	// after the work succeeded, the result cannot be stored or is still being written.
	Stored bool
}

// Codec turns results into bytes and back. Unmarshal is given a pointer.
//
// A codec may also have a method Check(reflect.Type) error, which refuses a result type
// before the work runs. The default codec refuses a type that JSON would not keep whole,
// such as a struct with an unexported field.
type Codec interface {
	Marshal(v any) ([]byte, error)
	Unmarshal(data []byte, v any) error
}

// Raw is a result that is stored as it is, whatever the codec. A nil Raw says that the
// work ran and has nothing to replay, so that a retry gets ErrNoResult.
type Raw []byte

type jsonCodec struct{}

func (jsonCodec) Check(t reflect.Type) error         { return strictjson.Check(t) }
func (jsonCodec) Marshal(v any) ([]byte, error)      { return strictjson.Marshal(v) }
func (jsonCodec) Unmarshal(data []byte, v any) error { return strictjson.Unmarshal(data, v) }

// checkType rejects a type whose values the codec would silently change.
func checkType[T any](s *Store) error {
	if reflect.TypeFor[T]() == reflect.TypeFor[Raw]() {
		return nil // It bypasses the codec.
	}
	if codec, ok := s.opts.Codec.(interface{ Check(reflect.Type) error }); ok {
		if err := codec.Check(reflect.TypeFor[T]()); err != nil {
			return fmt.Errorf("idempotency: a %s cannot be stored whole: %w", reflect.TypeFor[T](), err)
		}
	}
	return nil
}

// fnResult is what fn returned, both for its caller and for the engine.
type fnResult[T any] struct {
	value      T
	err        error
	certainty  certainty   // This is the certainty of err.
	final      *FinalError // It is err, if that is to be stored.
	completion engine.Completion
}

// encodeResult encodes what fn returned. The value that it keeps for the caller is the one
// that a replay will get, or fn's own if that cannot be stored.
func encodeResult[T any](s *Store, value T, err error) (r fnResult[T]) {
	if err == nil {
		r.value, r.completion = encodeValue(s, value)
		return r
	}
	class := classifyError(err)
	r.certainty = class.certainty
	if class.final == nil {
		r.err = isolateUnstoredError(err)
		r.completion = engine.Completion{Err: r.err, Retryable: class.certainty == retryable}
		return r
	}
	r.final = newStoredFinal(err, class.final)
	r.err, r.completion = r.final, s.newCompletion(model.FinalError, r.final.encode())
	return r
}

func encodeValue[T any](s *Store, value T) (T, engine.Completion) {
	if raw, ok := any(&value).(*Raw); ok {
		if *raw == nil {
			return value, engine.Completion{Outcome: model.NotStored}
		}
		return value, s.newCompletion(model.Value, bytes.Clone(*raw)) // The caller may change its own copy.
	}
	data, err := s.opts.Codec.Marshal(value)
	if err != nil {
		return value, engine.Completion{Outcome: model.NotStored, Err: err}
	}
	completion := s.newCompletion(model.Value, data)
	if completion.Err != nil {
		return value, completion
	}
	decoded, err := decodeValue[T](s, data)
	if err != nil {
		return value, engine.Completion{Outcome: model.NotStored, Err: err}
	}
	return decoded, completion
}

// newCompletion returns the completion that stores data, if it is within the limit.
func (s *Store) newCompletion(outcome model.Outcome, data []byte) engine.Completion {
	if len(data) > s.opts.MaxResult {
		return engine.Completion{
			Outcome: model.NotStored,
			Err:     fmt.Errorf("%w: %d bytes, and Options.MaxResult is %d", ErrResultTooLarge, len(data), s.opts.MaxResult),
		}
	}
	return engine.Completion{Outcome: outcome, Data: data}
}

// decodeValue does not keep data, which other callers may be decoding too.
func decodeValue[T any](s *Store, data []byte) (value T, err error) {
	if raw, ok := any(&value).(*Raw); ok {
		*raw = append(Raw{}, data...)
		return value, nil
	}
	if _, copies := s.opts.Codec.(jsonCodec); !copies {
		data = bytes.Clone(data)
	}
	err = s.opts.Codec.Unmarshal(data, &value)
	return value, err
}

// decodeResult returns a stored value or final error. If there is neither, its error is ErrNoResult.
func decodeResult[T any](s *Store, outcome model.Outcome, data []byte) (r fnResult[T], err error) {
	switch outcome {
	case model.Value:
		r.value, err = decodeValue[T](s, data)
	case model.FinalError:
		r.final, err = decodeFinal(data)
		r.err = r.final
	default:
		return r, ErrNoResult
	}
	if err != nil {
		return fnResult[T]{}, fmt.Errorf("%w that this call can use: it does not decode as a %s: %w", ErrNoResult, reflect.TypeFor[T](), err)
	}
	return r, nil
}
