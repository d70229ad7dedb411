package clients

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/repository/memrepo"
)

var plaintext = grpc.WithTransportCredentials(insecure.NewCredentials())

func newMemoryStore(t *testing.T) *idempotency.Store {
	store, err := idempotency.New(memrepo.New(nil), nil)
	require.NoError(t, err)
	return store
}

// newInterceptor returns a server interceptor that answers a concurrent duplicate at once.
func newInterceptor(t *testing.T) grpc.UnaryServerInterceptor {
	once, err := idemgrpc.New(newMemoryStore(t), idemgrpc.SingleTenant, &idemgrpc.Options{Wait: -1})
	require.NoError(t, err)
	return once
}

func listenOnLoopback(t *testing.T) *net.TCPListener {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener
}

// handlerFunc is a service's logic, whatever its protocol.
type handlerFunc func(context.Context) (reply string, err error)

// service is a gRPC service that replies with the result of handle.
type service struct {
	pb.UnimplementedTestServiceServer
	handle   handlerFunc
	runCount atomic.Int32
}

func (s *service) UnaryCall(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	s.runCount.Add(1)
	reply, err := s.handle(ctx)
	return &pb.SimpleResponse{Username: reply}, err
}
