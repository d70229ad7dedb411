package idemotel

import (
	"context"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/idempotency/idempotency"
)

var _ idempotency.Propagator = (*observedContext)(nil)

// Inject stores the span of the call that begins a flow, in the W3C Trace Context format.
func (c *observedContext) Inject(ctx context.Context, values map[string]string) {
	propagation.TraceContext{}.Inject(ctx, propagation.MapCarrier(values))
}

// Extract makes the span of this attempt the parent of the flow's steps. If another call began
// the flow, it links that call's span to this one.
func (c *observedContext) Extract(ctx context.Context, values map[string]string) context.Context {
	span := trace.SpanFromContext(c)
	origin := trace.SpanContextFromContext(propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier(values)))
	if origin.IsValid() && origin.SpanID() != span.SpanContext().SpanID() {
		span.AddLink(trace.Link{SpanContext: origin})
	}
	return trace.ContextWithSpan(ctx, span)
}
