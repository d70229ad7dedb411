package idemhttp

import (
	"context"
	"errors"
	"net/http"

	"github.com/idempotency/idempotency/internal/middleware"
	"github.com/idempotency/idempotency/internal/response"
)

var errDeferred = errors.New("the handler left its response to outer middleware")

// DeferResponse is for adapters of frameworks in which outer middleware renders a handler's
// error after this middleware has returned. w is the writer that the middleware gave the
// handler, which must not have been flushed. With any other writer it does nothing.
//
// The middleware then sends nothing, and calls wait on another goroutine. wait returns what
// outer middleware sent, with all its headers, and that response decides what becomes of the
// key. Until then the lease is renewed and Store.Drain waits. wait must return when its
// context ends, after Options.Timeout, and the key is then abandoned.
//
// Transaction mode rolls back at once and does not call wait, because outer middleware may
// need the transaction's locks.
func DeferResponse(w http.ResponseWriter, wait func(context.Context) Response) {
	if r, ok := w.(*recorder); ok {
		r.outer, r.waitForResponse = r.outer.Clone(), wait
	}
}

// deferOutcome returns the outcome of a handler that has called DeferResponse under ctx.
func (r *recorder) deferOutcome(ctx context.Context) middleware.Outcome {
	if r.inTx {
		middleware.Settle(ctx, Free) // There is no response for the handler's own Settle to store.
		return middleware.Outcome{Failure: errDeferred}
	}
	return middleware.Outcome{Disposition: Abandon, Failure: errDeferred, Deferred: func(ctx context.Context) middleware.Outcome {
		sent := r.waitForResponse(ctx)
		if ctx.Err() != nil {
			return middleware.Outcome{Failure: errDeferred, Err: ctx.Err()}
		}
		return classifyReply(&response.Stored{Code: sent.Status, Fields: storedFields(r.outer, sent.Header), Body: sent.Body})
	}}
}
