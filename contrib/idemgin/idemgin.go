// Package idemgin is the middleware of package idemhttp for gin. The first request with
// an Idempotency-Key runs the handler, and a retry gets the same response.
package idemgin

import (
	"bytes"
	"context"
	"io"
	"net/http"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
)

// Options configure the middleware. Nil means all defaults.
type Options = idemhttp.Options

// SingleTenant is the scope function of a service that has only one client.
func SingleTenant(*gin.Context) (string, error) { return idemhttp.SingleTenant(nil) }

// Tx returns the handler's transaction in transaction mode, and nil otherwise.
func Tx(c *gin.Context) *gorm.DB { return idemhttp.Tx(c.Request) }

// Settle overrides what the response's status would do to the key.
func Settle(c *gin.Context, d idemhttp.Disposition) { idemhttp.Settle(c.Request, d) }

// DeriveKey returns the idempotency key for the handler's downstream call named step.
// See [idempotency.DeriveKey].
func DeriveKey(c *gin.Context, step string) string { return idempotency.DeriveKey(c, step) }

// Attempt returns 1 for the first run of a key's handler, 2 for the first rerun, and so on.
func Attempt(c *gin.Context) int { return idempotency.Attempt(c) }

// New returns middleware for a route or a group. The scope function names the client,
// as in [idemhttp.New].
//
// A handler may report an error with c.Error and leave the response to outer middleware.
// That response then decides what becomes of the key. If nothing writes one, the client
// gets 500. In transaction mode such an error always rolls back and frees the key.
func New(s *idempotency.Store, scope func(*gin.Context) (string, error), o *Options) (gin.HandlerFunc, error) {
	once, err := idemhttp.New(s, adaptScope(scope), o)
	if err != nil {
		return nil, err
	}
	return adaptMiddleware(once), nil
}

// NewWebhook returns middleware for a webhook's route, as [idemhttp.NewWebhook] does. Mount
// it after the middleware that verifies the sender's signature.
func NewWebhook(
	s *idempotency.Store, scope func(*gin.Context) (string, error),
	eventID func(r *http.Request, body []byte) (string, error), o *Options,
) (gin.HandlerFunc, error) {
	once, err := idemhttp.NewWebhook(s, adaptScope(scope), eventID, o)
	if err != nil {
		return nil, err
	}
	return adaptMiddleware(once), nil
}

// adaptScope returns scope as idemhttp's scope function, and nil for nil.
func adaptScope(scope func(*gin.Context) (string, error)) func(*http.Request) (string, error) {
	if scope == nil {
		return nil
	}
	return func(r *http.Request) (string, error) { return scope(callOf(r).c) }
}

func adaptMiddleware(once func(http.Handler) http.Handler) gin.HandlerFunc {
	guarded := once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { callOf(r).runHandlers(w, r) }))
	return func(c *gin.Context) {
		current := &call{c: c, outer: outerWriter{c.Writer}}
		r := c.Request.WithContext(context.WithValue(c.Request.Context(), callKey{}, current))
		restoreBody(c, r)
		guarded.ServeHTTP(&current.outer, r)
		if !current.ran {
			c.Abort()
		}
		if !current.passed && current.errorWriter == nil {
			c.Writer.WriteHeaderNow()
		}
	}
}

// restoreBody gives r the body that outer middleware read with ShouldBindBodyWith.
func restoreBody(c *gin.Context, r *http.Request) {
	if cached, ok := c.Value(gin.BodyBytesKey).([]byte); ok {
		r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(cached)), int64(len(cached))
	}
}

// call carries one request's gin context through idemhttp.
type call struct {
	c      *gin.Context
	outer  outerWriter
	ran    bool // The handlers have been called.
	passed bool // idemhttp has passed the request through.

	errorWriter *errorWriter // It is set if the handlers left an error for outer middleware to render.
}

type callKey struct{}

func callOf(r *http.Request) *call { return r.Context().Value(callKey{}).(*call) }

// runHandlers runs the rest of the chain on the writer and the request that idemhttp gives it.
func (x *call) runHandlers(w http.ResponseWriter, r *http.Request) {
	c := x.c
	outerRequest, outerWork, outerErrors := c.Request, c.Value(idempotency.ContextKey), len(c.Errors)
	x.ran, x.passed, c.Request = true, w == &x.outer, r
	c.Set(idempotency.ContextKey, r.Context())
	if x.passed {
		c.Next()
		return
	}
	defer func() {
		r.MultipartForm = c.Request.MultipartForm // idemhttp removes its files.
		c.Writer, c.Request = x.outer.ResponseWriter, outerRequest
		c.Set(idempotency.ContextKey, outerWork)
		if x.errorWriter != nil {
			c.Writer = x.errorWriter
		}
	}()
	inner := &handlerWriter{ResponseWriter: c.Writer, w: w, size: notWritten}
	c.Writer = inner
	c.Next()

	answered := len(c.Errors) == outerErrors || inner.streamed || inner.size > 0 ||
		inner.status != 0 && inner.status < http.StatusBadRequest ||
		inner.Written() && idemhttp.Tx(r) != nil // In transaction mode a status alone is stored at once.
	if answered {
		inner.commit()
		return
	}
	// Only the rendered response shows whether the error is a harmless 400, or a 500 that
	// may follow a charge.
	x.errorWriter = newErrorWriter(outerRequest.Context(), x.outer.ResponseWriter)
	idemhttp.DeferResponse(w, x.errorWriter.waitForResponse)
	x.errorWriter.copyFrom(inner)
}
