package idempotency

import (
	"context"

	"github.com/idempotency/idempotency/internal/engine"
)

// ContextKey is for adapters of frameworks whose own context does not pass values on from
// the request's. If such a context holds the work's context.Context under this key, every
// function of this module accepts it in place of the work's.
const ContextKey = engine.ContextKey

// Attempt returns, in the work of Do, DoTx or a flow, 1 for the first run, 2 for the
// first rerun, and so on. Elsewhere it returns 0.
func Attempt(ctx context.Context) int {
	if call := engine.CurrentCall(ctx); call != nil {
		return int(call.Record.Attempt)
	}
	return 0
}

// DeriveKey returns, in the work of Do or DoTx, an idempotency key for the downstream call
// named step. It is 32 hexadecimal digits that depend only on the scopes, the key, the
// payload and step, so every attempt gets the same. A request that passes through idemhttp
// or idemgrpc without a key gets a random one.
//
// It panics if ctx is not the work's or derived from it, because a provider would take an
// empty key for no key, and charge again.
func DeriveKey(ctx context.Context, step string) string {
	call := engine.CurrentCall(ctx)
	if call == nil {
		panic("idempotency: DeriveKey needs the context that the work or the handler was given (with gin, c.Request.Context())")
	}
	return engine.DeriveKey(call.Record, step)
}

type traceIDKey struct{}

// WithTraceID returns a context whose calls keep id with their key while it is running or
// abandoned, for Record.TraceID. Package idemotel and the adapters set it themselves.
func WithTraceID(ctx context.Context, id string) context.Context {
	return context.WithValue(ctx, traceIDKey{}, id)
}
