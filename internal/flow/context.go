package flow

import (
	"context"

	"github.com/idempotency/idempotency/internal/engine"
)

// WithoutValues returns a context with parent's deadline and cancellation, and with none of the
// application's values. It calls onHidden with each key that is looked up and that parent has.
func WithoutValues(parent context.Context, onHidden func(key any)) context.Context {
	return &valuelessContext{Context: parent, values: context.WithoutCancel(parent), onHidden: onHidden}
}

type valuelessContext struct {
	context.Context
	values   context.Context
	onHidden func(key any)
}

func (c *valuelessContext) Value(key any) any {
	value := c.Context.Value(key)
	// A value that WithoutCancel hides is package context's own, and carries the cancellation.
	if _, isCall := value.(*engine.Call); value == nil || isCall || c.values.Value(key) == nil {
		return value
	}
	c.onHidden(key)
	return nil
}
