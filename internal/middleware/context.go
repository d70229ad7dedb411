package middleware

import (
	"cmp"
	"context"
	"regexp"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/engine"
)

// Disposition is what becomes of a key after its handler.
type Disposition int32

// The dispositions, which idemhttp and idemgrpc document.
const (
	Store Disposition = iota + 1
	Free
	Abandon
)

// call is what a running handler can reach through its context.
type call struct {
	key      string
	label    string
	tx       *gorm.DB
	override atomic.Int32 // The Disposition given to Settle, or 0.
}

type callKey struct{}

// callFrom returns the call that ctx belongs to, or an empty one.
func callFrom(ctx context.Context) *call {
	if c, ok := engine.Resolve(ctx).Value(callKey{}).(*call); ok {
		return c
	}
	return &call{}
}

// covers reports whether c already holds the key or the transaction that r needs.
// That happens when the middleware is mounted twice, and the inner one would
// otherwise wait for the outer one.
func (c *call) covers(r Request) bool {
	if r.Key == "" {
		return c.tx != nil
	}
	return c.key == r.Key
}

// resolveDisposition returns the disposition given to Settle, or else byStatus.
func (c *call) resolveDisposition(byStatus Disposition) Disposition {
	return cmp.Or(Disposition(c.override.Load()), byStatus)
}

// Tx returns the handler's transaction, or nil.
func Tx(ctx context.Context) *gorm.DB { return callFrom(ctx).tx }

// Settle overrides the disposition of the handler's reply.
func Settle(ctx context.Context, d Disposition) { callFrom(ctx).override.Store(int32(d)) }

// NotRun is called when the middleware refuses the request with this label before its
// handler starts. If the middleware is mounted twice, NotRun frees the outer key, which
// would otherwise be abandoned as if the refusal had come from another service.
func NotRun(ctx context.Context, label string) {
	if outer := callFrom(ctx); outer.label == label {
		outer.override.Store(int32(Free))
	}
}

// PassThrough returns the context for a request that the middleware does not guard.
// DeriveKey gives random keys in it, so a handler works with or without a key.
func PassThrough(ctx context.Context) context.Context { return engine.WithoutKey(ctx) }

var traceparentPattern = regexp.MustCompile(`^[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}`)

// withTraceID adds the trace ID of a valid traceparent header to ctx.
func withTraceID(ctx context.Context, traceparent string) context.Context {
	if match := traceparentPattern.FindStringSubmatch(traceparent); match != nil {
		return idempotency.WithTraceID(ctx, match[1])
	}
	return ctx
}
