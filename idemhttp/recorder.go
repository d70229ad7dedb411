package idemhttp

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
)

var errStreaming = fmt.Errorf("in transaction mode a response cannot be flushed, hijacked or larger than the store's MaxResult: %w",
	http.ErrNotSupported)

// recorder buffers a response until it is stored. Once the handler flushes, writes also go
// to the client at once. A response that is hijacked or exceeds limit is not recorded.
type recorder struct {
	w     http.ResponseWriter
	limit int
	inTx  bool

	outer   http.Header // The headers that outer middleware set.
	header  http.Header // The handler's headers, which start as a copy of outer.
	written http.Header // The headers as they were at WriteHeader.
	status  int
	body    []byte

	streaming        bool // The status has been sent to w, and each write follows it.
	overflowed       bool // The body exceeded limit, and has been discarded.
	flushUnsupported bool // The handler flushed, and w cannot.
	hijacked         bool
	refused          bool // The handler tried to stream in transaction mode.

	waitForResponse func(context.Context) Response // It is set by DeferResponse.
}

func newRecorder(w http.ResponseWriter, limit int, inTx bool) *recorder {
	return &recorder{w: w, limit: limit, inTx: inTx, outer: w.Header(), header: w.Header().Clone()}
}

func (r *recorder) Header() http.Header { return r.header }

// Unwrap lets http.ResponseController set deadlines.
func (r *recorder) Unwrap() http.ResponseWriter { return r.w }

func (r *recorder) WriteHeader(status int) {
	if status < 100 || status > 999 { // net/http would panic too, but only after the response was stored.
		panic(fmt.Sprintf("invalid WriteHeader code %d", status))
	}
	informational := status < http.StatusOK && status != http.StatusSwitchingProtocols
	if r.status == 0 && !informational {
		r.status, r.written = status, r.header.Clone()
	}
}

// Write hides the client's disconnection while the response is being recorded. Otherwise
// the handler would stop early, and the retry would replay a truncated body.
func (r *recorder) Write(p []byte) (int, error) {
	r.WriteHeader(http.StatusOK)
	if !r.overflowed && len(r.body)+len(p) <= r.limit {
		r.body = append(r.body, p...)
		if r.streaming {
			_, _ = r.w.Write(p)
		}
		return len(p), nil
	}
	if err := r.stream(); err != nil {
		r.refused = true
		return 0, err
	}
	r.body, r.overflowed = nil, true
	return r.w.Write(p)
}

// Flush fails the whole request in transaction mode, since it cannot return an error.
func (r *recorder) Flush() {
	_ = r.FlushError()
	r.refused = r.inTx
}

func (r *recorder) FlushError() error {
	if err := r.stream(); err != nil {
		return err
	}
	err := http.NewResponseController(r.w).Flush()
	r.flushUnsupported = errors.Is(err, http.ErrNotSupported)
	if r.flushUnsupported || r.overflowed {
		return err
	}
	return nil // As in Write, a disconnection is hidden.
}

func (r *recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	if r.inTx {
		return nil, nil, errStreaming
	}
	if r.status != 0 {
		_ = r.stream()
	}
	conn, rw, err := http.NewResponseController(r.w).Hijack()
	r.hijacked = r.hijacked || err == nil
	return conn, rw, err
}

// stream starts sending the response before it is stored, which transaction mode does not allow.
func (r *recorder) stream() error {
	if r.inTx {
		return errStreaming
	}
	if !r.streaming {
		r.outer = r.outer.Clone() // sendBuffered overwrites the original.
	}
	r.sendBuffered()
	return nil
}

// sendBuffered sends what the handler has written so far, and lets later writes through.
func (r *recorder) sendBuffered() {
	if r.streaming {
		return
	}
	r.WriteHeader(http.StatusOK)
	clear(r.w.Header())
	maps.Copy(r.w.Header(), r.written)
	r.w.WriteHeader(r.status)
	if len(r.body) > 0 {
		_, _ = r.w.Write(r.body) // This fails only if the client has gone.
	}
	r.streaming = true
}

// send sends the rest of the handler's response, once the key has been written.
func (r *recorder) send() {
	if r.hijacked || r.waitForResponse != nil {
		return
	}
	r.sendBuffered()
	for name, values := range r.header { // What was set after WriteHeader may be a trailer.
		if isTrailer(r.written, name) {
			r.w.Header()[name] = values
		}
	}
}
