package integration

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/repository/memrepo"
)

func TestTelemetryHasOutcomesAndNoKeys(t *testing.T) {
	t.Parallel()
	spans, reader := tracetest.NewInMemoryExporter(), metric.NewManualReader()
	observer, err := idemotel.New(&idemotel.Options{
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSyncer(spans)),
		MeterProvider:  metric.NewMeterProvider(metric.WithReader(reader)),
	})
	require.NoError(t, err)
	s := testdb.Wrap(t, memrepo.New(nil), idempotency.Options{Observer: observer}).Scope("secret")
	var inWork trace.SpanContext
	_, _ = idempotency.Do(t.Context(), s, idempotency.Request{Key: "secret"}, func(ctx context.Context) (string, error) {
		inWork = trace.SpanContextFromContext(ctx)
		return "", idempotency.Retryable(errors.New("secret"))
	})
	for range 3 {
		_, err = do(t, s, "secret", "secret")
		require.NoError(t, err)
	}

	var ended []string
	for _, span := range spans.GetSpans() {
		ended = append(ended, fmt.Sprint(span.Name, " ", span.Attributes[1].Value.AsString(), " ", span.Status.Code))
	}
	assert.Equal(t, []string{"idempotency.Do error Error", "idempotency.Do new Unset", "idempotency.Do replayed Unset", "idempotency.Do replayed Unset"}, ended)
	assert.Equal(t, spans.GetSpans()[0].SpanContext, inWork)

	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &collected))
	counts, label := map[string]int64{}, func(m metricdata.Metrics, set attribute.Set) string {
		return m.Name + " " + set.Encoded(attribute.DefaultEncoder())
	}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, point := range data.DataPoints {
				if point.Value > 0 {
					counts[label(m, point.Attributes)] = point.Value
				}
			}
		case metricdata.Histogram[float64]:
			for _, point := range data.DataPoints {
				counts[label(m, point.Attributes)] = int64(point.Count)
			}
		}
	}
	assert.Len(t, counts, 6)
	assert.EqualValues(t, 1, counts["idempotency.duration error.type=*errors.errorString,idempotency.call=Do,idempotency.outcome=error"])
	assert.Contains(t, spans.GetSpans()[0].Attributes, attribute.String("error.type", "*errors.errorString"))
	assert.EqualValues(t, 2, counts["idempotency.calls idempotency.call=Do,idempotency.outcome=replayed"])
	assert.EqualValues(t, 2, counts["idempotency.duration idempotency.call=Do,idempotency.outcome=replayed"])
	assert.NotContains(t, fmt.Sprint(spans.GetSpans(), counts), "secret")
}
