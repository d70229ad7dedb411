package clients

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"connectrpc.com/connect/v2/connectproto"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

func callOnce[In, Out proto.Message](ctx context.Context, once grpc.UnaryServerInterceptor, in In,
	handler func(context.Context, In) (Out, error),
) (Out, error) {
	call, _ := connect.CallInfoForServerContext(ctx)
	ctx = metadata.NewIncomingContext(ctx, metadata.MD{"idempotency-key": call.RequestHeader().Values("Idempotency-Key")})
	info := &grpc.UnaryServerInfo{FullMethod: call.Spec.Procedure}
	reply, err := once(ctx, in, info, func(ctx context.Context, _ any) (any, error) {
		out, err := handler(ctx, in)
		return out, convertToStatus(err)
	})
	out, _ := reply.(Out)
	return out, convertToConnectError(err)
}

// convertToStatus keeps what connect-go would send of err: the code, message and details of a
// local *connect.Error, and nothing of any other error.
func convertToStatus(err error) error {
	if err == nil {
		return nil
	}
	connectErr, ok := errors.AsType[*connect.Error](err)
	if !ok || connectErr.IsRemote() {
		slog.Error("the handler failed", "error", err)
		return status.Error(codes.Unknown, "")
	}
	s := &spb.Status{Code: int32(connectErr.Code()), Message: connectErr.Message()}
	for _, detail := range connectErr.Details() {
		s.Details = append(s.Details, connectproto.ErrorDetailToAny(detail))
	}
	return status.ErrorProto(s)
}

// convertToConnectError is the inverse of convertToStatus.
func convertToConnectError(err error) error {
	if err == nil {
		return nil
	}
	s := status.Convert(err).Proto()
	connectErr := connect.NewError(connect.Code(s.GetCode()), s.GetMessage())
	for _, detail := range s.GetDetails() {
		connectErr = connectErr.WithDetail(&connect.ErrorDetail{Type: string(detail.MessageName()), Value: detail.GetValue()})
	}
	return connectErr
}

// startConnectService serves a method that echoes its request, or fails with handlerErr. It
// returns a function that calls the method, and the number of times that the handler ran.
func startConnectService(t *testing.T, handlerErr error, protocol ...connecthttp.Option) (func(key, text string) (string, error), *atomic.Int32) {
	var runCount atomic.Int32
	once, server, mux := newInterceptor(t), connect.NewServer(), http.NewServeMux()
	pay := func(_ context.Context, in *wrapperspb.StringValue) (*wrapperspb.StringValue, error) {
		runCount.Add(1)
		return in, handlerErr
	}
	spec := connect.Spec{StreamType: connect.StreamTypeUnary, Procedure: "/Bank/Pay"}
	server.Register(connect.Method{Spec: spec, Handler: func(ctx context.Context, _ connect.Spec, stream connect.ServerStream) error {
		in := &wrapperspb.StringValue{}
		if err := stream.Receive(in); err != nil {
			return err
		}
		out, err := callOnce(ctx, once, in, pay)
		if err != nil {
			return err
		}
		return stream.Send(out)
	}})
	connecthttp.Mount(mux, server)
	httpServer := httptest.NewTestServer(t, mux)
	httpServer.EnableHTTP2 = true
	client := connect.NewClient(connecthttp.NewTransport(httpServer.Client(), "https://bank.example", protocol...))
	return func(key, text string) (string, error) {
		ctx, call := connect.NewClientContext(t.Context())
		if key != "" {
			call.RequestHeader().Set("Idempotency-Key", key)
		}
		var out wrapperspb.StringValue
		err := client.CallUnary(ctx, spec, wrapperspb.String(text), &out)
		return out.GetValue(), err
	}, &runCount
}

// requireReason returns the reason in the ErrorInfo of err, which must have expectedCode.
func requireReason(t *testing.T, err error, expectedCode connect.Code) string {
	t.Helper()
	connectErr, _ := errors.AsType[*connect.Error](err)
	require.Equal(t, expectedCode, connectErr.Code(), "%v", err)
	detail, err := connectproto.UnmarshalErrorDetail(connectErr.Details()[0])
	require.NoError(t, err)
	return detail.(*errdetails.ErrorInfo).GetReason()
}

func TestConnect_ReplaysInEachProtocol(t *testing.T) {
	detail, err := connectproto.NewErrorDetail(&errdetails.ErrorInfo{Reason: "NO_FUNDS"})
	require.NoError(t, err)
	declined := connect.NewError(connect.CodeFailedPrecondition, "declined").WithDetail(detail)
	for _, c := range []struct {
		name     string
		protocol []connecthttp.Option
	}{
		{"Connect", nil},
		{"JSON", []connecthttp.Option{connecthttp.WithProtoJSON()}},
		{"GRPC", []connecthttp.Option{connecthttp.WithGRPC()}},
		{"GRPCWeb", []connecthttp.Option{connecthttp.WithGRPCWeb()}},
	} {
		t.Run(c.name+"/Reply", func(t *testing.T) {
			invoke, runCount := startConnectService(t, nil, c.protocol...)
			for _, key := range []string{"order-42", "order-42", ""} {
				reply, err := invoke(key, "500")
				require.NoError(t, err)
				assert.Equal(t, "500", reply)
			}
			_, err := invoke("order-42", "900")
			assert.Equal(t, "MISMATCH", requireReason(t, err, connect.CodeInvalidArgument))
			assert.EqualValues(t, 2, runCount.Load())
		})
		t.Run(c.name+"/Error", func(t *testing.T) {
			invoke, runCount := startConnectService(t, declined, c.protocol...)
			for range 2 {
				_, err := invoke("order-42", "500")
				assert.Equal(t, "NO_FUNDS", requireReason(t, err, connect.CodeFailedPrecondition))
				require.EqualError(t, err, "failed_precondition: declined")
			}
			assert.EqualValues(t, 1, runCount.Load())
		})
	}
}

func TestConnect_InternalErrorIsHiddenAndAbandonsKey(t *testing.T) {
	for _, handlerErr := range []error{errors.New("secret"), connect.NewError(connect.CodeNotFound, "secret").WithRemote()} {
		invoke, runCount := startConnectService(t, handlerErr)
		_, err := invoke("order-42", "500")
		require.EqualError(t, err, "unknown")
		_, err = invoke("order-42", "500")
		assert.Equal(t, "ABANDONED", requireReason(t, err, connect.CodeFailedPrecondition))
		assert.EqualValues(t, 1, runCount.Load())
	}
}
