package idemotel_test

import (
	"context"
	"fmt"

	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/repository/memrepo"
)

// provider stands in for an SDK's, and prints the name of each span.
type (
	provider struct{ noop.TracerProvider }
	tracer   struct{ noop.Tracer }
)

func (provider) Tracer(string, ...trace.TracerOption) trace.Tracer { return tracer{} }

func (t tracer) Start(ctx context.Context, name string, o ...trace.SpanStartOption) (context.Context, trace.Span) {
	fmt.Println(name)
	return t.Tracer.Start(ctx, name, o...)
}

func ExampleNew() {
	observer, _ := idemotel.New(&idemotel.Options{TracerProvider: provider{}}) // Nil options use the global providers.
	store, _ := idempotency.New(memrepo.New(nil), &idempotency.Options{Observer: observer})
	_, _ = store.TryReserve(context.Background(), "order-42")
	// Output: idempotency.TryReserve
}
