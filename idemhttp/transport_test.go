package idemhttp_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/repository/memrepo"
)

const chargesURL = "http://bank.example/charges"

// sentRequest is one attempt, as the server received it.
type sentRequest struct {
	key, body string
	time      time.Time
}

// scriptedServer passes the nth request to the nth handler, and the rest to the last one.
type scriptedServer struct {
	client *http.Client
	// attemptCount and openBodyCount are counted between the transport and its base.
	attemptCount, openBodyCount atomic.Int32

	mu       sync.Mutex
	requests []sentRequest
}

func newScriptedServer(t *testing.T, o *idemhttp.TransportOptions, script ...http.HandlerFunc) *scriptedServer {
	s := &scriptedServer{}
	server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(strings.NewReader(string(body)))
		s.mu.Lock()
		handler := script[min(len(s.requests), len(script)-1)]
		s.requests = append(s.requests, sentRequest{r.Header.Get("Idempotency-Key"), string(body), time.Now()})
		s.mu.Unlock()
		w.Header().Set("Connection", "close") // net/http itself resends a keyed request on a reused connection.
		handler(w, r)
	}))
	base := server.Client().Transport
	s.client = &http.Client{Transport: idemhttp.NewTransport(roundTripperFunc(func(r *http.Request) (*http.Response, error) {
		s.attemptCount.Add(1)
		response, err := base.RoundTrip(r)
		if err == nil {
			s.openBodyCount.Add(1)
			response.Body = &observedBody{response.Body, sync.OnceFunc(func() { s.openBodyCount.Add(-1) })}
		}
		return response, err
	}), o)}
	t.Cleanup(func() { assert.Zero(t, s.openBodyCount.Load(), "a response body was not closed") })
	return s
}

type roundTripperFunc func(*http.Request) (*http.Response, error)

func (f roundTripperFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

type observedBody struct {
	io.ReadCloser
	onClose func()
}

func (b *observedBody) Close() error {
	b.onClose()
	return b.ReadCloser.Close()
}

func (s *scriptedServer) listRequests() []sentRequest {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

func (s *scriptedServer) listKeys() (keys []string) {
	for _, request := range s.listRequests() {
		keys = append(keys, request.key)
	}
	return keys
}

// send returns the response's status and body, separated by a space.
func (s *scriptedServer) send(r *http.Request) (string, error) {
	response, err := s.client.Do(r)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return fmt.Sprint(response.StatusCode, " ", string(body)), err
}

func (s *scriptedServer) requireResponse(t *testing.T, r *http.Request, expected string) {
	t.Helper()
	actual, err := s.send(r)
	require.NoError(t, err)
	require.Equal(t, expected, actual)
}

func newChargeRequest(ctx context.Context, method, target string) *http.Request {
	r, err := http.NewRequestWithContext(ctx, method, target, strings.NewReader("cents=500"))
	if err != nil {
		panic(err)
	}
	return r
}

// respondWith returns a handler. headerPairs alternates names and values.
func respondWith(status int, body string, headerPairs ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for pair := range slices.Chunk(headerPairs, 2) {
			w.Header().Set(pair[0], pair[1])
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

func respondWithError(err error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) { idemhttp.Error(w, r, err) }
}

func abortResponse(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

// flushThen returns a handler that flushes the output of first, and then calls second.
func flushThen(first, second http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		first(w, r)
		_ = http.NewResponseController(w).Flush()
		second(w, r)
	}
}

func waitForDisconnect(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

// runInBubble runs a subtest on a fake clock.
func runInBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

func TestTransport_RetriesWithSameKeyAndBody(t *testing.T) {
	for _, c := range []struct {
		name    string
		failure http.HandlerFunc
	}{
		{"LostResponse", abortResponse},
		{"TruncatedBody", flushThen(respondWith(201, "ch", "Content-Length", "7"), abortResponse)},
		{"TruncatedChunkedJSON", flushThen(respondWith(201, "{", "Content-Type", "application/json; charset=utf-8"), abortResponse)},
		{"InProgress", respondWithError(idempotency.ErrInProgress)},
		{"InProgressWithoutRetryAfter", respondWith(409, `{"type":"urn:idempotency:in-progress"}`)},
		{"InProgressInCustomFormat", respondWith(409, "busy", "Retry-After", "1")},
		{"429", respondWith(429, "")},
		{"502", respondWith(502, "")},
		{"503", respondWith(503, "")},
		{"504", respondWith(504, "")},
		{"503WithStalledBody", flushThen(respondWith(503, "d", "Content-Length", "4"), waitForDisconnect)},
	} {
		runInBubble(t, c.name, func(t *testing.T) {
			s := newScriptedServer(t, nil, c.failure, c.failure, respondWith(201, "charged"))
			request := newChargeRequest(t.Context(), "POST", chargesURL)
			s.requireResponse(t, request, "201 charged")
			assert.Empty(t, request.Header, "the caller's request was modified")
			requests := s.listRequests()
			require.Len(t, requests, 3)
			require.NoError(t, idempotency.CheckKey(requests[0].key))
			for _, sent := range requests {
				assert.Equal(t, requests[0].key, sent.key)
				assert.Equal(t, "cents=500", sent.body)
			}
		})
	}
}

func TestTransport_ReturnsFinalResponseIntact(t *testing.T) {
	for _, c := range []struct {
		name    string
		handler http.HandlerFunc
	}{
		{"Abandoned", respondWithError(idempotency.ErrAbandoned)},
		{"AbandonedWithRetryAfter", respondWith(409, `{"type":"urn:idempotency:abandoned"}`, "Retry-After", "1")},
		{"NoResult", respondWithError(idempotency.ErrNoResult)},
		{"Mismatch", respondWithError(idempotency.ErrMismatch)},
		{"ApplicationConflict", respondWith(409, "sold out")},
		{"Replayed503", respondWith(503, "stored", "Idempotent-Replayed", "true")},
		{"500", respondWith(500, "failed")},
		{"JSONOverPrefetchLimit", respondWith(200, strings.Repeat("1", 1<<20+9), "Content-Type", "application/json")},
	} {
		runInBubble(t, c.name, func(t *testing.T) {
			s := newScriptedServer(t, nil, c.handler)
			expected := httptest.NewRecorder()
			c.handler(expected, httptest.NewRequest("POST", chargesURL, nil))
			s.requireResponse(t, newChargeRequest(t.Context(), "POST", chargesURL), fmt.Sprint(expected.Code, " ", expected.Body))
			assert.Len(t, s.listRequests(), 1)
		})
	}
}

func TestTransport_DoesNotWaitForStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScriptedServer(t, nil, flushThen(respondWith(200, "data", "Content-Type", "text/event-stream"), waitForDisconnect))
		response, err := s.client.Do(newChargeRequest(t.Context(), "POST", chargesURL))
		require.NoError(t, err)
		defer response.Body.Close()
		event, err := io.ReadAll(io.LimitReader(response.Body, 4))
		require.NoError(t, err)
		assert.Equal(t, "data", string(event))
	})
}

func TestTransport_SelectsKeyAndRetriesByMethod(t *testing.T) {
	for _, c := range []struct {
		name, method         string
		header               http.Header
		expectedKeyPattern   string
		expectedAttemptCount int
	}{
		{"POST", "POST", nil, `^\w{26}$`, 2},
		{"PATCH", "PATCH", nil, `^\w{26}$`, 2},
		{"EmptyKey", "POST", http.Header{"Idempotency-Key": {""}}, `^\w{26}$`, 2},
		{"CallerKey", "POST", http.Header{"Idempotency-Key": {"order-42"}}, `^order-42$`, 2},
		{"NonCanonicalName", "POST", http.Header{"idempotency-key": {"order-42"}}, `^order-42$`, 2},
		{"GET", "GET", nil, `^$`, 2},
		{"DELETE", "DELETE", nil, `^$`, 1},
		{"DELETEWithKey", "DELETE", http.Header{"Idempotency-Key": {"order-42"}}, `^order-42$`, 2},
	} {
		runInBubble(t, c.name, func(t *testing.T) {
			s := newScriptedServer(t, nil, respondWith(503, ""), respondWith(200, ""))
			request := newChargeRequest(t.Context(), c.method, chargesURL)
			request.Header = c.header
			_, err := s.send(request)
			require.NoError(t, err)
			assert.Len(t, s.listKeys(), c.expectedAttemptCount)
			for _, key := range s.listKeys() {
				assert.Regexp(t, c.expectedKeyPattern, key)
			}
		})
	}
}

func TestTransport_SetsNewKeyInConfiguredHeader(t *testing.T) {
	s := newScriptedServer(t, &idemhttp.TransportOptions{Header: "x-request-id"}, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Header.Get("X-Request-Id"))
	})
	first, err := s.send(newChargeRequest(t.Context(), "POST", chargesURL))
	require.NoError(t, err)
	second, err := s.send(newChargeRequest(t.Context(), "POST", chargesURL))
	require.NoError(t, err)
	assert.NotEqual(t, first, second)
	assert.Equal(t, []string{"", ""}, s.listKeys())
}

func TestTransport_ObeysRetryAfter(t *testing.T) {
	const bubbleStart, initialBackoff = "Sat, 01 Jan 2000 00:00:00 GMT", 100 * time.Millisecond
	for _, c := range []struct {
		name, retryAfter, date string
		expectedDelay          time.Duration
	}{
		{"Seconds", "7", bubbleStart, 7 * time.Second},
		{"Date", "Sat, 01 Jan 2000 00:00:09 GMT", "", 9 * time.Second},
		{"DateWithClockSkew", "Sat, 01 Jan 2000 03:00:09 GMT", "Sat, 01 Jan 2000 03:00:00 GMT", 9 * time.Second},
		{"PastDate", "Fri, 31 Dec 1999 00:00:00 GMT", bubbleStart, initialBackoff},
		{"Zero", "0", bubbleStart, initialBackoff},
		{"Malformed", "-5", bubbleStart, initialBackoff},
	} {
		runInBubble(t, c.name, func(t *testing.T) {
			s := newScriptedServer(t, nil, respondWith(429, "", "Retry-After", c.retryAfter, "Date", c.date), respondWith(201, ""))
			s.requireResponse(t, newChargeRequest(t.Context(), "POST", chargesURL), "201 ")
			requests := s.listRequests()
			assert.InDelta(t, c.expectedDelay, requests[1].time.Sub(requests[0].time), float64(initialBackoff/2+1))
		})
	}
}

func TestTransport_ReturnsLastResponseAtLimit(t *testing.T) {
	for _, c := range []struct {
		name                 string
		options              idemhttp.TransportOptions
		timeout              time.Duration
		retryAfter           string
		expectedAttemptCount int
	}{
		{name: "Default", retryAfter: "25", expectedAttemptCount: 3},
		{name: "MaxElapsed", options: idemhttp.TransportOptions{MaxElapsed: 45 * time.Second}, retryAfter: "10", expectedAttemptCount: 5},
		{name: "MaxAttempts", options: idemhttp.TransportOptions{MaxElapsed: -1, MaxAttempts: 4}, retryAfter: "3600", expectedAttemptCount: 4},
		{name: "ClientTimeout", timeout: 15 * time.Second, retryAfter: "10", expectedAttemptCount: 2},
		{name: "RetryAfterOverflows", retryAfter: "99999999999999999999", expectedAttemptCount: 1},
	} {
		runInBubble(t, c.name, func(t *testing.T) {
			s := newScriptedServer(t, &c.options, respondWith(503, "down", "Retry-After", c.retryAfter))
			s.client.Timeout = c.timeout
			s.requireResponse(t, newChargeRequest(t.Context(), "POST", chargesURL), "503 down")
			requests := s.listRequests()
			require.Len(t, requests, c.expectedAttemptCount)
			assert.Zero(t, time.Since(requests[len(requests)-1].time), "it waited after the last attempt")
		})
	}
}

func TestTransport_RetriesAttemptThatOutlastsMaxElapsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScriptedServer(t, nil, func(http.ResponseWriter, *http.Request) { time.Sleep(time.Hour); panic(http.ErrAbortHandler) },
			respondWith(201, "charged"))
		s.requireResponse(t, newChargeRequest(t.Context(), "POST", chargesURL), "201 charged")
	})
}

func TestTransport_ReturnsErrorWhenRetriesEnd(t *testing.T) {
	runInBubble(t, "Limit", func(t *testing.T) {
		s := newScriptedServer(t, nil, respondWith(503, ""), abortResponse)
		_, err := s.send(newChargeRequest(t.Context(), "POST", chargesURL))
		require.ErrorIs(t, err, io.EOF)
		assert.InDelta(t, 17, len(s.listRequests()), 10, "the delay does not grow")
	})
	runInBubble(t, "Deadline", func(t *testing.T) {
		s := newScriptedServer(t, nil, abortResponse)
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		_, err := s.send(newChargeRequest(ctx, "POST", chargesURL))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorIs(t, err, io.EOF)
		urlErr, _ := errors.AsType[*url.Error](err)
		assert.True(t, urlErr.Timeout())
	})
	runInBubble(t, "CancelledInBackoff", func(t *testing.T) {
		s := newScriptedServer(t, nil, respondWith(503, "", "Retry-After", "30"))
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		_, err := s.send(newChargeRequest(ctx, "POST", chargesURL))
		require.ErrorIs(t, err, context.Canceled)
		require.ErrorContains(t, err, "status 503")
		assert.Equal(t, time.Second, time.Since(s.listRequests()[0].time))
	})
	runInBubble(t, "GetBodyFails", func(t *testing.T) {
		s := newScriptedServer(t, nil, respondWith(503, ""))
		request := newChargeRequest(t.Context(), "POST", chargesURL)
		request.GetBody = func() (io.ReadCloser, error) { return nil, io.ErrClosedPipe }
		_, err := s.send(request)
		require.ErrorIs(t, err, io.ErrClosedPipe)
		assert.Len(t, s.listRequests(), 1)
	})
}

func TestTransport_RejectsBodyWithoutGetBody(t *testing.T) {
	s := newScriptedServer(t, nil, respondWith(201, ""))
	isClosed := false
	request := newChargeRequest(t.Context(), "POST", chargesURL)
	request.Body, request.GetBody = &observedBody{request.Body, func() { isClosed = true }}, nil
	_, err := s.send(request)
	require.ErrorIs(t, err, idemhttp.ErrBodyNotReplayable)
	assert.True(t, isClosed)
	assert.Empty(t, s.listRequests())

	request.Method = "PUT" // It has no key, so it is sent once.
	s.requireResponse(t, request, "201 ")
}

func TestTransport_DoesNotRetryPermanentError(t *testing.T) {
	for _, c := range []struct {
		name   string
		modify func(*http.Request)
	}{
		{"InvalidHeader", func(r *http.Request) { r.Header.Set("Note", "a\nb") }},
		{"UnsupportedScheme", func(r *http.Request) { r.URL.Scheme = "ftp" }},
		{"NoHost", func(r *http.Request) { r.URL.Host = "" }},
		{"WrongContentLength", func(r *http.Request) { r.ContentLength = 100 }},
	} {
		runInBubble(t, c.name, func(t *testing.T) {
			s := newScriptedServer(t, nil, respondWith(201, ""))
			request := newChargeRequest(t.Context(), "POST", chargesURL)
			c.modify(request)
			_, err := s.send(request)
			require.Error(t, err)
			assert.EqualValues(t, 1, s.attemptCount.Load())
		})
	}
	t.Run("UntrustedCertificate", func(t *testing.T) {
		server := httptest.NewTLSServer(respondWith(201, ""))
		defer server.Close()
		attemptCount, base := 0, &http.Transport{}
		_, err := idemhttp.NewTransport(roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			attemptCount++
			return base.RoundTrip(r)
		}), nil).RoundTrip(newChargeRequest(t.Context(), "POST", server.URL))
		require.ErrorAs(t, err, new(*tls.CertificateVerificationError))
		assert.Equal(t, 1, attemptCount)
	})
}

func TestTransport_ReusesAndClosesConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var connectionCount atomic.Int32
		server := httptest.NewTestServer(t, respondWith(503, strings.Repeat("x", 10_000)))
		server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				connectionCount.Add(1)
			}
		}
		s := scriptedServer{client: &http.Client{Transport: idemhttp.NewTransport(server.Client().Transport, nil)}}
		for expectedCount := 1; expectedCount <= 2; expectedCount++ {
			_, err := s.send(newChargeRequest(t.Context(), "POST", chargesURL))
			require.NoError(t, err)
			assert.EqualValues(t, expectedCount, connectionCount.Load())
			synctest.Wait()
			s.client.CloseIdleConnections()
		}
	})
}

func newMemoryStore(t *testing.T) *idempotency.Store {
	store, err := idempotency.New(memrepo.New(nil), nil)
	require.NoError(t, err)
	return store
}

func TestTransport_FollowsRedirects(t *testing.T) {
	guard := func(t *testing.T, handler http.HandlerFunc) http.HandlerFunc {
		once, err := idemhttp.New(newMemoryStore(t), idemhttp.SingleTenant, nil)
		require.NoError(t, err)
		return once(handler).ServeHTTP
	}
	runInBubble(t, "307KeepsKey", func(t *testing.T) {
		s := newScriptedServer(t, nil, respondWith(307, "", "Location", "/v2"), abortResponse, respondWith(201, "charged"))
		s.requireResponse(t, newChargeRequest(t.Context(), "POST", chargesURL), "201 charged")
		assert.Equal(t, slices.Repeat(s.listKeys()[:1], 3), s.listKeys())
	})
	runInBubble(t, "303DropsKey", func(t *testing.T) {
		s := newScriptedServer(t, nil, respondWith(303, "", "Location", "/receipt"), respondWith(200, "receipt"))
		s.requireResponse(t, newChargeRequest(t.Context(), "POST", chargesURL), "200 receipt")
		assert.Empty(t, s.listKeys()[1])
	})
	runInBubble(t, "StoredRedirectIsNoMismatch", func(t *testing.T) {
		mux := http.NewServeMux()
		mux.Handle("/charges", http.RedirectHandler("/v2", http.StatusTemporaryRedirect))
		mux.Handle("/v2", http.RedirectHandler("/v3", http.StatusPermanentRedirect))
		mux.HandleFunc("/v3", func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
		s := newScriptedServer(t, nil, guard(t, mux.ServeHTTP))
		s.requireResponse(t, newChargeRequest(t.Context(), "POST", chargesURL), "200 cents=500")
	})
	runInBubble(t, "RouteMovedAfterLostResponse", func(t *testing.T) {
		var runCount atomic.Int32
		charge := guard(t, func(http.ResponseWriter, *http.Request) { runCount.Add(1) })
		mux := http.NewServeMux()
		mux.Handle("/charges", http.RedirectHandler("/v2", http.StatusTemporaryRedirect))
		mux.Handle("/v2", charge)
		s := newScriptedServer(t, nil, func(w http.ResponseWriter, r *http.Request) {
			charge(httptest.NewRecorder(), r)
			abortResponse(w, r)
		}, mux.ServeHTTP)
		response, err := s.send(newChargeRequest(t.Context(), "POST", chargesURL))
		require.NoError(t, err)
		assert.Contains(t, response, idemhttp.TypeMismatch)
		assert.EqualValues(t, 1, runCount.Load())
	})
}

func TestTransport_DerivesKeysInFn(t *testing.T) {
	store, s := newMemoryStore(t), newScriptedServer(t, nil, respondWith(201, ""))
	// sendInFn sends a request for each line in one attempt of fn, and returns their keys.
	sendInFn := func(key string, lines ...string) []string {
		_, err := idempotency.Do(t.Context(), store, idempotency.Request{Key: key, Rerun: true}, func(ctx context.Context) (int, error) {
			for _, line := range lines {
				method, target, _ := strings.Cut(line, " ")
				s.requireResponse(t, newChargeRequest(ctx, method, target), "201 ")
			}
			return 0, idempotency.Unknown(io.EOF)
		})
		require.ErrorIs(t, err, io.EOF)
		keys := s.listKeys()
		return keys[len(keys)-len(lines):]
	}
	post, patch, otherQuery := "POST "+chargesURL, "PATCH "+chargesURL, "POST "+chargesURL+"?n=2"
	first := sendInFn("order-1", post, post, patch, otherQuery)
	rerun := sendInFn("order-1", otherQuery, patch, "POST http://user:rotated@bank.example/charges", post)
	assert.Equal(t, []string{first[3], first[2], first[0], first[1]}, rerun)
	allKeys := slices.Concat(first, sendInFn("order-2", post))
	assert.Len(t, slices.Compact(slices.Sorted(slices.Values(allKeys))), len(allKeys), "distinct requests share a key")
}

func TestTransport_DerivesKeysInStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db, err := gorm.Open(sqlite.Open(filepath.Join(t.TempDir(), "keys.db")))
		require.NoError(t, err)
		pool, err := db.DB()
		require.NoError(t, err)
		defer pool.Close()
		store, err := idempotency.Open(t.Context(), db, nil)
		require.NoError(t, err)
		s := newScriptedServer(t, nil, respondWith(201, ""), respondWith(500, ""), respondWith(201, ""))
		charge := func(ctx context.Context, _ string) (string, error) {
			response, err := s.send(newChargeRequest(ctx, "POST", chargesURL))
			if response != "201 " {
				return "", errors.Join(err, errors.New(response))
			}
			return response, nil
		}
		flow := idempotency.NewFlow("pay", func(ctx context.Context, _ int) (string, error) {
			if _, err := idempotency.Step(ctx, "deposit", charge); err != nil {
				return "", err
			}
			return idempotency.Step(ctx, "balance", charge)
		})
		_, err = flow.Do(t.Context(), store, "order-1", 0)
		require.ErrorIs(t, err, idempotency.ErrInProgress)
		_, err = flow.Do(t.Context(), store, "order-1", 0)
		require.NoError(t, err)
		keys := s.listKeys()
		require.Len(t, keys, 3)
		assert.NotEqual(t, keys[0], keys[1])
		assert.Equal(t, keys[1], keys[2], "the key changed when the first step was replayed")
	})
}
