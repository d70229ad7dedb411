package idemhttp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/outbound"
)

// ErrBodyNotReplayable means that a request has a key and a body but no GetBody, so the
// transport could not retry it. The request was not sent.
var ErrBodyNotReplayable = errors.New("idemhttp: the request was not sent, because a retry could not replay its body: " +
	"pass a *bytes.Reader, *bytes.Buffer or *strings.Reader to http.NewRequest, or set Request.GetBody")

// TransportOptions configure [NewTransport]. Nil means all defaults.
type TransportOptions struct {
	// Header is the header that holds the key. The default is Idempotency-Key.
	Header string
	// MaxElapsed is how long after the first failure a retry may start. The default is 1
	// minute. A negative value means no limit but the request's context.
	MaxElapsed time.Duration
	// MaxAttempts limits the attempts, including the first. The default is no limit.
	MaxAttempts int
}

// NewTransport returns a transport that sends requests through base, or through
// http.DefaultTransport if base is nil, and retries them with one idempotency key. Use it
// only for servers that honour the header: any other server executes each retry.
//
// A POST or PATCH with no key gets one. Inside fn, a step or a handler it is derived from
// the enclosing key, the method, the URL and the count of earlier requests with that method
// and URL in this attempt, so a rerun repeats its keys. Elsewhere it is random.
//
// A request with a key or a safe method is retried with backoff after a transport error,
// [TypeInProgress], 429, 502, 503 and 504, and no sooner than Retry-After. When the next
// retry would exceed a limit or the context's deadline, the caller gets the last response
// or error. An earlier attempt may then have taken effect.
func NewTransport(base http.RoundTripper, o *TransportOptions) http.RoundTripper {
	o = cmp.Or(o, &TransportOptions{})
	if base == nil {
		base = http.DefaultTransport
	}
	return &transport{
		base:   base,
		header: http.CanonicalHeaderKey(cmp.Or(o.Header, DefaultHeader)),
		limits: outbound.Limits{MaxElapsed: o.MaxElapsed, MaxAttempts: o.MaxAttempts},
	}
}

type transport struct {
	base   http.RoundTripper
	header string
	limits outbound.Limits
}

// RoundTrip implements http.RoundTripper.
func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	hasKey := t.readKey(r) != ""
	needsKey := !hasKey && (strings.EqualFold(r.Method, http.MethodPost) || strings.EqualFold(r.Method, http.MethodPatch))
	isReplayable := r.Body == nil || r.Body == http.NoBody || r.GetBody != nil
	switch {
	case r.URL == nil, !hasKey && !needsKey && (!isReplayable || !isSafeMethod(r.Method)):
		return t.base.RoundTrip(r)
	case !isReplayable:
		_ = r.Body.Close() // RoundTrip must close the body on every path.
		return nil, ErrBodyNotReplayable
	case !needsKey:
		return t.sendWithRetry(r)
	case r.Response != nil && t.readKey(r.Response.Request) != "":
		return t.sendRedirected(r)
	}
	return t.sendWithRetry(t.withKey(r, outbound.NewKey(r.Context(), formatTarget(r))))
}

// CloseIdleConnections lets http.Client.CloseIdleConnections reach the base transport.
func (t *transport) CloseIdleConnections() {
	(&http.Client{Transport: t.base}).CloseIdleConnections()
}

// sendWithRetry sends r until an attempt needs no retry or the retries end.
func (t *transport) sendWithRetry(r *http.Request) (response *http.Response, err error) {
	attemptCount := 0
	ctxErr := t.limits.Retry(r.Context(), func() outbound.Decision {
		attemptCount++
		request := r
		if attemptCount > 1 {
			request, err = rewindRequest(r)
			if err != nil {
				return outbound.Decision{}
			}
		}
		response, err = t.sendOnce(request)
		if err != nil {
			return outbound.Decision{ShouldRetry: !isPermanentError(err)}
		}
		return classifyResponse(response)
	}, func() {
		if response != nil {
			_ = response.Body.Close() // net/http drains a short body, so the connection is reused.
			response, err = nil, fmt.Errorf("status %d", response.StatusCode)
		}
	})
	if ctxErr != nil && response == nil && !errors.Is(err, ctxErr) {
		return nil, &retryInterruptedError{ctxErr: ctxErr, lastErr: err, attemptCount: attemptCount}
	}
	return response, err
}

// sendOnce makes one attempt. It returns either a response or an error.
func (t *transport) sendOnce(r *http.Request) (*http.Response, error) {
	response, err := t.base.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	// http.Client also accepts a response without these fields from a RoundTripper.
	response.Request = cmp.Or(response.Request, r)
	if response.Body == nil {
		response.Body = http.NoBody
	}
	if t.readKey(r) != "" && shouldPrefetch(response) {
		if err := prefetchBody(response); err != nil {
			return nil, fmt.Errorf("idemhttp: read the response body: %w", err)
		}
	}
	return response, nil
}

// readKey returns r's key, or "". It also finds a header whose name is not canonical.
func (t *transport) readKey(r *http.Request) string {
	if r == nil {
		return ""
	}
	for name, values := range r.Header {
		if len(values) > 0 && strings.EqualFold(name, t.header) && strings.TrimSpace(values[0]) != "" {
			return values[0]
		}
	}
	return ""
}

// withKey returns a copy of r that has key. A RoundTripper must not modify its request.
func (t *transport) withKey(r *http.Request, key string) *http.Request {
	keyed := *r
	keyed.Header = make(http.Header, len(r.Header)+1)
	maps.Copy(keyed.Header, r.Header)
	keyed.Header[t.header] = []string{key}
	return &keyed
}

// rewindRequest returns a copy of r with an unread body.
func rewindRequest(r *http.Request) (*http.Request, error) {
	rewound := *r
	if r.GetBody == nil || r.Body == nil {
		return &rewound, nil
	}
	body, err := r.GetBody()
	if err != nil {
		return nil, fmt.Errorf("idemhttp: Request.GetBody failed after the request was sent: %w", err)
	}
	rewound.Body = body
	return &rewound, nil
}

// formatTarget returns r's method and URL. It omits the credentials, which may be rotated
// between reruns, and the fragment, which is not sent.
func formatTarget(r *http.Request) string {
	return r.Method + " " + r.URL.Scheme + "://" + r.URL.Host + r.URL.RequestURI()
}

func isSafeMethod(method string) bool {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	return false
}

// retryInterruptedError reports that the request's context prevented a retry.
type retryInterruptedError struct {
	ctxErr, lastErr error
	attemptCount    int
}

func (e *retryInterruptedError) Error() string {
	return fmt.Sprintf("idemhttp: %v after attempt %d failed: %v", e.ctxErr, e.attemptCount, e.lastErr)
}

func (e *retryInterruptedError) Unwrap() []error { return []error{e.ctxErr, e.lastErr} }

// Timeout is what url.Error.Timeout calls.
func (e *retryInterruptedError) Timeout() bool { return errors.Is(e.ctxErr, context.DeadlineExceeded) }
