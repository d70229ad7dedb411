package engine

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/idempotency/idempotency/internal/sqltx"
	"github.com/idempotency/idempotency/model"
)

// ContextKey is the key under which a framework's own context may hold fn's context.
const ContextKey = sqltx.ContextKey

// ErrLockedByCaller means that fn tried to write its own key from outside its transaction.
var ErrLockedByCaller = errors.New("the call was made from the transaction that holds the key")

// Call is what a context knows about the fn that it belongs to.
type Call struct {
	// Record is the record that the call holds.
	Record *model.Record

	outer     *Call
	engine    *shared    // It is nil unless this call itself holds the key.
	execution *Execution // It is nil unless this call holds the key by a lease.
	locking   bool       // The call's transaction has locked the record.
	// lockedIDs are the other records that the transaction has locked.
	lockedIDs map[model.ID]bool
	returned  atomic.Bool

	// keySeed and outboundCounts are for NextOutboundKey.
	keySeed        string
	outboundMu     sync.Mutex
	outboundCounts map[string]uint64
}

type callKey struct{}

// ContextValue is like ctx.Value, and also looks in the context that ctx holds under ContextKey.
func ContextValue(ctx context.Context, key any) any { return Resolve(ctx).Value(key) }

// Resolve returns ctx, with the values of the context that it holds under ContextKey.
func Resolve(ctx context.Context) context.Context {
	if inner, ok := ctx.Value(ContextKey).(context.Context); ok {
		return resolvedContext{ctx, inner}
	}
	return ctx
}

type resolvedContext struct {
	context.Context
	inner context.Context
}

func (r resolvedContext) Value(key any) any {
	if key == ContextKey {
		return nil // The context is resolved already.
	}
	if value := r.Context.Value(key); value != nil {
		return value
	}
	return r.inner.Value(key)
}

// CurrentCall returns the innermost call of ctx, or nil.
func CurrentCall(ctx context.Context) *Call {
	c, _ := ContextValue(ctx, callKey{}).(*Call)
	return c
}

// WithoutKey marks a request that passes through an adapter with no key. Its record has
// a random ID, so that keys derived from it are unique to the request.
func WithoutKey(ctx context.Context) context.Context {
	if CurrentCall(ctx) != nil {
		return ctx
	}
	c := &Call{Record: &model.Record{}}
	_, _ = rand.Read(c.Record.ID[:]) // It never fails.
	return context.WithValue(ctx, callKey{}, c)
}

type resultKindKey struct{}

// WithResultKind returns a context whose next call stores kind as its Note.Kind.
func WithResultKind(ctx context.Context, kind string) context.Context {
	return context.WithValue(ctx, resultKindKey{}, resultKind{kind, CurrentCall(ctx)})
}

// ResultKind returns the kind that WithResultKind set for a call under ctx. Calls that are
// nested in that one get none.
func ResultKind(ctx context.Context) string {
	if k, ok := ctx.Value(resultKindKey{}).(resultKind); ok && k.enclosing == CurrentCall(ctx) {
		return k.name
	}
	return ""
}

type resultKind struct {
	name      string
	enclosing *Call
}

// enter returns the context for c's fn.
func (c *Call) enter(ctx context.Context) context.Context {
	c.outer = CurrentCall(ctx)
	return context.WithValue(ctx, callKey{}, c)
}

// isEnclosedBy reports whether ctx belongs to a call that holds a key, is still running, and
// satisfies match.
func isEnclosedBy(ctx context.Context, match func(*Call) bool) bool {
	for c := CurrentCall(ctx); c != nil; c = c.outer {
		if c.engine != nil && !c.returned.Load() && match(c) {
			return true
		}
	}
	return false
}

// HoldsKey reports whether ctx belongs to a running call that holds a key.
func HoldsKey(ctx context.Context) bool { return isEnclosedBy(ctx, func(*Call) bool { return true }) }

// isLockedByCaller reports whether a transaction that encloses ctx has locked id, so that a
// write to id would deadlock.
func (e *Engine) isLockedByCaller(ctx context.Context, id model.ID) bool {
	return isEnclosedBy(ctx, func(c *Call) bool { return c.locking && c.engine == e.shared && (c.Record.ID == id || c.lockedIDs[id]) })
}

// isHeldByCaller reports whether a call that encloses ctx is the owner of r.
func isHeldByCaller(ctx context.Context, r *model.Record) bool {
	return isEnclosedBy(ctx, func(c *Call) bool { return c.Record.Owner == r.Owner })
}
