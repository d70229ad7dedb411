// Package idemecho is the middleware of package idemhttp for echo v5. The first request
// with an Idempotency-Key runs the handler, and a retry gets the same response.
package idemecho

import (
	"context"
	"net/http"

	"github.com/labstack/echo/v5"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
)

// Options configure the middleware. Nil means all defaults.
type Options = idemhttp.Options

// SingleTenant is the scope function of a service that has only one client.
func SingleTenant(*echo.Context) (string, error) { return idemhttp.SingleTenant(nil) }

// Tx returns the handler's transaction in transaction mode, and nil otherwise.
func Tx(c *echo.Context) *gorm.DB { return idemhttp.Tx(c.Request()) }

// Settle overrides what the response's status would do to the key.
func Settle(c *echo.Context, d idemhttp.Disposition) { idemhttp.Settle(c.Request(), d) }

// DeriveKey returns the idempotency key for the handler's downstream call named step.
// See [idempotency.DeriveKey].
func DeriveKey(c *echo.Context, step string) string {
	return idempotency.DeriveKey(c.Request().Context(), step)
}

// Attempt returns 1 for the first run of a key's handler, 2 for the first rerun, and so on.
func Attempt(c *echo.Context) int { return idempotency.Attempt(c.Request().Context()) }

// New returns middleware for a route or a group. The scope function names the client,
// as in [idemhttp.New].
//
// An error that a guarded handler returns goes to echo's HTTPErrorHandler at once, so that
// its response can be stored. Outer middleware sees that response, and no error.
func New(s *idempotency.Store, scope func(*echo.Context) (string, error), o *Options) (echo.MiddlewareFunc, error) {
	once, err := idemhttp.New(s, adaptScope(scope), o)
	if err != nil {
		return nil, err
	}
	return adaptMiddleware(once), nil
}

// NewWebhook returns middleware for a webhook's route, as [idemhttp.NewWebhook] does. Mount
// it after the middleware that verifies the sender's signature.
func NewWebhook(
	s *idempotency.Store, scope func(*echo.Context) (string, error),
	eventID func(r *http.Request, body []byte) (string, error), o *Options,
) (echo.MiddlewareFunc, error) {
	once, err := idemhttp.NewWebhook(s, adaptScope(scope), eventID, o)
	if err != nil {
		return nil, err
	}
	return adaptMiddleware(once), nil
}

// adaptScope returns scope as idemhttp's scope function, and nil for nil.
func adaptScope(scope func(*echo.Context) (string, error)) func(*http.Request) (string, error) {
	if scope == nil {
		return nil
	}
	return func(r *http.Request) (string, error) { return scope(callOf(r).c) }
}

func adaptMiddleware(once func(http.Handler) http.Handler) echo.MiddlewareFunc {
	guarded := once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { callOf(r).runHandler(w, r) }))
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			current := &call{c: c, next: next, outer: outerWriter{c.Response()}}
			guarded.ServeHTTP(&current.outer, c.Request().WithContext(context.WithValue(c.Request().Context(), callKey{}, current)))
			return current.err
		}
	}
}

// call carries one request's echo context through idemhttp.
type call struct {
	c     *echo.Context
	next  echo.HandlerFunc
	outer outerWriter
	err   error // The handler's error, if the request was passed through.
}

// outerWriter is echo's own writer. idemhttp hands it back only for a request that it
// passes through.
type outerWriter struct{ http.ResponseWriter }

func (w *outerWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

type callKey struct{}

func callOf(r *http.Request) *call { return r.Context().Value(callKey{}).(*call) }

// runHandler runs the rest of the chain on the writer and the request that idemhttp gives it.
func (x *call) runHandler(w http.ResponseWriter, r *http.Request) {
	c := x.c
	outerRequest := c.Request()
	c.SetRequest(r)
	if w == &x.outer {
		x.err = x.next(c)
		return
	}
	defer func() {
		r.MultipartForm = c.Request().MultipartForm // idemhttp removes its files.
		c.SetResponse(x.outer.ResponseWriter)
		c.SetRequest(outerRequest)
	}()
	response := echo.NewResponse(w, c.Logger())
	c.SetResponse(response)
	if err := x.next(c); err != nil {
		// The error handler belongs to the whole application, and knows of no transaction.
		c.SetRequest(c.Request().WithContext(idempotency.AllowOutsideTx(c.Request().Context())))
		c.Echo().HTTPErrorHandler(c, err)
		if !response.Committed {
			response.WriteHeader(http.StatusInternalServerError) // It would otherwise be stored as a 200.
		}
	}
}
