package idemhttp_test

import (
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/repository/memrepo"
)

// obey answers with the status in the Status header, or panics, after any Settle.
func obey(w http.ResponseWriter, r *http.Request) {
	if d, ok := map[string]idemhttp.Disposition{"store": idemhttp.Store, "free": idemhttp.Free, "abandon": idemhttp.Abandon}[r.Header.Get("Settle")]; ok {
		idemhttp.Settle(r, d)
	}
	status, _ := strconv.Atoi(r.Header.Get("Status"))
	w.WriteHeader(status) // A status of 0 panics.
}

func TestWhatEachStatusLeaves(t *testing.T) {
	const stored, freed, abandoned = "stored", "freed", "abandoned"
	for _, inTx := range []bool{false, true} {
		r := newRig(t, &idemhttp.Options{Transaction: inTx}, obey)
		for i, c := range []struct {
			status       int
			settle, want string
		}{
			{200, "", stored},
			{204, "", stored},
			{304, "", stored},
			{400, "", stored},
			{402, "", stored},
			{409, "", stored},
			{401, "", freed},
			{403, "", freed},
			{415, "", freed},
			{425, "", freed},
			{429, "", freed},
			{408, "", abandoned},
			{499, "", abandoned},
			{503, "", abandoned},
			{500, "", abandoned},
			{502, "", abandoned},
			{504, "", abandoned},
			{0, "", abandoned},
			{500, "store", stored},
			{500, "free", freed},
			{400, "free", freed},
			{429, "abandon", abandoned},
		} {
			key, before := fmt.Sprint("Idempotency-Key: ", i), r.charges()
			assert.Equal(t, c.status, r.post(key, fmt.Sprint("Status: ", c.status), "Settle: "+c.settle).status)
			assert.Equal(t, inTx && c.status >= 200 && c.status < 400, r.charges() > before, "rows after %v", c)
			switch retry := r.post(key, "Status: 201"); {
			case c.want == stored:
				assert.True(t, retry.replayed() && retry.status == c.status, "%v", c)
			case c.want == freed || inTx:
				assert.True(t, !retry.replayed() && retry.status == 201, "%v", c)
			default:
				retry.is(t, 409, idemhttp.TypeAbandoned)
			}
		}
	}
}

func TestRerunTakesOverAnAbandonedRequest(t *testing.T) {
	r := newRig(t, &idemhttp.Options{Rerun: true}, obey)
	r.post("Status: 500")
	assert.Equal(t, 201, r.post("Status: 201").status)
}

func TestAReplayHasTheHandlersHeadersOnly(t *testing.T) {
	var requests atomic.Int32
	r := newRig(t, nil, func(w http.ResponseWriter, _ *http.Request) {
		h := w.Header()
		h.Set("Seen-Id", h.Get("Request-Id"))
		h["Link"] = []string{"a", "b\xe9"}
		h.Add("Vary", "Accept")
		h.Set("Cache-Control", "private")
		for _, name := range []string{"Set-Cookie", "Date", "Keep-Alive", "Hop"} {
			h.Set(name, "first")
		}
		h.Set("Connection", "hop")
		h.Set("Trailer", "Checksum")
		w.WriteHeader(http.StatusEarlyHints)
		w.WriteHeader(http.StatusCreated)
		h.Set("Late", "ignored")
		fmt.Fprint(w, "<html>")
		h.Set("Checksum", "1")
	}, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			id := fmt.Sprint(requests.Add(1))
			w.Header().Set("Request-Id", id)
			w.Header().Set("Vary", "Origin"+id)
			w.Header().Set("Cache-Control", "no-cache")
			next.ServeHTTP(w, r)
		})
	})
	first, retry := r.post(), r.post()
	assert.Equal(t, []string{"first", "", "1"}, []string{first.header.Get("Set-Cookie"), first.header.Get("Late"), first.trailer.Get("Checksum")})
	assert.False(t, first.replayed())
	assert.NotEqual(t, "first", retry.header.Get("Date"))
	retry.header.Del("Date")
	assert.Equal(t, response{status: 201, body: "<html>", header: http.Header{
		"Idempotent-Replayed": {"true"}, "Request-Id": {"2"}, "Seen-Id": {"1"}, "Link": {"a", "b\xe9"}, "Vary": {"Origin2", "Accept"},
		"Cache-Control": {"private"}, "Content-Type": {first.header.Get("Content-Type")}, "Content-Length": {"6"},
	}}, retry)
}

func TestAReplayHasNoEncodingThatTheRetryRefuses(t *testing.T) {
	r := newRig(t, nil, func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "gzip", r.Header.Get("Accept-Encoding"), "it is asked only for what can be undone")
		w.Header().Set("Content-Encoding", r.Header.Get("Force"))
		z := gzip.NewWriter(w)
		fmt.Fprint(z, "receipt")
		assert.NoError(t, z.Close())
	})
	first := r.post("Accept-Encoding: br, gzip", "Force: gzip")
	for _, accepted := range []string{"GZIP", "br;q=1, gzip; q=0.5", "*"} {
		got := r.post("Accept-Encoding: " + accepted)
		assert.Equal(t, []string{"gzip", first.body}, []string{got.header.Get("Content-Encoding"), got.body})
	}
	for _, header := range []string{"Accept-Encoding", "Accept-Encoding: identity", "Accept-Encoding: *, gzip;q=0"} {
		got := r.post(header)
		assert.Equal(t, []string{"", "receipt"}, []string{got.header.Get("Content-Encoding"), got.body})
	}
	r.post("Idempotency-Key: br", "Accept-Encoding: gzip", "Force: br")
	r.post("Idempotency-Key: br").is(t, 406, idemhttp.TypeNotAcceptable)
}

func TestADisconnectedClientsRetryReplays(t *testing.T) {
	for _, inTx := range []bool{false, true} {
		ctx, disconnect := context.WithCancel(t.Context())
		noticed, finished := make(chan struct{}), make(chan struct{})
		var first atomic.Bool
		var r *rig
		r = newRig(t, &idemhttp.Options{Transaction: inTx, Wait: -1}, func(w http.ResponseWriter, request *http.Request) {
			if !inTx {
				r.post().is(t, 409, idemhttp.TypeInProgress)
			}
			disconnect()
			<-noticed
			time.Sleep(10 * time.Millisecond)
			fmt.Fprint(w, request.Context().Err())
		}, func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if first.CompareAndSwap(false, true) {
					context.AfterFunc(r.Context(), func() { close(noticed) })
					defer close(finished)
				}
				next.ServeHTTP(w, r)
			})
		})
		assert.Zero(t, r.do(r.request("POST /", "").WithContext(ctx)).status)
		<-finished
		retry := r.post()
		assert.True(t, retry.replayed())
		assert.Equal(t, "<nil>", retry.body)
	}
}

func streams() map[string]http.HandlerFunc {
	return map[string]http.HandlerFunc{
		"one two": func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, "one")
			w.(http.Flusher).Flush()
			fmt.Fprint(w, " two")
		},
		strings.Repeat("x", 100*maxResult): func(w http.ResponseWriter, _ *http.Request) {
			for range 200 {
				fmt.Fprint(w, strings.Repeat("x", maxResult/2))
			}
		},
		strings.Repeat("y", maxResult): func(w http.ResponseWriter, _ *http.Request) { // This is too large only with its status.
			fmt.Fprint(w, strings.Repeat("y", maxResult))
		},
		"raw": func(w http.ResponseWriter, _ *http.Request) {
			conn, _, err := http.NewResponseController(w).Hijack()
			if err != nil {
				w.WriteHeader(http.StatusNotImplemented)
				return
			}
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nraw")
		},
	}
}

func TestAStreamArrivesWholeAndNeverRunsAgain(t *testing.T) {
	for want, handler := range streams() {
		if want == "one two" {
			continue // It is within MaxResult, so it replays.
		}
		r := newRig(t, &idemhttp.Options{Rerun: true}, handler)
		assert.Equal(t, want, r.post().body)
		retry := r.post()
		for strings.Contains(retry.body, idemhttp.TypeInProgress) { // A stream can end before its record is written.
			retry = r.post()
		}
		retry.is(t, 409, idemhttp.TypeNoResult)
	}
}

func TestAFlushReachesTheClientAtOnce(t *testing.T) {
	read := make(chan struct{})
	r := newRig(t, nil, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "one")
		assert.NoError(t, http.NewResponseController(w).Flush())
		<-read
	})
	got, err := r.client.Do(r.request("POST /", ""))
	require.NoError(t, err)
	defer got.Body.Close()
	defer close(read)
	_, err = io.ReadFull(got.Body, make([]byte, 3))
	require.NoError(t, err)
}

func TestTransactionModeRefusesAStream(t *testing.T) {
	for want, handler := range streams() {
		r := newRig(t, &idemhttp.Options{Transaction: true}, handler)
		if got := r.post(); want == "raw" {
			assert.Equal(t, http.StatusNotImplemented, got.status)
		} else {
			got.is(t, 500, idemhttp.TypeNotStorable)
		}
		assert.Zero(t, r.charges())
	}
}

func TestAFailedCommitIsNoSuccess(t *testing.T) {
	r := newRig(t, &idemhttp.Options{Transaction: true}, func(w http.ResponseWriter, r *http.Request) {
		idemhttp.Tx(r).Rollback()
		w.Header().Set("Location", "/charges/1")
		w.WriteHeader(http.StatusCreated)
	})
	got := r.post()
	got.is(t, 503, idemhttp.TypeUnavailable)
	assert.Empty(t, got.header.Get("Location"))
}

func TestARequestWithNoKeyStillGetsItsTransaction(t *testing.T) {
	r := newRig(t, &idemhttp.Options{Transaction: true}, obey)
	for _, status := range []int{201, 201, 400, 500} {
		assert.Equal(t, status, r.post("Idempotency-Key", "User", fmt.Sprint("Status: ", status)).status)
	}
	assert.EqualValues(t, 2, r.charges())
}

func TestAnAbandonedKeySaysWhatHappened(t *testing.T) {
	const traceID = "4bf92f3577b34da6a3ce929d0e0e4736"
	r := newRig(t, &idemhttp.Options{Timeout: time.Second}, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/slow" {
			<-r.Context().Done()
		}
		http.Error(w, "secret", http.StatusBadGateway)
	})
	abandon := func(target, traceparent string) []string {
		r.do(r.request("POST "+target, "secret", "Idempotency-Key: "+target, "Traceparent: "+traceparent))
		record, err := r.store.Scope("ann").Get(t.Context(), target)
		require.NoError(t, err)
		return []string{record.Label, record.TraceID, record.Cause}
	}
	assert.Equal(t, []string{"HTTP POST /pay/%1B7", traceID, "the handler answered 502"},
		abandon("/pay/%1B7?token=secret", "00-"+traceID+"-00f067aa0ba902b7-01"))
	assert.Equal(t, []string{"HTTP POST /slow", "", "the handler answered 502, after its Timeout of 1s"}, abandon("/slow", "00-secret"))
}

func TestOuterMiddlewareStillSeesTheMatchedPattern(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("/pay/{id}", echo)
	r := newRig(t, nil, func(http.ResponseWriter, *http.Request) {})
	once, err := idemhttp.New(r.store, idemhttp.SingleTenant, nil)
	require.NoError(t, err)
	for _, method := range []string{"GET", "POST"} {
		request := r.request(method+" /pay/7", "")
		once(mux).ServeHTTP(httptest.NewRecorder(), request)
		assert.Equal(t, "/pay/{id}", request.Pattern)
	}
}

// Whatever is stored under a key, its retry gets an answer and the handler does not run.
func FuzzReplay(f *testing.F) {
	for _, seed := range []string{
		"", `{"id":1}`, "\x01\x03\x00", "\x01\xc9\x01\x00body", "\x01\xe8\x07\x00", "\x01\xc8\x01\x01\x00\x10Content-Encoding\x01\x04gzipbroken",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, stored []byte) {
		store, err := idempotency.New(memrepo.New(nil), nil)
		require.NoError(t, err)
		_, err = idempotency.Do(t.Context(), store.Scope("default"), idempotency.Request{Key: "k"},
			func(context.Context) (idempotency.Raw, error) { return stored, nil })
		require.NoError(t, err)
		once, err := idemhttp.New(store, idemhttp.SingleTenant, &idemhttp.Options{Payload: func(*http.Request, []byte) (any, error) { return nil, nil }})
		require.NoError(t, err)
		w := postForm(once(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the handler ran") })), "k", "")
		if w.Header().Get("Idempotent-Replayed") == "" {
			assert.Regexp(t, "no-result|not-acceptable", w.Body.String())
		}
	})
}
