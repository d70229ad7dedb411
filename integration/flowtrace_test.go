package integration

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

func TestRecover_LinksSpanToRequestThatStartedFlow(t *testing.T) {
	t.Parallel()
	recorder := tracetest.NewSpanRecorder()
	observer, err := idemotel.New(&idemotel.Options{TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))})
	require.NoError(t, err)
	s, _ := testdb.New(t, "sqlite").Store(t, idempotency.Options{Observer: observer})

	ctx, stopRecover := context.WithCancel(t.Context())
	defer stopRecover()
	flow := idempotency.NewFlow("publish", func(ctx context.Context, _ int) (int, error) {
		defer stopRecover()
		return idempotency.Step(ctx, "publish", func(context.Context, string) (int, error) { return 0, nil })
	})
	_, err = flow.Start(t.Context(), s, "k", 0)
	require.NoError(t, err)
	require.NoError(t, s.Recover(ctx, flow))

	spans := recorder.Ended()
	require.GreaterOrEqual(t, len(spans), 2)
	start, step := spans[0], spans[1]
	attempt := recorder.Started()[1]
	require.Equal(t, []string{"idempotency.Start", "idempotency.Recover", "idempotency.Step"}, []string{start.Name(), attempt.Name(), step.Name()})
	require.Len(t, attempt.Links(), 1)
	assert.Equal(t, start.SpanContext().WithRemote(true), attempt.Links()[0].SpanContext)
	assert.Equal(t, attempt.SpanContext(), step.Parent())
}
