package idemhttp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/middleware"
)

// Problem is a response of this package's own, in the form of RFC 9457.
type Problem struct {
	Type   string `json:"type"`
	Status int    `json:"status"`
	Title  string `json:"title"`
	Detail string `json:"detail,omitempty"`
	// Err is the cause. It is for logs, and is never sent to the client.
	Err error `json:"-"`
}

const typePrefix = "urn:idempotency:"

// The values of Problem.Type.
const (
	TypeMissingKey          = typePrefix + "missing-key"          // 400
	TypeInvalidKey          = typePrefix + "invalid-key"          // 400
	TypeInvalidBody         = typePrefix + "invalid-body"         // 400 or 411
	TypeNoScope             = typePrefix + "no-scope"             // 401, with WWW-Authenticate
	TypeNotFound            = typePrefix + "not-found"            // 404, only from Error
	TypeNotAcceptable       = typePrefix + "not-acceptable"       // 406
	TypeInProgress          = typePrefix + "in-progress"          // 409, with Retry-After
	TypeAbandoned           = typePrefix + "abandoned"            // 409
	TypeNoResult            = typePrefix + "no-result"            // 409
	TypeTooLarge            = typePrefix + "too-large"            // 413
	TypeUnsupportedProtocol = typePrefix + "unsupported-protocol" // 415
	TypeMismatch            = typePrefix + "mismatch"             // 422
	TypeRejected            = typePrefix + "rejected"             // 422, only from Error
	TypeFailed              = typePrefix + "failed"               // 500, only from Error
	TypeMisconfigured       = typePrefix + "misconfigured"        // 500
	TypeNotStorable         = typePrefix + "not-storable"         // 500
	TypeUnavailable         = typePrefix + "unavailable"          // 503, with Retry-After
)

const (
	adviceRetry = "Retry with the same key."
	adviceCheck = "Do not send it again under a new key until you have checked what it did."
)

var (
	problemMissingKey     = newProblem(TypeMissingKey, 400, "An idempotency key is required", "")
	problemInvalidKey     = newProblem(TypeInvalidKey, 400, "The idempotency key is invalid", "")
	problemInvalidBody    = newProblem(TypeInvalidBody, 400, "The request body cannot be read", "")
	problemInvalidPayload = newProblem(TypeInvalidBody, 400, "The request cannot be compared with a retry", "It may contain text that is not valid UTF-8.")
	problemNoScope        = newProblem(TypeNoScope, 401, "The client is not identified", "")
	problemNotFound       = newProblem(TypeNotFound, 404, "No request has this idempotency key", "")
	problemNotAcceptable  = newProblem(TypeNotAcceptable, 406, "The stored response has an encoding that is not accepted", "Retry with the first request's Accept-Encoding.")
	problemInProgress     = newProblem(TypeInProgress, 409, "The request is still being processed", adviceRetry)
	problemAbandoned      = newProblem(TypeAbandoned, 409, "The request was interrupted, and may have taken effect", adviceCheck)
	problemNoResult       = newProblem(TypeNoResult, 409, "The request was processed, and its response was not kept", adviceCheck)
	problemLengthRequired = newProblem(TypeInvalidBody, 411, "The request body is empty, or was read before it could be compared", "Send a Content-Length header.")
	problemTooLarge       = newProblem(TypeTooLarge, 413, "The request body is too large", "")
	problemRPC            = newProblem(TypeUnsupportedProtocol, 415, "Idempotency keys are not supported for this protocol", errRPC.Error())
	problemMismatch       = newProblem(TypeMismatch, 422, "The key was used for a different request", middleware.MismatchAdvice)
	problemRejected       = newProblem(TypeRejected, 422, "The request was rejected", "A retry with the same key gets the same answer.")
	problemFailed         = newProblem(TypeFailed, 500, "The request failed, and may have taken effect", adviceRetry)
	problemMisconfigured  = newProblem(TypeMisconfigured, 500, "The server's idempotency middleware is set up wrongly", "The request was not processed.")
	problemOutsideTx      = newProblem(TypeMisconfigured, 500, "The server attempted a write outside the request's transaction", adviceRetry)
	problemNotStorable    = newProblem(TypeNotStorable, 500, "The response cannot be stored", "The request had no effect.")
	problemUnavailable    = newProblem(TypeUnavailable, 503, "The idempotency store is unavailable", adviceRetry)
)

func newProblem(kind string, status int, title, detail string) Problem {
	return Problem{Type: kind, Status: status, Title: title, Detail: detail}
}

// Error writes the response for an error from [Key], Do, DoTx or a flow. The response
// never holds the error's text, and the cause of a 5xx is logged to slog.Default.
//
// The store's errors get the responses that the middleware gives them. An unfinished
// flow gets 409 with Retry-After, whatever stopped it. An error marked Final gets 422;
// to tell the client more, test for your own errors before you call Error. Any other
// error gets 500.
func Error(w http.ResponseWriter, r *http.Request, err error) {
	writeWith(WriteProblem, w, r, problemOf(err, problemFailed))
}

// WriteProblem writes p as application/problem+json. If the server is at fault, it
// logs the cause to slog.Default.
func WriteProblem(w http.ResponseWriter, r *http.Request, p Problem) {
	serverFault := p.Status >= http.StatusInternalServerError || errors.Is(p.Err, errRPC) || errors.Is(p.Err, errBodyConsumed) ||
		errors.Is(p.Err, idempotency.ErrInvalidPayload) // The payload's type may be the cause.
	if serverFault && !errors.Is(p.Err, context.Canceled) {
		slog.ErrorContext(r.Context(), "idemhttp: "+p.Title, "error", p.Err)
	}
	w.Header().Set("Content-Type", "application/problem+json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(p.Status)
	_ = json.NewEncoder(w).Encode(p) // This fails only if the client has gone.
}

// writeWith sets the headers that p's status calls for, and then calls write.
func writeWith(write func(http.ResponseWriter, *http.Request, Problem), w http.ResponseWriter, r *http.Request, p Problem) {
	switch {
	case p.Type == TypeInProgress || p.Type == TypeUnavailable:
		w.Header().Set("Retry-After", "1")
	case p.Type == TypeNoScope && w.Header().Get("WWW-Authenticate") == "":
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	write(w, r, p)
}

// problemError is an error that has already been given its response.
type problemError struct{ Problem }

func (e *problemError) Error() string { return e.Err.Error() }
func (e *problemError) Unwrap() error { return e.Err }

func (p Problem) causedBy(err error) error {
	p.Err = err
	return &problemError{p}
}

func (p Problem) withDetail(detail string) Problem {
	p.Detail = detail
	return p
}

// problemOf returns the response for err, or p if err is of no known kind.
func problemOf(err error, p Problem) Problem {
	var (
		known    *problemError
		final    *idempotency.FinalError
		tooLarge *http.MaxBytesError
	)
	switch {
	case errors.Is(err, middleware.ErrScope):
		p = problemNoScope
	// These two come before the rest, because they wrap the error that interrupted the work.
	case errors.Is(err, idempotency.ErrInProgress):
		p = problemInProgress
	case errors.Is(err, idempotency.ErrAbandoned):
		p = problemAbandoned
	case errors.As(err, &final):
		p = problemRejected
	case errors.As(err, &known):
		p = known.Problem
	case errors.Is(err, idempotency.ErrInvalidKey):
		p = problemInvalidKey
	case errors.Is(err, idempotency.ErrInvalidPayload):
		p = problemInvalidPayload
	case errors.As(err, &tooLarge):
		p = problemTooLarge.withDetail(fmt.Sprintf("The limit is %d bytes.", tooLarge.Limit))
	case errors.Is(err, idempotency.ErrMismatch):
		p = problemMismatch
	case errors.Is(err, idempotency.ErrConflict): // This includes ErrNoResult.
		p = problemNoResult
	case errors.Is(err, idempotency.ErrNotFound):
		p = problemNotFound
	case errors.Is(err, errStreaming), errors.Is(err, idempotency.ErrResultTooLarge):
		p = problemNotStorable
	case errors.Is(err, middleware.ErrNestedTransaction):
		p = problemMisconfigured
	case errors.Is(err, idempotency.ErrOutsideTx):
		p = problemOutsideTx
	case errors.Is(err, idempotency.ErrUnavailable), errors.Is(err, idempotency.ErrTxAborted):
		p = problemUnavailable
	}
	p.Err = err
	return p
}
