package idemhttp_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/repository/memrepo"
)

// newChunkedProxy returns a reverse proxy to a server that sends a chunked response, with the
// status and the body size of the request's Status and Size headers.
func newChunkedProxy(t *testing.T) http.HandlerFunc {
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Location", "/charges/1")
		obey(w, r)
		w.(http.Flusher).Flush()
		size, _ := strconv.Atoi(r.Header.Get("Size"))
		fmt.Fprint(w, strings.Repeat("x", size))
	}))
	t.Cleanup(upstream.Close)
	target, err := url.Parse(upstream.URL)
	require.NoError(t, err)
	return httputil.NewSingleHostReverseProxy(target).ServeHTTP
}

func TestFlush_StatusDecidesDisposition(t *testing.T) {
	const replayed, freed = "replayed", "freed"
	r := newRig(t, nil, newChunkedProxy(t))
	for _, c := range []struct {
		status, size int
		expected     string
	}{
		{201, 3000, replayed},
		{201, 0, replayed},
		{402, 3000, replayed},
		{401, 3000, freed},
		{429, 3000, freed},
		{429, 2 * maxResult, freed},
		{500, 3000, idemhttp.TypeAbandoned},
		{503, 3000, idemhttp.TypeAbandoned},
		{502, 2 * maxResult, idemhttp.TypeAbandoned},
		{201, 2 * maxResult, idemhttp.TypeNoResult},
	} {
		name := fmt.Sprint(c.status, " with ", c.size, " bytes")
		t.Run(name, func(t *testing.T) {
			first := r.post("Idempotency-Key: "+name, fmt.Sprint("Status: ", c.status), fmt.Sprint("Size: ", c.size))
			require.Equal(t, []int{c.status, c.size}, []int{first.status, len(first.body)})
			switch retry := r.post("Idempotency-Key: "+name, "Status: 200"); c.expected {
			case replayed:
				require.True(t, retry.replayed(), retry.body)
				assert.Equal(t, []any{c.status, first.body, "/charges/1"}, []any{retry.status, retry.body, retry.header.Get("Location")})
			case freed:
				assert.Equal(t, []any{200, false}, []any{retry.status, retry.replayed()})
			default:
				retry.is(t, 409, c.expected)
			}
		})
	}
}

// guardInMemory returns handler behind the middleware, on a store in memory.
func guardInMemory(t *testing.T, handler http.HandlerFunc) http.Handler {
	store, err := idempotency.New(memrepo.New(nil), nil)
	require.NoError(t, err)
	once, err := idemhttp.New(store, idemhttp.SingleTenant, nil)
	require.NoError(t, err)
	return once(handler)
}

func newKeyedRequest(ctx context.Context) *http.Request {
	r := httptest.NewRequestWithContext(ctx, http.MethodPost, "/orders", nil)
	r.Header.Set("Idempotency-Key", "k")
	return r
}

// writeChunks writes and flushes two chunks, and stops at the first error.
func writeChunks(w http.ResponseWriter, _ *http.Request) {
	for _, chunk := range []string{"one", " two"} {
		if _, err := fmt.Fprint(w, chunk); err != nil || http.NewResponseController(w).Flush() != nil {
			return
		}
	}
}

// disconnectedWriter is the writer of a client that has closed its connection.
type disconnectedWriter struct{ http.ResponseWriter }

func (disconnectedWriter) Write([]byte) (int, error) { return 0, syscall.EPIPE }
func (disconnectedWriter) FlushError() error         { return syscall.EPIPE }

func TestFlush_DisconnectedClientsRetryGetsWholeBody(t *testing.T) {
	handler := guardInMemory(t, writeChunks)
	handler.ServeHTTP(disconnectedWriter{httptest.NewRecorder()}, newKeyedRequest(t.Context()))
	assert.Equal(t, "one two", postForm(handler, "k", "").Body.String())
}

// encodingWriter adds a header as the response starts, as compression middleware does.
type encodingWriter struct{ *httptest.ResponseRecorder }

func (w encodingWriter) WriteHeader(status int) {
	w.Header().Set("Content-Encoding", "br")
	w.ResponseRecorder.WriteHeader(status)
}

func TestFlush_ReplayOmitsOuterHeaders(t *testing.T) {
	handler := guardInMemory(t, writeChunks)
	first := encodingWriter{httptest.NewRecorder()}
	first.Header().Set("Request-Id", "1")
	handler.ServeHTTP(first, newKeyedRequest(t.Context()))

	retry := httptest.NewRecorder()
	retry.Header().Set("Content-Encoding", "zstd")
	handler.ServeHTTP(retry, newKeyedRequest(t.Context()))
	assert.Equal(t, "one two", retry.Body.String())
	assert.Equal(t, []string{"", "zstd"}, []string{retry.Header().Get("Request-Id"), retry.Header().Get("Content-Encoding")})
}

func TestFlush_StreamInterruptedByTimeoutIsNotReplayed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		handler := guardInMemory(t, func(w http.ResponseWriter, r *http.Request) {
			writeChunks(w, r)
			<-r.Context().Done()
		})
		assert.Equal(t, "one two", postForm(handler, "k", "").Body.String())
		assert.Contains(t, postForm(handler, "k", "").Body.String(), idemhttp.TypeNoResult)
	})
}
