package clients

import (
	"context"
	"crypto/rand"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/idemhttp"
)

func newGatewayMux() *runtime.ServeMux {
	forwardKey := runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) {
		if strings.EqualFold(name, "Idempotency-Key") {
			return name, true
		}
		return runtime.DefaultHeaderMatcher(name)
	})
	setRetryAfter := runtime.WithErrorHandler(func(ctx context.Context, mux *runtime.ServeMux, m runtime.Marshaler,
		w http.ResponseWriter, r *http.Request, err error,
	) {
		for _, detail := range status.Convert(err).Details() {
			if _, ok := detail.(*errdetails.RetryInfo); ok {
				w.Header().Set("Retry-After", "1")
			}
		}
		runtime.DefaultHTTPErrorHandler(ctx, mux, m, w, r, err)
	})
	return runtime.NewServeMux(forwardKey, setRetryAfter)
}

// startGateway serves s behind idemgrpc and mux, and returns the route's URL. The route makes
// the calls into the runtime package that a generated one makes.
func startGateway(t *testing.T, mux *runtime.ServeMux, s *service) string {
	listener, server := listenOnLoopback(t), grpc.NewServer(grpc.UnaryInterceptor(newInterceptor(t)))
	pb.RegisterTestServiceServer(server, s)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), plaintext)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })

	require.NoError(t, mux.HandlePath("POST", "/pay", func(w http.ResponseWriter, r *http.Request, _ map[string]string) {
		_, marshaler := runtime.MarshalerForRequest(mux, r)
		ctx, err := runtime.AnnotateContext(r.Context(), mux, r, pb.TestService_UnaryCall_FullMethodName)
		assert.NoError(t, err)
		var md runtime.ServerMetadata
		reply, err := pb.NewTestServiceClient(conn).UnaryCall(ctx, &pb.SimpleRequest{}, grpc.Header(&md.HeaderMD), grpc.Trailer(&md.TrailerMD))
		ctx = runtime.NewServerMetadataContext(ctx, md)
		if err != nil {
			runtime.HTTPError(ctx, mux, marshaler, w, r, err)
			return
		}
		runtime.ForwardResponseMessage(ctx, mux, marshaler, w, r, reply)
	}))
	gateway := httptest.NewServer(mux)
	t.Cleanup(gateway.Close)
	return gateway.URL + "/pay"
}

// postWithKey returns the header and body of a response that must have status 200.
func postWithKey(t *testing.T, transport http.RoundTripper, url string) (http.Header, string) {
	request, err := http.NewRequestWithContext(t.Context(), "POST", url, nil)
	require.NoError(t, err)
	request.Header.Set("Idempotency-Key", "order-42")
	response, err := transport.RoundTrip(request)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	assert.Equal(t, http.StatusOK, response.StatusCode, "%s", body)
	return response.Header, string(body)
}

func replyRandomly(context.Context) (string, error) { return rand.Text(), nil }

func TestGateway_DefaultMuxDropsKey(t *testing.T) {
	s := &service{handle: replyRandomly}
	url := startGateway(t, runtime.NewServeMux(), s)
	postWithKey(t, http.DefaultTransport, url)
	postWithKey(t, http.DefaultTransport, url)
	assert.EqualValues(t, 2, s.runCount.Load())
}

func TestGateway_RetryWaitsAndReplays(t *testing.T) {
	started, sawConflict := make(chan struct{}), make(chan struct{})
	s := &service{handle: func(ctx context.Context) (string, error) {
		close(started)
		select {
		case <-sawConflict:
		case <-t.Context().Done():
		}
		return replyRandomly(ctx)
	}}
	url := startGateway(t, newGatewayMux(), s)
	firstBody := make(chan string, 1)
	go func() {
		defer close(firstBody)
		_, body := postWithKey(t, http.DefaultTransport, url) //nolint:testifylint // After a failure, closing firstBody unblocks the test.
		firstBody <- body
	}()
	<-started
	signalConflict := sync.OnceFunc(func() { close(sawConflict) })
	header, body := postWithKey(t, idemhttp.NewTransport(roundTripperFunc(func(r *http.Request) (*http.Response, error) {
		response, err := http.DefaultTransport.RoundTrip(r)
		if err == nil && response.StatusCode == http.StatusConflict {
			signalConflict()
		}
		return response, err
	}), nil), url)
	assert.Equal(t, <-firstBody, body)
	assert.Equal(t, "true", header.Get("Grpc-Metadata-Idempotent-Replayed"))
	assert.EqualValues(t, 1, s.runCount.Load())
}

type roundTripperFunc func(*http.Request) (*http.Response, error)

func (f roundTripperFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }
