// Package idemfiber is the middleware of package idemhttp for Fiber v3. The first request
// with an Idempotency-Key runs the handler, and a retry gets the same response.
package idemfiber

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/gofiber/fiber/v3"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
)

// Options configure the middleware. Nil means all defaults.
type Options = idemhttp.Options

// SingleTenant is the scope function of a service that has only one client.
func SingleTenant(fiber.Ctx) (string, error) { return idemhttp.SingleTenant(nil) }

// Tx returns the handler's transaction in transaction mode, and nil otherwise.
func Tx(c fiber.Ctx) *gorm.DB { return idemhttp.Tx(new(http.Request).WithContext(c.Context())) }

// Settle overrides what the response's status would do to the key.
func Settle(c fiber.Ctx, d idemhttp.Disposition) {
	idemhttp.Settle(new(http.Request).WithContext(c.Context()), d)
}

// DeriveKey returns the idempotency key for the handler's downstream call named step.
// See [idempotency.DeriveKey].
func DeriveKey(c fiber.Ctx, step string) string { return idempotency.DeriveKey(c, step) }

// Attempt returns 1 for the first run of a key's handler, 2 for the first rerun, and so on.
func Attempt(c fiber.Ctx) int { return idempotency.Attempt(c) }

// New returns middleware for a route or a group. The scope function names the client,
// as in [idemhttp.New].
//
// An error that a guarded handler returns goes to the app's ErrorHandler at once, so that
// its response can be stored. Outer middleware sees that response, and no error.
func New(s *idempotency.Store, scope func(fiber.Ctx) (string, error), o *Options) (fiber.Handler, error) {
	once, err := idemhttp.New(s, adaptScope(scope), o)
	if err != nil {
		return nil, err
	}
	return adaptMiddleware(once), nil
}

// NewWebhook returns middleware for a webhook's route, as [idemhttp.NewWebhook] does. Mount
// it after the middleware that verifies the sender's signature.
func NewWebhook(
	s *idempotency.Store, scope func(fiber.Ctx) (string, error),
	eventID func(r *http.Request, body []byte) (string, error), o *Options,
) (fiber.Handler, error) {
	once, err := idemhttp.NewWebhook(s, adaptScope(scope), eventID, o)
	if err != nil {
		return nil, err
	}
	return adaptMiddleware(once), nil
}

// adaptScope returns scope as idemhttp's scope function, and nil for nil.
func adaptScope(scope func(fiber.Ctx) (string, error)) func(*http.Request) (string, error) {
	if scope == nil {
		return nil
	}
	return func(r *http.Request) (string, error) {
		name, err := scope(callOf(r).c)
		return strings.Clone(name), err // Fiber reuses the memory of its strings.
	}
}

func adaptMiddleware(once func(http.Handler) http.Handler) fiber.Handler {
	guarded := once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { callOf(r).runHandler(w, r) }))
	return func(c fiber.Ctx) error {
		current := &call{c: c, parent: c.Context(), body: body{request: c.Request()}, writer: writer{response: c.Response()}}
		guarded.ServeHTTP(&current.writer, newRequest(context.WithValue(current.parent, callKey{}, current), c.Request(), &current.body))
		return current.err
	}
}

// call carries one request's Fiber context through idemhttp.
type call struct {
	c      fiber.Ctx
	parent context.Context
	body   body
	writer writer
	err    error // What the middleware returns to Fiber.
}

type callKey struct{}

func callOf(r *http.Request) *call { return r.Context().Value(callKey{}).(*call) }

// runHandler runs the rest of the chain, and gives idemhttp its response through w.
func (x *call) runHandler(w http.ResponseWriter, r *http.Request) {
	c, request := x.c, x.c.Request()
	outerWork := c.Locals(idempotency.ContextKey)
	setContext(r.Context(), c)
	if request.IsBodyStream() && r.Body != &x.body {
		content, _ := io.ReadAll(r.Body) // idemhttp has used up the stream, and r.Body is its copy in memory.
		request.SetBodyRaw(content)
	}
	if w == &x.writer { // idemhttp has passed the request through.
		x.err = c.Next()
		return
	}
	accepted := string(request.Header.Peek(fiber.HeaderAcceptEncoding))
	if accepted != "" {
		request.Header.Set(fiber.HeaderAcceptEncoding, r.Header.Get(fiber.HeaderAcceptEncoding))
	}
	timedOut := false // Fiber's timeout middleware has answered, and its handler may still be using c.
	defer func() {
		if timedOut {
			return
		}
		if accepted != "" {
			request.Header.Set(fiber.HeaderAcceptEncoding, accepted)
		}
		c.SetContext(x.parent)
		c.Locals(idempotency.ContextKey, outerWork)
	}()

	err := c.Next()
	// idemhttp passes on at once a response that it cannot store. That one has to stay
	// where it is, and so does that of a handler that is still running.
	x.writer.muted = true
	if err != nil && !x.render(err) {
		timedOut, x.err = true, err
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	copyResponse(w, c.RequestCtx())
	x.writer.muted = false
}

// setContext makes ctx the handler's context, both as c.Context() and through c itself.
func setContext(ctx context.Context, c fiber.Ctx) {
	c.SetContext(ctx)
	c.Locals(idempotency.ContextKey, ctx)
}

// render has the app's ErrorHandler write the response for err. It reports false if err
// comes from a timeout middleware further in, whose handler is still running.
func (x *call) render(err error) bool {
	c, render := x.c, x.c.App().ErrorHandler
	if c.IsAbandoned() {
		if x.parent.Err() == nil || errors.Is(err, fiber.ErrServiceUnavailable) {
			return false
		}
		// The timeout was further out, so err is the handler's own and a retry will want it.
		// App.ErrorHandler does nothing after a timeout.
		render = c.App().Config().ErrorHandler
	}
	// The error handler belongs to the whole application, and knows of no transaction.
	setContext(idempotency.AllowOutsideTx(c.Context()), c)
	if render(c, err) != nil || c.Response().StatusCode() == http.StatusOK && !c.Response().IsBodyStream() && len(c.Response().Body()) == 0 {
		c.Status(http.StatusInternalServerError)
	}
	return true
}
