package middleware

import (
	"context"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
)

// deferCompletion keeps the key of the handler that runs under ctx held until wait returns
// its outcome. wait gets a context that ends after Timeout.
func (c Config) deferCompletion(ctx context.Context, current *call, wait func(context.Context) Outcome) {
	complete, ok := engine.DeferCompletion(ctx)
	if !ok {
		return
	}
	go func() {
		completion := engine.Completion{Err: engine.ErrPanic}
		defer func() {
			_ = recover() // No caller could recover it, and the key is abandoned with ErrPanic.
			complete(completion)
		}()
		ctx, cancel := withTimeout(context.WithoutCancel(ctx), c.Timeout)
		defer cancel()
		o := wait(ctx)
		o.Disposition = current.resolveDisposition(o.Disposition)
		completion = c.toCompletion(o)
	}()
}

// toCompletion returns the completion that Do would make of o.result.
func (c Config) toCompletion(o Outcome) engine.Completion {
	if !o.stores() {
		return engine.Completion{Err: o.cause(), Retryable: o.Disposition == Free}
	}
	data := o.Reply.Encode()
	if data == nil || len(data) > c.Store.MaxResult() {
		return engine.Completion{Outcome: model.NotStored}
	}
	return engine.Completion{Outcome: model.Value, Data: data}
}
