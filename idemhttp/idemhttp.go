// Package idemhttp is net/http middleware for the Idempotency-Key header. The
// first request with a key runs the handler, and a retry gets the same response.
//
// [New] returns the middleware, and [NewWebhook] its variant for webhooks. A handler that
// calls the store or a flow itself needs no middleware, and uses [Key] and [Error] instead.
package idemhttp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/middleware"
)

// DefaultHeader is the header that holds the key, unless Options.Header names another.
const DefaultHeader = "Idempotency-Key"

// Options configure the middleware. Nil means all defaults.
type Options struct {
	// Header is the header that holds the key. The default is Idempotency-Key.
	Header string
	// Key returns a key that is not in a header, such as a request_id field of body, or ""
	// if the request has none. An error gets 400. Key excludes Header, and makes the middleware
	// read the body of every guarded request. The default is to read Header.
	Key func(r *http.Request, body []byte) (string, error)
	// Methods are the methods that the middleware guards. The default is POST and PATCH.
	Methods []string
	// Required refuses a request with no key. The default is to pass it through.
	Required bool
	// MaxBody is the size in bytes of the largest request body. In transaction mode it also
	// applies to a request with no key. The default is 1 MiB.
	MaxBody int64
	// Payload returns what a retry must repeat, as idempotency.Request.Payload. An
	// error refuses the request. The default is the function Payload.
	Payload func(r *http.Request, body []byte) (any, error)
	// Problem writes the middleware's own responses. The default is WriteProblem.
	Problem func(http.ResponseWriter, *http.Request, Problem)
	// Transaction runs the handler in a transaction, which it gets from Tx. Its rows
	// commit with the stored response. The default is no transaction.
	Transaction bool
	// Rerun lets a retry run an abandoned request again. The default is to refuse it.
	Rerun bool
	// TTL is how long a response is kept. The default is the store's.
	TTL time.Duration
	// Wait is how long a retry waits for the response of a request that is still
	// running, before it gets 409. The default is 10 seconds, or the store's Wait if
	// that is longer. A negative value means no wait. In transaction mode a retry
	// always waits for the first request's transaction to end.
	Wait time.Duration
	// Timeout is how long a handler may run before its context ends. Neither a client
	// that disconnects nor a deadline set by outer middleware ends that context. The
	// default is 5 minutes. A negative value means no limit.
	Timeout time.Duration
}

// SingleTenant is the scope function of a service that has only one client.
func SingleTenant(*http.Request) (string, error) { return middleware.SingleScope, nil }

// Tx returns the handler's transaction in transaction mode, with or without a key.
// It returns nil otherwise, and for a method that the middleware does not guard.
func Tx(r *http.Request) *gorm.DB { return middleware.Tx(r.Context()) }

// Disposition is what becomes of a key after its handler. In transaction mode Free
// and Abandon both roll back and let a retry run.
type Disposition = middleware.Disposition

const (
	// Store keeps the response for retries. It is the default for a status below 500
	// that Free and Abandon do not list.
	Store = middleware.Store
	// Free lets a retry run the handler. It is the default for 401, 403, 415, 425 and
	// 429, and for 408 and 503 if the handler sets Retry-After.
	Free = middleware.Free
	// Abandon refuses retries, because nobody knows whether the request took effect. It
	// is the default for any other 408 or 5xx, for 499, and for a Problem of this
	// package that the handler passes on.
	Abandon = middleware.Abandon
)

// Settle lets a handler override the disposition that its status would have.
func Settle(r *http.Request, d Disposition) { middleware.Settle(r.Context(), d) }

// New returns the middleware.
//
// The scope function names the client, such as the authenticated user. No client can
// use another's keys or see another's responses. A request whose scope is empty or
// fails gets 401.
//
// A replay runs nothing inside the middleware, so authentication and authorisation
// belong outside it.
func New(s *idempotency.Store, scope func(*http.Request) (string, error), o *Options) (func(http.Handler) http.Handler, error) {
	g := &guard{Options: *cmp.Or(o, &Options{}), scope: scope, keyName: "idempotency key"}
	return g.build(s)
}

// build validates g's options, fills in their defaults and returns the middleware.
func (g *guard) build(s *idempotency.Store) (func(http.Handler) http.Handler, error) {
	var err error
	g.config, err = middleware.Config{
		Store: s, Transaction: g.Transaction, Rerun: g.Rerun, TTL: g.TTL, Wait: g.Wait, Timeout: g.Timeout,
	}.WithDefaults(g.scope != nil)
	switch {
	case err != nil:
		return nil, fmt.Errorf("idemhttp: %w", err)
	case g.MaxBody < 0:
		return nil, fmt.Errorf("idemhttp: MaxBody is negative: %d", g.MaxBody)
	case g.Key != nil && g.Header != "":
		return nil, errors.New("idemhttp: Options.Key and Options.Header must not both be set")
	case strings.ContainsAny(g.Header, " \t\r\n:"):
		return nil, fmt.Errorf("idemhttp: %q is not a header name", g.Header)
	}
	g.Header = http.CanonicalHeaderKey(cmp.Or(g.Header, DefaultHeader))
	g.MaxBody = cmp.Or(g.MaxBody, 1<<20)
	if g.Methods = slices.Clone(g.Methods); len(g.Methods) == 0 {
		g.Methods = []string{http.MethodPost, http.MethodPatch}
	}
	if g.Payload == nil {
		g.Payload = Payload
	}
	if g.Problem == nil {
		g.Problem = WriteProblem
	}
	return g.wrap, nil
}

// guard is the middleware, with its defaults filled in.
type guard struct {
	Options
	config    middleware.Config
	scope     func(*http.Request) (string, error)
	keyName   string // It names the result of Options.Key in a Problem.
	isWebhook bool
}

func (g *guard) wrap(next http.Handler) http.Handler {
	mountErr := checkMount(next)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case !g.guards(r):
			passThrough(next, w, r, r.Body)
		case mountErr != nil:
			g.refuse(w, r, mountErr)
		default:
			g.serve(w, r, next)
		}
	})
}

// guards reports whether r needs more than to be passed through.
func (g *guard) guards(r *http.Request) bool {
	return (g.mayHaveKey(r) || g.Transaction) &&
		slices.ContainsFunc(g.Methods, func(method string) bool { return strings.EqualFold(method, r.Method) })
}

// mayHaveKey reports whether r has a key, must have one, or has to be read to find out.
func (g *guard) mayHaveKey(r *http.Request) bool {
	return len(r.Header[g.Header]) > 0 || g.Required || g.Key != nil
}

// serve answers r with the handler's response, a replay or a Problem.
func (g *guard) serve(w http.ResponseWriter, r *http.Request, next http.Handler) {
	admitted, err := g.admit(w, r)
	if err != nil {
		g.refuse(w, r, err)
		return
	}
	if admitted.Key == "" && !g.Transaction {
		passThrough(next, w, r, admitted.body)
		return
	}
	var rec *recorder
	stored, err := admitted.config.Run(r.Context(), admitted.Request, func(ctx context.Context) middleware.Outcome {
		rec = newRecorder(w, g.config.Store.MaxResult(), g.Transaction)
		inner := r.WithContext(ctx)
		inner.Body, inner.Header = admitted.body, withDecodableEncodings(r.Header)
		serveCopy(next, rec, r, inner)
		if g.isWebhook {
			return requireSuccess(rec.outcome(ctx))
		}
		return rec.outcome(ctx)
	})
	if stored != nil {
		err = replay(w, r, stored)
	}
	switch {
	case err != nil && rec == nil:
		g.refuse(w, r, err)
	case err != nil:
		writeWith(g.Problem, w, r, problemOf(err, problemUnavailable))
	case stored == nil:
		rec.send()
	}
}

// refuse answers a request whose handler has not run.
func (g *guard) refuse(w http.ResponseWriter, r *http.Request, err error) {
	middleware.NotRun(r.Context(), label(r))
	writeWith(g.Problem, w, r, problemOf(err, problemUnavailable))
}

// passThrough calls next, unguarded, with a copy of r that has body.
func passThrough(next http.Handler, w http.ResponseWriter, r *http.Request, body io.ReadCloser) {
	inner := r.WithContext(middleware.PassThrough(r.Context()))
	inner.Body = body
	serveCopy(next, w, r, inner)
}

// serveCopy calls next with inner, which is a copy of r.
func serveCopy(next http.Handler, w http.ResponseWriter, r, inner *http.Request) {
	defer func() {
		// Outer middleware reads the pattern that an inner ServeMux matched, for its metrics.
		if inner.Pattern != r.Pattern {
			r.Pattern = inner.Pattern
		}
		removeUploads(r, inner)
	}()
	next.ServeHTTP(w, inner)
}

// removeUploads removes the temporary files of a form that was parsed on inner, a copy of r.
// The server removes only those of the request that it created.
func removeUploads(r, inner *http.Request) {
	if inner.MultipartForm != nil && inner.MultipartForm != r.MultipartForm {
		_ = inner.MultipartForm.RemoveAll()
	}
}
