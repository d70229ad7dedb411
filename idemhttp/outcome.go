package idemhttp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/middleware"
	"github.com/idempotency/idempotency/internal/response"
)

// statusClientClosedRequest is how nginx and grpc-gateway report a cancelled call.
const statusClientClosedRequest = 499

var errNoResponse = errors.New("the handler returned without a response")

// outcome says what becomes of the key, once the handler has returned under ctx. The status
// decides, whether or not the response can be replayed.
func (r *recorder) outcome(ctx context.Context) middleware.Outcome {
	r.WriteHeader(http.StatusOK)
	switch {
	case r.refused:
		return middleware.Outcome{Err: errStreaming}
	case r.waitForResponse != nil:
		return r.deferOutcome(ctx)
	case r.status == http.StatusOK && len(r.body) == 0 && !r.streaming && !r.hijacked && ctx.Err() != nil:
		// A handler that gives up often just returns. That must not be stored as a success.
		if r.inTx {
			return middleware.Outcome{Failure: errNoResponse, Err: context.Cause(ctx)}
		}
		return middleware.Outcome{Failure: errNoResponse, Err: fmt.Errorf("%w: %w", idempotency.ErrAbandoned, context.Cause(ctx))}
	}
	o := classifyReply(&response.Stored{Code: r.status, Fields: storedFields(r.outer, r.written), Body: r.body})
	if !r.hasWholeBody(ctx) {
		o.Reply = nil
	}
	return o
}

// hasWholeBody reports whether r.body is known to be the handler's whole response body.
func (r *recorder) hasWholeBody(ctx context.Context) bool {
	interrupted := r.streaming && ctx.Err() != nil
	// idemfiber flushes, and writes nothing, for a body stream that fasthttp sends later.
	bypassed := r.flushUnsupported && len(r.body) == 0
	return !r.overflowed && !r.hijacked && !interrupted && !bypassed
}

// classifyReply returns the default outcome of a response.
func classifyReply(reply *response.Stored) middleware.Outcome {
	if reply.Code < http.StatusBadRequest {
		return middleware.Outcome{Reply: reply, Disposition: Store}
	}
	if isKeyProblem(reply) {
		// It describes another service's key. Storing "in progress" would repeat it for ever,
		// and freeing the key would repeat whatever the handler did before that call.
		return middleware.Outcome{
			Reply: reply, Disposition: Abandon,
			Failure: fmt.Errorf("%w, passing on an idempotency problem from a call of its own", newStatusError(reply.Code)),
		}
	}
	return middleware.Outcome{Reply: reply, Disposition: dispositionOf(reply), Failure: newStatusError(reply.Code)}
}

func newStatusError(status int) error { return fmt.Errorf("the handler answered %d", status) }

// dispositionOf returns the default for a response whose status is 400 or more.
func dispositionOf(reply *response.Stored) Disposition {
	switch reply.Code {
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusUnsupportedMediaType, http.StatusTooEarly, http.StatusTooManyRequests:
		return Free
	case http.StatusRequestTimeout, http.StatusServiceUnavailable:
		// Timeout wrappers and proxies send these during or after the work. Only
		// Retry-After shows that the handler turned the request away on purpose.
		if len(fieldValues(reply, "Retry-After")) > 0 {
			return Free
		}
		return Abandon
	}
	if reply.Code >= statusClientClosedRequest {
		return Abandon
	}
	return Store
}

// isKeyProblem reports whether the reply is a Problem about an idempotency key. It
// ignores Content-Type, which a handler that passes a response on may not copy.
func isKeyProblem(reply *response.Stored) bool {
	const maxProblem = 4096
	body, err := decodedBody(reply)
	if err != nil {
		return false
	}
	var p struct{ Type string }
	_ = json.NewDecoder(io.LimitReader(body, maxProblem)).Decode(&p) // Any other body leaves Type empty.
	return strings.HasPrefix(p.Type, typePrefix) && p.Type != TypeRejected
}
