package idemgin

import (
	"bufio"
	"cmp"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"
)

// outerWriter is gin's own writer. idemhttp hands it back only for a request that it
// passes through.
type outerWriter struct{ gin.ResponseWriter }

func (w *outerWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

const notWritten = -1

// handlerWriter makes idemhttp's writer a gin.ResponseWriter. It holds the status back
// until there is a body, or the handlers have returned.
type handlerWriter struct {
	gin.ResponseWriter // It serves only CloseNotify and Pusher.
	w                  http.ResponseWriter
	status             int // It is 0 until it has been set.
	size               int
	streamed           bool // It has been flushed or hijacked.
}

func (h *handlerWriter) Unwrap() http.ResponseWriter { return h.w }
func (h *handlerWriter) Header() http.Header         { return h.w.Header() }
func (h *handlerWriter) Status() int                 { return cmp.Or(h.status, http.StatusOK) }
func (h *handlerWriter) Size() int                   { return h.size }
func (h *handlerWriter) Written() bool               { return h.size != notWritten }

func (h *handlerWriter) WriteHeader(status int) {
	if status > 0 && !h.Written() {
		h.status = status
	}
}

func (h *handlerWriter) WriteHeaderNow() { h.status, h.size = h.Status(), max(h.size, 0) }

// commit passes the status on. idemhttp ignores every status after the first.
func (h *handlerWriter) commit() {
	h.WriteHeaderNow()
	h.w.WriteHeader(h.status)
}

func (h *handlerWriter) Write(p []byte) (int, error) {
	h.commit()
	h.size += len(p)
	return h.w.Write(p)
}

func (h *handlerWriter) WriteString(s string) (int, error) { return h.Write([]byte(s)) }

func (h *handlerWriter) Flush() {
	h.commit()
	h.streamed = true
	h.w.(http.Flusher).Flush()
}

func (h *handlerWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	if h.Written() {
		h.commit()
	}
	conn, rw, err := http.NewResponseController(h.w).Hijack()
	h.streamed = h.streamed || err == nil
	return conn, rw, err
}
