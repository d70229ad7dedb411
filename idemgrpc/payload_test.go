package idemgrpc_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/typepb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/repository/memrepo"
)

const payMethod = "/shop.Bank/Pay"

// packMap returns an Any that holds a map, whose entries are encoded in the order of keys.
func packMap(t *testing.T, keys ...string) *anypb.Any {
	packed := &anypb.Any{TypeUrl: "type.googleapis.com/google.rpc.ErrorInfo"}
	for _, key := range keys {
		entry, err := proto.Marshal(&errdetails.ErrorInfo{Metadata: map[string]string{key: "1"}})
		require.NoError(t, err)
		packed.Value = append(packed.Value, entry...)
	}
	return packed
}

func packMessage(t *testing.T, message proto.Message) *anypb.Any {
	packed, err := anypb.New(message)
	require.NoError(t, err)
	return packed
}

func computePayload(t *testing.T, request proto.Message) any {
	payload, err := idemgrpc.Payload(payMethod, request)
	require.NoError(t, err)
	return payload
}

// marshalAsReleased is the default payload of the releases that did not normalise an Any.
func marshalAsReleased(method string, request proto.Message) (any, error) {
	return proto.MarshalOptions{Deterministic: true}.MarshalAppend([]byte(method+"\x00"), request)
}

func TestPayload_NormalizesAnyOfKnownType(t *testing.T) {
	for _, c := range []struct {
		name string
		wrap func(*anypb.Any) proto.Message
	}{
		{"request", func(a *anypb.Any) proto.Message { return a }},
		{"field", func(a *anypb.Any) proto.Message { return &typepb.Option{Value: a} }},
		{"list", func(a *anypb.Any) proto.Message { return &spb.Status{Details: []*anypb.Any{{}, a}} }},
		{"submessage", func(a *anypb.Any) proto.Message { return &typepb.Type{Options: []*typepb.Option{{Value: a}}} }},
		{"nested Any", func(a *anypb.Any) proto.Message { return packMessage(t, &typepb.Option{Value: a}) }},
	} {
		t.Run(c.name, func(t *testing.T) {
			request := c.wrap(packMap(t, "b", "a"))
			assert.Equal(t, computePayload(t, c.wrap(packMap(t, "a", "b"))), computePayload(t, request))
			assert.NotEqual(t, computePayload(t, c.wrap(packMap(t, "a", "c"))), computePayload(t, request))
			sent, _ := marshalAsReleased("", c.wrap(packMap(t, "b", "a")))
			received, _ := marshalAsReleased("", request)
			assert.Equal(t, sent, received, "Payload must not modify the request")
		})
	}
}

func TestPayload_OtherMessagesKeepReleasedBytes(t *testing.T) {
	assert.Equal(t, []byte(payMethod+"\x00\x0a\x01r\x1a\x06\x0a\x01a\x12\x011\x1a\x06\x0a\x01b\x12\x012"),
		computePayload(t, &errdetails.ErrorInfo{Reason: "r", Metadata: map[string]string{"b": "2", "a": "1"}}))

	unknownType, malformed, tooDeep := packMap(t, "b", "a"), packMap(t, "b", "a"), packMap(t, "b", "a")
	unknownType.TypeUrl += "V2"
	malformed.Value = slices.Concat(malformed.Value, []byte{0xff})
	for range 100 {
		tooDeep = packMessage(t, tooDeep)
	}
	for _, request := range []proto.Message{
		nil, (*spb.Status)(nil), &anypb.Any{}, unknownType, malformed, tooDeep, packMap(t, "a", "b"), packMessage(t, wrapperspb.String("x")),
	} {
		expected, err := marshalAsReleased(payMethod, request)
		require.NoError(t, err)
		assert.Equal(t, expected, computePayload(t, request))
	}
}

func TestPayload_UnhashableResultIsInvalidArgument(t *testing.T) {
	r := newRig(t, &idemgrpc.Options{Payload: func(string, proto.Message) (any, error) { return "\xff", nil }}, nil)
	assert.Equal(t, "InvalidArgument INVALID_REQUEST", r.send("k"))
}

// callInterceptor calls interceptor with the key k, without a server.
func callInterceptor(ctx context.Context, interceptor grpc.UnaryServerInterceptor, request any, handler grpc.UnaryHandler) (any, error) {
	ctx = metadata.NewIncomingContext(ctx, metadata.Pairs("idempotency-key", "k"))
	return interceptor(ctx, request, &grpc.UnaryServerInfo{FullMethod: payMethod}, handler)
}

func TestPayload_ReleasedRecordWithAnyStillMatches(t *testing.T) {
	store, err := idempotency.New(memrepo.New(nil), nil)
	require.NoError(t, err)
	released, err := idemgrpc.New(store, idemgrpc.SingleTenant, &idemgrpc.Options{Rerun: true, Payload: marshalAsReleased})
	require.NoError(t, err)
	current, err := idemgrpc.New(store, idemgrpc.SingleTenant, &idemgrpc.Options{Rerun: true})
	require.NoError(t, err)

	var derivedKeys []string
	handler := func(ctx context.Context, _ any) (any, error) {
		derivedKeys = append(derivedKeys, idempotency.DeriveKey(ctx, "charge"))
		if len(derivedKeys) == 1 {
			return nil, errors.New("connection reset")
		}
		return wrapperspb.String(fmt.Sprint("run ", len(derivedKeys))), nil
	}
	_, err = callInterceptor(t.Context(), released, packMap(t, "b", "a"), handler)
	require.EqualError(t, err, "connection reset")
	for range 2 { // The first is a rerun, and the second a replay.
		reply, err := callInterceptor(t.Context(), current, packMap(t, "b", "a"), handler)
		require.NoError(t, err)
		assert.Equal(t, "run 2", reply.(*wrapperspb.StringValue).GetValue())
	}
	assert.Equal(t, derivedKeys[0], derivedKeys[1])
	_, err = callInterceptor(t.Context(), current, packMap(t, "c", "a"), handler)
	require.ErrorContains(t, err, "different request")
}
