package sqltx

import (
	"context"

	"gorm.io/gorm"
)

// ContextKey is the key under which a framework's own context may hold the context of fn.
const ContextKey = "idempotency.context"

// writePolicy says which GORM writes may carry a context.
type writePolicy int

const (
	// allowOnlyTx allows the writes in the scope's transaction.
	allowOnlyTx writePolicy = iota
	// allowOutsideTx allows all writes except those in an enclosing transaction.
	allowOutsideTx
	allowAll
	allowNone
)

// scope is what a context knows about the transactions that enclose it.
type scope struct {
	policy writePolicy
	// tx and handle are nil if the code does not run in a transaction of its own.
	tx     *Tx
	handle *gorm.DB
	outer  *scope
}

type scopeKey struct{}

// findScope returns the innermost scope of ctx, or nil.
func findScope(ctx context.Context) *scope {
	if s, ok := ctx.Value(scopeKey{}).(*scope); ok {
		return s
	}
	if fnCtx, ok := ctx.Value(ContextKey).(context.Context); ok {
		s, _ := fnCtx.Value(scopeKey{}).(*scope)
		return s
	}
	return nil
}

// Bind returns the context and the handle for fn. The handle has the plugins and settings of
// base. GORM writes that carry the context are rejected unless they are in the transaction.
func (t *Tx) Bind(ctx context.Context, base *gorm.DB) (context.Context, *gorm.DB) {
	t.mu.Lock()
	if !t.isBorrowed && !t.isBound {
		t.watcher.setGracePeriod(t.options.GracePeriod)
	}
	t.isBound = true
	t.mu.Unlock()

	s := &scope{policy: allowOnlyTx, tx: t, outer: findScope(ctx)}
	ctx = context.WithValue(ctx, scopeKey{}, s)
	// With a context in the same session, NewDB drops the conditions of base.
	s.handle = base.Session(&gorm.Session{NewDB: true, Context: ctx, SkipDefaultTransaction: true})
	s.handle.Error, s.handle.Statement.ConnPool = nil, (*connPool)(t)
	return ctx, s.handle
}

// FindHandle returns the handle of the transaction that ctx is bound to, or nil.
func FindHandle(ctx context.Context) *gorm.DB {
	if s := findScope(ctx); s != nil {
		return s.handle
	}
	return nil
}

// AllowOutside returns a context under which no write is rejected.
func AllowOutside(ctx context.Context) context.Context {
	s := &scope{policy: allowAll, outer: findScope(ctx)}
	if s.outer != nil {
		s.tx, s.handle = s.outer.tx, s.outer.handle
	}
	return context.WithValue(ctx, scopeKey{}, s)
}

// IsOutsideAllowed reports whether AllowOutside applies to ctx.
func IsOutsideAllowed(ctx context.Context) bool {
	s := findScope(ctx)
	return s != nil && s.policy == allowAll
}

// ForbidWrites returns the context for a flow's code between steps, under which every GORM
// write is rejected.
func ForbidWrites(ctx context.Context) context.Context {
	return context.WithValue(ctx, scopeKey{}, &scope{policy: allowNone, outer: findScope(ctx)})
}

// LeaveTx returns the context for an fn whose result is stored outside any transaction, as that
// of Do or Step is. It allows writes on the pool. It rejects those in an enclosing transaction,
// because the result would be replayed after they had been rolled back.
func LeaveTx(ctx context.Context) context.Context {
	outer := findScope(ctx)
	if outer == nil {
		return ctx
	}
	return context.WithValue(ctx, scopeKey{}, &scope{policy: allowOutsideTx, outer: outer})
}
