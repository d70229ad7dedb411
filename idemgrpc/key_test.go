package idemgrpc_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/idemgrpc"
)

// selectKeyBySize returns a key, an invalid key, no key or an error, by the request's ResponseSize.
func selectKeyBySize(_ context.Context, request proto.Message) (string, error) {
	size := request.(*pb.SimpleRequest).GetResponseSize()
	if size < 0 {
		return "", errors.New("the size is negative")
	}
	return []string{"", "a", "a", " "}[size], nil
}

func TestOptionsKey_ReadsKeyFromRequest(t *testing.T) {
	for _, inTx := range []bool{false, true} {
		r, ctx := newRig(t, &idemgrpc.Options{Key: selectKeyBySize, Transaction: inTx}, nil), t.Context()
		assert.Equal(t, "run 1", r.call(ctx, 1, "user", "ann"))
		assert.Equal(t, "run 1 again", r.call(ctx, 1, "user", "ann", "idempotency-key", "ignored"))
		assert.Equal(t, "InvalidArgument MISMATCH", r.call(ctx, 2, "user", "ann"))
		assert.Equal(t, "InvalidArgument INVALID_KEY", r.call(ctx, 3, "user", "ann"))
		assert.Equal(t, "InvalidArgument INVALID_KEY", r.call(ctx, -1, "user", "ann"))
		assert.Equal(t, "Unauthenticated NO_SCOPE", r.call(ctx, 1))
		assert.Equal(t, []string{"run 2", "run 3"}, []string{r.call(ctx, 0), r.call(ctx, 0)})
	}
	r := newRig(t, &idemgrpc.Options{Key: selectKeyBySize, Required: true}, nil)
	assert.Equal(t, "InvalidArgument INVALID_KEY", r.call(t.Context(), 0, "user", "ann"))
	_, err := idemgrpc.New(r.store, idemgrpc.SingleTenant, &idemgrpc.Options{Key: selectKeyBySize, Metadata: "request-id"})
	require.ErrorContains(t, err, "Options.Key and Options.Metadata")
}

func TestGateway_WarnsOnceForCallWithoutKey(t *testing.T) {
	var logged bytes.Buffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&logged, nil)))

	r := newRig(t, nil, nil)
	r.call(t.Context(), 0)
	r.send("k", "grpcgateway-user-agent", "curl")
	assert.Empty(t, logged.String())
	for range 2 {
		r.call(t.Context(), 0, "grpcgateway-user-agent", "curl")
	}
	assert.Equal(t, 1, strings.Count(logged.String(), "WithIncomingHeaderMatcher"))
	assert.Contains(t, logged.String(), pb.TestService_UnaryCall_FullMethodName)
}
