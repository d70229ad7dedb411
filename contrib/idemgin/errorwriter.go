package idemgin

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"sync"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/idempotency/idempotency/idemhttp"
)

// gin does not report the end of a response, so errorWriter infers it from the request's
// context and from the time since the last write.
const (
	// endGrace is how long another write may follow the end of the request's context, which a
	// disconnection also ends.
	endGrace = 50 * time.Millisecond
	// idleTimeout is how long another write may follow if the context shows nothing.
	idleTimeout = 2 * time.Second
)

// errorWriter is the writer on which outer middleware renders a handler's error. It passes
// everything on to the client, and keeps a copy for idemhttp.
type errorWriter struct {
	gin.ResponseWriter
	requestEnd <-chan struct{} // It is closed when the request's context ends.
	hasServer  bool            // net/http, which always ends that context, serves the request.
	flushed    bool
	// wrote holds the event of the last write: whether the context's end can be taken for the
	// response's. It cannot if it came first, or if the client can disconnect on a flushed part.
	wrote chan bool

	mu   sync.Mutex
	sent idemhttp.Response // Its Status is 0 until the handlers or outer middleware set it.
}

func newErrorWriter(requestCtx context.Context, w gin.ResponseWriter) *errorWriter {
	return &errorWriter{
		ResponseWriter: w, requestEnd: requestCtx.Done(), hasServer: requestCtx.Value(http.ServerContextKey) != nil,
		wrote: make(chan bool, 1),
	}
}

// copyFrom leaves w as the handlers would have left gin's own writer, except that gin will
// send 500 rather than 200 if nothing sets a status.
func (w *errorWriter) copyFrom(handlers *handlerWriter) {
	clear(w.Header())
	maps.Copy(w.Header(), handlers.Header())
	w.sent = idemhttp.Response{Status: handlers.status, Header: w.Header().Clone()}
	w.ResponseWriter.WriteHeader(cmp.Or(handlers.status, http.StatusInternalServerError))
	if handlers.Written() {
		w.WriteHeaderNow()
	}
}

// Status hides the default of 500, which outer middleware could take for a response.
func (w *errorWriter) Status() int {
	if w.sent.Status == 0 && !w.Written() {
		return http.StatusOK
	}
	return w.ResponseWriter.Status()
}

func (w *errorWriter) WriteHeader(status int) {
	if status > 0 && !w.Written() {
		w.record(status, nil)
	}
	w.ResponseWriter.WriteHeader(status)
}

// Write hides the client's disconnection, so that the copy is whole.
func (w *errorWriter) Write(p []byte) (int, error) {
	w.record(w.sent.Status, p)
	_, _ = w.ResponseWriter.Write(p)
	return len(p), nil
}

func (w *errorWriter) WriteString(s string) (int, error) { return w.Write([]byte(s)) }

func (w *errorWriter) Flush() {
	w.flushed = true
	w.record(w.sent.Status, nil)
	w.ResponseWriter.Flush()
}

// record adds one write to the copy, and notifies waitForResponse.
func (w *errorWriter) record(status int, p []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.sent.Body) == 0 {
		w.sent.Status, w.sent.Header = status, w.Header().Clone()
	}
	w.sent.Body = append(w.sent.Body, p...)
	select {
	case <-w.wrote:
	default:
	}
	select {
	case <-w.requestEnd:
		w.wrote <- false
	default:
		w.wrote <- !w.flushed
	}
}

// waitForResponse returns the copy once outer middleware has finished writing, or ctx has ended.
func (w *errorWriter) waitForResponse(ctx context.Context) idemhttp.Response {
	requestEnd, hasEnded, isEndReliable := w.requestEnd, false, false
	for isWaiting := true; isWaiting; {
		var timeout <-chan time.Time
		switch {
		case hasEnded && isEndReliable:
			timeout = time.After(endGrace)
		case hasEnded || requestEnd == nil || !w.hasServer:
			timeout = time.After(idleTimeout)
		}
		select {
		case isEndReliable = <-w.wrote:
		case <-requestEnd:
			hasEnded, requestEnd = true, nil
		case <-timeout:
			isWaiting = len(w.wrote) > 0
		case <-ctx.Done():
			isWaiting = false
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	sent := w.sent
	sent.Status = cmp.Or(sent.Status, http.StatusInternalServerError)
	return sent
}
