package idemgrpc_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/repository/memrepo"
)

// fastRetryPolicy would use all its attempts within milliseconds if the server sent no pushback.
const fastRetryPolicy = `{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 5, "initialBackoff": "0.001s",
	"maxBackoff": "0.001s", "backoffMultiplier": 1, "retryableStatusCodes": ["ABORTED", "INVALID_ARGUMENT"]}}]}`

func TestStatus_PushbackControlsRetryPolicy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, err := idempotency.New(memrepo.New(nil), nil)
		require.NoError(t, err)
		once, err := idemgrpc.New(store, idemgrpc.SingleTenant, &idemgrpc.Options{Wait: -1})
		require.NoError(t, err)
		var attemptCount atomic.Int32
		server := grpc.NewServer(grpc.ChainUnaryInterceptor(
			func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				attemptCount.Add(1)
				return next(ctx, request)
			},
			once,
			func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				time.Sleep(1500 * time.Millisecond)
				return next(ctx, request)
			},
		))
		pb.RegisterTestServiceServer(server, &bank{})
		listener := bufconn.Listen(1 << 16)
		go func() { _ = server.Serve(listener) }()
		defer server.Stop()
		conn, err := grpc.NewClient("passthrough:///bank", grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithDefaultServiceConfig(fastRetryPolicy),
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
		require.NoError(t, err)
		defer conn.Close()
		client, ctx := pb.NewTestServiceClient(conn), metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "k")

		go func() { _, _ = client.UnaryCall(ctx, &pb.SimpleRequest{}) }()
		synctest.Wait()
		attemptCount.Store(0)
		reply, err := client.UnaryCall(ctx, &pb.SimpleRequest{})
		assert.NoError(t, err)
		assert.Equal(t, "charge 1", reply.GetUsername())
		assert.EqualValues(t, 3, attemptCount.Swap(0), "the attempts are one second apart")

		_, err = client.UnaryCall(ctx, &pb.SimpleRequest{ResponseSize: 1})
		assert.Equal(t, codes.InvalidArgument, status.Code(err))
		assert.EqualValues(t, 1, attemptCount.Load(), "a mismatch is not retried")
	})
}
