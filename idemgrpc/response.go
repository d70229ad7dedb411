package idemgrpc

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/response"
)

// Response is the response to a unary call as the interceptor stores and replays it.
type Response struct {
	// Message is the method's reply. It is set if and only if the status is OK.
	Message proto.Message
	// Status is the call's status. Nil means OK.
	Status          *status.Status
	Header, Trailer metadata.MD
}

// EncodeResponse returns r as the result of one of the interceptor's keys, for
// Store.MarkDone, Store.ReplaceResult or ResolveDone. A retry then replays r. It is an
// error if r cannot be sent, or has metadata that a replay omits, such as set-cookie.
func EncodeResponse(r Response) (idempotency.Raw, error) {
	code := r.Status.Code()
	switch {
	case code > codes.Unauthenticated:
		return nil, fmt.Errorf("idemgrpc: Response.Status has the unknown code %d", code)
	case code == codes.OK && r.Message == nil:
		return nil, errors.New("idemgrpc: a response with the status OK needs a Message")
	case code != codes.OK && r.Message != nil:
		return nil, fmt.Errorf("idemgrpc: a response with the status %v must have no Message", code)
	}
	body, err := encodeBody(r.Message, r.Status)
	if err = errors.Join(err, checkMetadata(r.Header), checkMetadata(r.Trailer)); err != nil {
		return nil, fmt.Errorf("idemgrpc: %w", err)
	}
	fields := appendFields(appendFields(nil, response.Add, r.Header), response.Trailer, r.Trailer)
	return (&response.Stored{Code: int(code), Fields: fields, Body: body}).Encode(), nil
}

// DecodeResponse decodes the result of one of the interceptor's keys. That is
// Record.Result, or Record.Err.Detail for an error status in transaction mode. The program
// must link the message's type.
func DecodeResponse(data []byte) (r Response, err error) {
	stored, err := response.Decode(data)
	if err == nil {
		r, err = decodeStored(stored)
	}
	if err != nil {
		return Response{}, fmt.Errorf("idemgrpc: %w", err)
	}
	return r, nil
}

var (
	metadataKeyPattern  = regexp.MustCompile(`^[-0-9a-z_.]+$`)
	metadataTextPattern = regexp.MustCompile(`^[ -~]*$`)
)

// checkMetadata returns an error if a replay cannot have md.
func checkMetadata(md metadata.MD) error {
	for key, values := range md {
		switch {
		case !metadataKeyPattern.MatchString(key):
			return fmt.Errorf("the metadata key %q may contain only [-0-9a-z_.]", key)
		case key == cookieKey || strings.HasPrefix(key, "grpc-"):
			return fmt.Errorf("the metadata key %q is reserved or never replayed: remove it", key)
		case !strings.HasSuffix(key, "-bin") && !metadataTextPattern.MatchString(strings.Join(values, "")):
			return fmt.Errorf("the metadata key %q needs the suffix -bin for a value that is not printable ASCII", key)
		}
	}
	return nil
}

// cookieKey is the metadata that is never stored, because it belongs to one session.
const cookieKey = "set-cookie"

// appendFields appends a copy of the replayable entries of md.
func appendFields(fields []response.Field, kind response.FieldKind, md metadata.MD) []response.Field {
	for _, key := range slices.Sorted(maps.Keys(md)) {
		if key != cookieKey {
			fields = append(fields, response.Field{Kind: kind, Name: key, Values: slices.Clone(md[key])})
		}
	}
	return fields
}

// encodeBody encodes s if it is an error, and otherwise reply as an Any.
func encodeBody(reply any, s *status.Status) ([]byte, error) {
	if s.Code() != codes.OK {
		return proto.Marshal(s.Proto())
	}
	message, _ := reply.(proto.Message)
	wrapped, err := anypb.New(message)
	if err != nil {
		return nil, err
	}
	return proto.Marshal(wrapped)
}

// decodeStored returns a response whose Header and Trailer are not nil.
func decodeStored(stored *response.Stored) (r Response, err error) {
	if stored.Code == int(codes.OK) {
		var wrapped anypb.Any
		if err = proto.Unmarshal(stored.Body, &wrapped); err == nil {
			r.Message, err = wrapped.UnmarshalNew()
		}
	} else {
		var s spb.Status
		err = proto.Unmarshal(stored.Body, &s)
		if stored.IsHTTP() || int(s.GetCode()) != stored.Code {
			err = errors.New("the stored result is not a gRPC response")
		}
		r.Status = status.FromProto(&s)
	}
	r.Header, r.Trailer = metadata.MD{}, metadata.MD{}
	for _, f := range stored.Fields {
		if f.Kind == response.Trailer {
			r.Trailer.Append(f.Name, f.Values...)
		} else {
			r.Header.Append(f.Name, f.Values...)
		}
	}
	return r, err
}
