package idemgrpc_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/repository/memrepo"
)

type userKey struct{}

// auth stands for the application's authentication and authorisation.
func auth(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	return next(context.WithValue(ctx, userKey{}, "ann"), request)
}

type bank struct {
	pb.UnimplementedTestServiceServer
	charges int
}

func (b *bank) UnaryCall(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	b.charges++
	return &pb.SimpleResponse{Username: fmt.Sprint("charge ", b.charges)}, nil
}

func ExampleNew() {
	store, _ := idempotency.New(memrepo.New(nil), nil)

	user := func(ctx context.Context) (string, error) {
		name, _ := ctx.Value(userKey{}).(string)
		return name, nil
	}
	once, err := idemgrpc.New(store, user, nil)
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(auth, once))

	ctx := context.Background()
	pb.RegisterTestServiceServer(server, &bank{})
	listener, _ := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	conn, _ := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	defer conn.Close()

	ctx = metadata.AppendToOutgoingContext(ctx, "idempotency-key", "order-42")
	for range 2 {
		reply, err := pb.NewTestServiceClient(conn).UnaryCall(ctx, &pb.SimpleRequest{})
		fmt.Println(reply.GetUsername(), err)
	}
	// Output:
	// charge 1 <nil>
	// charge 1 <nil>
}

func ExampleOptions_requestID() {
	store, _ := idempotency.New(memrepo.New(nil), nil)

	requestID := func(_ context.Context, request proto.Message) (string, error) {
		if r, ok := request.(interface{ GetRequestId() string }); ok {
			return r.GetRequestId(), nil
		}
		return "", nil
	}
	once, err := idemgrpc.New(store, idemgrpc.SingleTenant, &idemgrpc.Options{Key: requestID})
	if err != nil {
		log.Fatal(err)
	}

	service, info := &bank{}, &grpc.UnaryServerInfo{FullMethod: "/shop.Bank/Pay"}
	pay := func(ctx context.Context, _ any) (any, error) { return service.UnaryCall(ctx, nil) }
	for _, id := range []string{"order-42", "order-42", "order-43"} {
		reply, err := once(context.Background(), &errdetails.RequestInfo{RequestId: id}, info, pay)
		fmt.Println(reply.(*pb.SimpleResponse).GetUsername(), err)
	}
	// Output:
	// charge 1 <nil>
	// charge 1 <nil>
	// charge 2 <nil>
}
