package idemgrpc_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/repository/memrepo"
)

// scriptedService passes the nth call to the nth handler, and the rest to the last one.
type scriptedService struct {
	pb.UnimplementedTestServiceServer
	client pb.TestServiceClient
	script []func(context.Context) error

	mu    sync.Mutex
	keys  []string
	times []time.Time
}

func (s *scriptedService) EmptyCall(ctx context.Context, _ *pb.Empty) (*pb.Empty, error) {
	s.mu.Lock()
	handler := s.script[min(len(s.keys), len(s.script)-1)]
	s.keys = append(s.keys, strings.Join(metadata.ValueFromIncomingContext(ctx, "idempotency-key"), ","))
	s.times = append(s.times, time.Now())
	s.mu.Unlock()
	return &pb.Empty{}, handler(ctx)
}

func (s *scriptedService) invoke(ctx context.Context, options ...grpc.CallOption) error {
	_, err := s.client.EmptyCall(ctx, &pb.Empty{}, options...)
	return err
}

func newScriptedService(t *testing.T, o *idemgrpc.ClientOptions, script ...func(context.Context) error) *scriptedService {
	listener, server := bufconn.Listen(1<<16), grpc.NewServer()
	s := &scriptedService{script: script, client: dialWithInterceptor(t, listener, o)}
	pb.RegisterTestServiceServer(server, s)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return s
}

func dialWithInterceptor(t *testing.T, listener *bufconn.Listener, o *idemgrpc.ClientOptions) pb.TestServiceClient {
	conn, err := grpc.NewClient("passthrough:///bank",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(idemgrpc.NewClientInterceptor(o)))
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return pb.NewTestServiceClient(conn)
}

// replyWith returns a handler. It sets RetryInfo unless retryDelay is 0, and a pushback
// trailer for each element of pushback.
func replyWith(code codes.Code, retryDelay time.Duration, pushback ...string) func(context.Context) error {
	return func(ctx context.Context) error {
		_ = grpc.SetTrailer(ctx, metadata.MD{"grpc-retry-pushback-ms": pushback})
		s := status.New(code, "scripted")
		if retryDelay != 0 {
			s, _ = s.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(retryDelay)})
		}
		return s.Err()
	}
}

func TestClientInterceptor_ClassifiesStatus(t *testing.T) {
	const noRetry, initialBackoff = 0, 100 * time.Millisecond
	for _, c := range []struct {
		name          string
		failure       func(context.Context) error
		expectedDelay time.Duration
	}{
		{"Unavailable", replyWith(codes.Unavailable, 0), initialBackoff},
		{"ProxyTimeout", replyWith(codes.DeadlineExceeded, 0), initialBackoff},
		{"RetryInfo", replyWith(codes.Aborted, 3*time.Second), 3 * time.Second},
		{"Pushback", replyWith(codes.ResourceExhausted, 0, "2500"), 2500 * time.Millisecond},
		{"PushbackOverridesRetryInfo", replyWith(codes.Unavailable, time.Second, "4000"), 4 * time.Second},
		{"NegativePushback", replyWith(codes.Unavailable, time.Second, "-1"), noRetry},
		{"RepeatedPushback", replyWith(codes.Unavailable, 0, "1", "2"), noRetry},
		{"DelayOverLimit", replyWith(codes.Unavailable, time.Hour), noRetry},
		{"AbortedWithoutDelay", replyWith(codes.Aborted, 0), noRetry},
		{"ResourceExhaustedWithoutDelay", replyWith(codes.ResourceExhausted, 0), noRetry},
		{"Abandoned", replyWith(codes.FailedPrecondition, time.Second), noRetry},
		{"NoResult", replyWith(codes.AlreadyExists, time.Second), noRetry},
		{"Mismatch", replyWith(codes.InvalidArgument, time.Second), noRetry},
		{"Internal", replyWith(codes.Internal, 0), noRetry},
		{"Replay", func(ctx context.Context) error {
			_ = grpc.SetHeader(ctx, metadata.Pairs("idempotent-replayed", "true"))
			return status.Error(codes.Unavailable, "scripted")
		}, noRetry},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newScriptedService(t, nil, c.failure, replyWith(codes.OK, 0))
				err := s.invoke(t.Context())
				if c.expectedDelay == noRetry {
					assert.Equal(t, "scripted", status.Convert(err).Message())
					assert.Len(t, s.keys, 1)
					return
				}
				require.NoError(t, err)
				require.NoError(t, idempotency.CheckKey(s.keys[0]))
				assert.Equal(t, []string{s.keys[0], s.keys[0]}, s.keys)
				assert.InDelta(t, c.expectedDelay, s.times[1].Sub(s.times[0]), float64(initialBackoff/2+1))
			})
		})
	}
}

func TestClientInterceptor_RetriesResetStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		keys := make(chan string, 2)
		listener := bufconn.Listen(1 << 16)
		proxy := &http.Server{Protocols: new(http.Protocols), Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			keys <- r.Header.Get("Idempotency-Key")
			panic(http.ErrAbortHandler)
		})}
		proxy.Protocols.SetUnencryptedHTTP2(true)
		go func() { _ = proxy.Serve(listener) }()
		defer proxy.Close()
		_, err := dialWithInterceptor(t, listener, &idemgrpc.ClientOptions{MaxAttempts: 2}).EmptyCall(t.Context(), &pb.Empty{})
		assert.Equal(t, codes.Internal, status.Code(err))
		require.Len(t, keys, 2)
		firstKey := <-keys
		assert.Equal(t, firstKey, <-keys)
	})
}

func TestClientInterceptor_StopsRetrying(t *testing.T) {
	for _, c := range []struct {
		name                 string
		options              idemgrpc.ClientOptions
		timeout, cancelAfter time.Duration
		expectedCode         codes.Code
		expectedAttemptCount int
	}{
		{"Default", idemgrpc.ClientOptions{}, time.Hour, time.Hour, codes.Aborted, 7},
		{"MaxElapsed", idemgrpc.ClientOptions{MaxElapsed: 25 * time.Second}, time.Hour, time.Hour, codes.Aborted, 3},
		{"Deadline", idemgrpc.ClientOptions{}, 15 * time.Second, time.Hour, codes.Aborted, 2},
		{"CancelledInBackoff", idemgrpc.ClientOptions{}, time.Hour, 15 * time.Second, codes.Canceled, 2},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newScriptedService(t, &c.options, replyWith(codes.Aborted, 0, "10000"))
				ctx, cancel := context.WithTimeout(t.Context(), c.timeout)
				defer cancel()
				time.AfterFunc(c.cancelAfter, cancel)
				var trailer metadata.MD
				assert.Equal(t, c.expectedCode, status.Code(s.invoke(ctx, grpc.Trailer(&trailer))))
				assert.Len(t, s.keys, c.expectedAttemptCount)
				assert.Equal(t, []string{"10000"}, trailer["grpc-retry-pushback-ms"])
			})
		})
	}
}

func TestClientInterceptor_SelectsKey(t *testing.T) {
	const method = pb.TestService_EmptyCall_FullMethodName
	for _, c := range []struct {
		name            string
		options         idemgrpc.ClientOptions
		metadataPairs   []string
		expectedPattern string // It matches the keys of all attempts.
	}{
		{"CallerKey", idemgrpc.ClientOptions{}, []string{"Idempotency-Key", "order-42"}, `^order-42 order-42$`},
		{"EmptyKey", idemgrpc.ClientOptions{}, []string{"idempotency-key", ""}, `^\w{26} \w{26}$`},
		{"OtherEntry", idemgrpc.ClientOptions{Metadata: "Request-ID"}, nil, `^ $`},
		{"ListedMethod", idemgrpc.ClientOptions{Methods: []string{method}}, nil, `^\w{26} \w{26}$`},
		{"UnlistedMethod", idemgrpc.ClientOptions{Methods: []string{"/bank.Bank/Pay"}}, nil, `^$`},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newScriptedService(t, &c.options, replyWith(codes.Unavailable, 0), func(ctx context.Context) error {
					assert.Equal(t, []string{"ann"}, metadata.ValueFromIncomingContext(ctx, "user"))
					assert.Equal(t, c.options.Metadata != "", len(metadata.ValueFromIncomingContext(ctx, "request-id")) == 1)
					return nil
				})
				_ = s.invoke(metadata.AppendToOutgoingContext(t.Context(), append(c.metadataPairs, "user", "ann")...))
				require.NotEmpty(t, s.keys)
				assert.Regexp(t, c.expectedPattern, strings.Join(s.keys, " "))
			})
		})
	}
}

func TestClientInterceptor_DerivesKeysInFn(t *testing.T) {
	store, err := idempotency.New(memrepo.New(nil), nil)
	require.NoError(t, err)
	s := newScriptedService(t, nil, replyWith(codes.OK, 0))
	for _, key := range []string{"order-1", "order-1", "order-2"} {
		_, err := idempotency.Do(t.Context(), store, idempotency.Request{Key: key, Rerun: true}, func(ctx context.Context) (int, error) {
			assert.NoError(t, s.invoke(ctx))
			assert.NoError(t, s.invoke(ctx))
			return 0, idempotency.Unknown(io.EOF)
		})
		require.ErrorIs(t, err, io.EOF)
	}
	assert.Equal(t, s.keys[0:2], s.keys[2:4])
	assert.Len(t, slices.Compact(slices.Sorted(slices.Values(s.keys))), 4)
}
