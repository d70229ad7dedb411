package idemgrpc_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/idemgrpc"
)

func TestEncodeResponse_ResolvesAbandonedKey(t *testing.T) {
	r := newRig(t, nil, nil)
	for _, c := range []struct {
		expected string
		response idemgrpc.Response
	}{
		{"resolved", idemgrpc.Response{Message: &pb.SimpleResponse{Username: "resolved"}}},
		{"FailedPrecondition", idemgrpc.Response{Status: status.New(codes.FailedPrecondition, "declined")}},
	} {
		r.send(c.expected, "code", "13")
		require.Error(t, r.store.Scope("ann").MarkDone(t.Context(), c.expected, []byte("\x01\xc9\x01\x00")), "an HTTP 201 is not a gRPC response")
		c.response.Header, c.response.Trailer = metadata.Pairs("run", "7"), metadata.Pairs("run-bin", "\x007")
		result, err := idemgrpc.EncodeResponse(c.response)
		require.NoError(t, err)
		require.NoError(t, r.store.Scope("ann").MarkDone(t.Context(), c.expected, result))
		assert.Equal(t, c.expected+" again", r.send(c.expected))
	}
}

func TestEncodeResponse_RejectsInvalidResponse(t *testing.T) {
	message := &pb.SimpleResponse{}
	for _, c := range []struct {
		expected string
		response idemgrpc.Response
	}{
		{"needs a Message", idemgrpc.Response{}},
		{"no Message", idemgrpc.Response{Message: message, Status: status.New(codes.NotFound, "")}},
		{"unknown code 200", idemgrpc.Response{Status: status.New(200, "")}},
		{"UTF-8", idemgrpc.Response{Message: &pb.SimpleResponse{Username: "\xff"}}},
		{"may contain only", idemgrpc.Response{Message: message, Header: metadata.MD{"A b": {"1"}}}},
		{"reserved", idemgrpc.Response{Message: message, Trailer: metadata.Pairs("grpc-status", "0")}},
		{"-bin", idemgrpc.Response{Message: message, Header: metadata.Pairs("note", "\n")}},
	} {
		_, err := idemgrpc.EncodeResponse(c.response)
		assert.ErrorContains(t, err, c.expected)
	}
}

func TestDecodeResponse_ReturnsStoredResponse(t *testing.T) {
	r := newRig(t, nil, nil)
	decode := func(key string) idemgrpc.Response {
		record, err := r.store.Scope("ann").Get(t.Context(), key)
		require.NoError(t, err)
		decoded, err := idemgrpc.DecodeResponse(record.Result)
		require.NoError(t, err)
		return decoded
	}
	r.send("ok")
	success := decode("ok")
	assert.Equal(t, "run 1", success.Message.(*pb.SimpleResponse).GetUsername())
	assert.Equal(t, []metadata.MD{{"run": {"1"}}, {"run-bin": {"\x001"}}}, []metadata.MD{success.Header, success.Trailer})
	r.send("missing", "code", "5")
	assert.EqualError(t, decode("missing").Status.Err(), "rpc error: code = NotFound desc = run 2")

	for _, other := range []string{"", `{"id":1}`, "\x01\xc9\x01\x00"} {
		_, err := idemgrpc.DecodeResponse([]byte(other))
		assert.ErrorContains(t, err, "gRPC response")
	}
}
