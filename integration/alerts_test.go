package integration

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.yaml.in/yaml/v4"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// monitoredStore is a store on SQLite that reports to the real Prometheus exporter.
type monitoredStore struct {
	*idempotency.Store
	db       *gorm.DB
	spans    *tracetest.InMemoryExporter
	registry *prometheus.Registry
}

func newMonitoredStore(t *testing.T, interval time.Duration) *monitoredStore {
	m := &monitoredStore{spans: tracetest.NewInMemoryExporter(), registry: prometheus.NewRegistry()}
	exporter, err := otelprometheus.New(otelprometheus.WithRegisterer(m.registry))
	require.NoError(t, err)
	o := &idemotel.Options{
		TracerProvider:  sdktrace.NewTracerProvider(sdktrace.WithSyncer(m.spans)),
		MeterProvider:   metric.NewMeterProvider(metric.WithReader(exporter)),
		BacklogInterval: interval,
	}
	m.db, err = gorm.Open(sqlite.Open(filepath.Join(t.TempDir(), "keys.db")))
	require.NoError(t, err)
	var stop func() error
	m.Store, stop, err = openMonitored(t.Context(), m.db, o)
	require.NoError(t, err)
	t.Cleanup(func() {
		pool, err := m.db.DB()
		assert.NoError(t, errors.Join(err, stop(), m.Drain(context.Background()), pool.Close()))
	})
	return m
}

// openMonitored is the code that docs/operating.md shows.
func openMonitored(ctx context.Context, db *gorm.DB, o *idemotel.Options) (*idempotency.Store, func() error, error) {
	observer, err := idemotel.New(o) // Nil options mean the global providers.
	if err != nil {
		return nil, nil, err
	}
	store, err := idempotency.Open(ctx, db, &idempotency.Options{TTL: 72 * time.Hour, Observer: observer})
	if err != nil {
		return nil, nil, err
	}
	stop, err := idemotel.ObserveBacklog(store, o)
	return store, stop, err
}

// scrape returns the sum of the series with the given name and labels, and whether there is any.
func (m *monitoredStore) scrape(name string, labels ...string) (sum float64, found bool) {
	w := httptest.NewRecorder()
	promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for line := range strings.Lines(w.Body.String()) {
		matches := strings.HasPrefix(line, name+"{")
		for _, label := range labels {
			matches = matches && strings.Contains(line, label)
		}
		if matches {
			value, _ := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndex(line, " "):]), 64)
			sum, found = sum+value, true
		}
	}
	return sum, found
}

func (m *monitoredStore) await(t *testing.T, name string, want float64) {
	t.Helper()
	require.Eventually(t, func() bool { got, found := m.scrape(name); return found && got == want }, time.Minute, 10*time.Millisecond, name)
}

func (m *monitoredStore) fail(t *testing.T, key string, failure error) {
	_, err := idempotency.Do(t.Context(), m.Store, idempotency.Request{Key: key}, func(context.Context) (int, error) { return 0, failure })
	require.Error(t, err)
}

var errHungUp = idempotency.Unknown(errors.New("the provider hung up"))

func TestTheAlertRulesUseSeriesThatExistFromTheStart(t *testing.T) {
	t.Parallel()
	m := newMonitoredStore(t, 0)
	m.await(t, "idempotency_abandoned_keys", 0)
	page, err := os.ReadFile("../docs/operating.md")
	require.NoError(t, err)
	_, block, _ := strings.Cut(string(page), "```yaml\n")
	block, _, _ = strings.Cut(block, "```")
	var file struct {
		Groups [1]struct {
			Name  string
			Rules []struct {
				Alert, Expr, For string
				Labels           struct{ Severity string }
				Annotations      struct{ Summary string }
			}
		}
	}
	decoder := yaml.NewDecoder(strings.NewReader(block))
	decoder.KnownFields(true)
	require.NoError(t, decoder.Decode(&file))
	require.NotEmpty(t, file.Groups[0].Rules)
	for _, rule := range file.Groups[0].Rules {
		selectors := regexp.MustCompile(`(idempotency_\w+)(?:\{(.*?)\})?`).FindAllStringSubmatch(rule.Expr, -1)
		require.NotEmpty(t, selectors, rule.Expr)
		for _, selector := range selectors {
			_, found := m.scrape(selector[1], strings.Split(selector[2], ",")...)
			assert.True(t, found, "the exporter emits no %s", selector[0])
		}
	}
}

func TestAnAbandonmentIsReportedWithNoRetry(t *testing.T) {
	t.Parallel()
	m := newMonitoredStore(t, time.Millisecond)
	m.fail(t, "lost", errHungUp)
	m.fail(t, "harmless", idempotency.Retryable(errors.New("429")))
	for _, outcome := range []string{"abandoned", "error"} {
		count, _ := m.scrape("idempotency_calls_total", `idempotency_outcome="`+outcome+`"`)
		assert.InDelta(t, 1, count, 0, outcome)
	}
	record, err := m.Get(t.Context(), "lost")
	require.NoError(t, err)
	assert.Equal(t, m.spans.GetSpans()[0].SpanContext.TraceID().String(), record.TraceID)

	// This is the record of a process that crashed an hour ago, and so reported nothing.
	repo, err := repository.New(t.Context(), m.db, nil)
	require.NoError(t, err)
	_, err = repo.Put(t.Context(), []*model.Record{{
		ID: model.NewID(nil, "crashed"), Key: "crashed", Owner: model.NewToken(), State: model.Running, Attempt: 1, Version: model.Format1,
		CreatedAt: -time.Hour.Microseconds(), LeaseUntil: -time.Minute.Microseconds(), ExpiresAt: model.Never,
	}})
	require.NoError(t, err)
	m.await(t, "idempotency_abandoned_keys", 2)
	age, _ := m.scrape("idempotency_abandoned_oldest_age_seconds")
	assert.InDelta(t, 3600+300, age, 300)

	// A failed scan leaves the gauges without values, and the other metrics as they were.
	require.NoError(t, m.db.Migrator().DropTable(model.DefaultTable))
	require.Eventually(t, func() bool { _, found := m.scrape("idempotency_abandoned_keys"); return !found }, time.Minute, 10*time.Millisecond)
	_, found := m.scrape("idempotency_calls_total")
	assert.True(t, found)
}

func TestScrapesShareOneScan(t *testing.T) {
	t.Parallel()
	m := newMonitoredStore(t, time.Hour)
	m.await(t, "idempotency_abandoned_keys", 0)
	m.fail(t, "lost", errHungUp)
	for range 20 {
		count, found := m.scrape("idempotency_abandoned_keys")
		require.True(t, found)
		require.Zero(t, count, "a scrape has scanned the table again")
	}
}

func TestAFlowsSpanSaysWhereItIsStuck(t *testing.T) {
	t.Parallel()
	m := newMonitoredStore(t, time.Millisecond)
	var providerKey string
	flow := idempotency.NewFlow("checkout", func(ctx context.Context, _ string) (int, error) {
		_, _ = idempotency.StepTx(ctx, "order", func(context.Context, *gorm.DB) (string, error) { return "secret", nil })
		return idempotency.Step(ctx, "charge", func(_ context.Context, key string) (int, error) {
			providerKey = key
			return 0, errHungUp
		})
	})
	_, err := flow.Do(t.Context(), m.Scope("secret"), "secret", "secret")
	require.ErrorIs(t, err, idempotency.ErrInProgress)

	spans := m.spans.GetSpans()
	require.Len(t, spans, 3)
	assert.Equal(t, []attribute.KeyValue{
		attribute.String("idempotency.call", "Flow"),
		attribute.String("idempotency.outcome", "interrupted"),
		attribute.String("error.type", "ErrInProgress"),
		attribute.String("idempotency.flow.name", "checkout"),
		attribute.StringSlice("idempotency.flow.steps", []string{"order", "charge"}),
		attribute.String("idempotency.flow.stuck_step", "charge"),
		attribute.String("idempotency.flow.provider_key", providerKey),
		attribute.String("idempotency.flow.last_error", `step "charge": the provider hung up`),
	}, spans[2].Attributes)
	m.await(t, "idempotency_unfinished_flows", 1)
	m.await(t, "idempotency_abandoned_keys", 0)
}

func TestObserveBacklog_WaitingFlowIsNotStuck(t *testing.T) {
	t.Parallel()
	m := newMonitoredStore(t, time.Millisecond)
	flow := idempotency.NewFlow("checkout", func(ctx context.Context, _ int) (int, error) {
		return idempotency.Await[int](ctx, "confirm", time.Hour)
	})
	_, err := flow.Do(t.Context(), m.Store, "k", 5)
	require.ErrorIs(t, err, idempotency.ErrWaiting)
	record, err := m.Scope("checkout").Get(t.Context(), "k")
	require.NoError(t, err)
	assert.Contains(t, m.spans.GetSpans()[1].Attributes, attribute.String("idempotency.flow.deadline", record.Flow.Deadline.Format(time.RFC3339)))

	m.await(t, "idempotency_waiting_flows", 1)
	age, found := m.scrape("idempotency_unfinished_oldest_age_seconds")
	assert.True(t, found)
	assert.Zero(t, age)
}
