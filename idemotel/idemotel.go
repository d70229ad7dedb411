// Package idemotel reports a store's calls to OpenTelemetry.
//
// Each call is a span named idempotency.<Call>, one count in idempotency.calls, and
// one measurement in idempotency.duration, which for Do and DoTx includes the work.
// Their attributes are idempotency.call and idempotency.outcome. The span and the duration
// of a failed call also have error.type, and the span of a flow describes its steps.
// [ObserveBacklog] adds gauges of the unfinished keys.
package idemotel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/idempotency/idempotency"
)

const instrumentationName = "github.com/idempotency/idempotency/idemotel"

// Options configure New and ObserveBacklog. Nil means all defaults.
type Options struct {
	// TracerProvider defaults to the global one.
	TracerProvider trace.TracerProvider
	// MeterProvider defaults to the global one.
	MeterProvider metric.MeterProvider
	// BacklogInterval is the least time between two scans by ObserveBacklog. The default
	// is one minute, or 100 times the duration of the last scan if that is longer.
	BacklogInterval time.Duration
}

func (o *Options) tracer() trace.Tracer {
	if o == nil || o.TracerProvider == nil {
		return otel.Tracer(instrumentationName)
	}
	return o.TracerProvider.Tracer(instrumentationName)
}

func (o *Options) meter() metric.Meter {
	if o == nil || o.MeterProvider == nil {
		return otel.Meter(instrumentationName)
	}
	return o.MeterProvider.Meter(instrumentationName)
}

// New returns an observer for idempotency.Options.Observer. It also gives the store each
// call's trace ID, which an abandoned key keeps.
func New(o *Options) (idempotency.Observer, error) {
	tracer, meter := o.tracer(), o.meter()
	calls, callsErr := meter.Int64Counter("idempotency.calls",
		metric.WithUnit("{call}"), metric.WithDescription("Calls on the store, by outcome."))
	duration, durationErr := meter.Float64Histogram("idempotency.duration",
		metric.WithUnit("s"), metric.WithDescription("How long calls on the store take."),
		metric.WithExplicitBucketBoundaries(.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30))
	if err := errors.Join(callsErr, durationErr); err != nil {
		return nil, fmt.Errorf("idemotel: %w", err)
	}
	// Prometheus sees no increase in a series that first appears as 1. So the series that
	// alerts depend on start at 0, and the counter has no error.type, whose values are not known here.
	for _, call := range []string{"Do", "Flow", "Recover", "StepOnce"} {
		for _, outcome := range []idempotency.Outcome{idempotency.OutcomeAbandoned, idempotency.OutcomeLeaseLost} {
			calls.Add(context.Background(), 0, metric.WithAttributes(buildCallAttributes(call, outcome)...))
		}
	}
	return func(ctx context.Context, call string) (context.Context, func(idempotency.Outcome)) {
		began := time.Now()
		ctx, span := tracer.Start(ctx, "idempotency."+call)
		if id := span.SpanContext().TraceID(); id.IsValid() {
			ctx = idempotency.WithTraceID(ctx, id.String())
		}
		observed := &observedContext{Context: ctx}
		return observed, func(outcome idempotency.Outcome) {
			attributes := buildCallAttributes(call, outcome)
			calls.Add(ctx, 1, metric.WithAttributes(attributes...))
			if isFailure(outcome) {
				attributes = append(attributes, attribute.String("error.type", cmp.Or(observed.report.ErrorType, "_OTHER")))
				span.SetStatus(codes.Error, string(outcome)) // An error's own text may hold the key.
			}
			duration.Record(ctx, time.Since(began).Seconds(), metric.WithAttributes(attributes...))
			if span.IsRecording() {
				span.SetAttributes(append(attributes, buildFlowAttributes(observed.report)...)...)
			}
			span.End()
		}
	}, nil
}

// isFailure reports whether outcome is that of a failed call. An answer to a duplicate is not.
func isFailure(outcome idempotency.Outcome) bool {
	switch outcome {
	case idempotency.OutcomeError, idempotency.OutcomeAbandoned, idempotency.OutcomeInterrupted, idempotency.OutcomeLeaseLost:
		return true
	default:
		return false
	}
}

// observedContext is the context of one call, which receives that call's report.
type observedContext struct {
	context.Context
	report idempotency.CallReport
}

// ReceiveReport implements idempotency.ReportReceiver.
func (c *observedContext) ReceiveReport(report idempotency.CallReport) { c.report = report }

func buildCallAttributes(call string, outcome idempotency.Outcome) []attribute.KeyValue {
	return []attribute.KeyValue{attribute.String("idempotency.call", call), attribute.String("idempotency.outcome", string(outcome))}
}

// buildFlowAttributes describes the flow of a call that runs a flow or a step. They are for spans only,
// because a metric would get a series for each provider key.
func buildFlowAttributes(report idempotency.CallReport) []attribute.KeyValue {
	if report.FlowName == "" {
		return nil
	}
	name, state, lastError := report.FlowName, report.Flow, report.LastError
	steps := make([]string, len(state.Steps))
	providerKey := ""
	for i, step := range state.Steps {
		if steps[i] = step.Name; step.Name == state.Stuck {
			providerKey = step.Key
		}
	}
	attributes := []attribute.KeyValue{attribute.String("idempotency.flow.name", name), attribute.StringSlice("idempotency.flow.steps", steps)}
	for _, optional := range []attribute.KeyValue{
		attribute.String("idempotency.flow.stuck_step", state.Stuck),
		attribute.String("idempotency.flow.provider_key", providerKey),
		attribute.String("idempotency.flow.last_error", lastError),
	} {
		if optional.Value.AsString() != "" {
			attributes = append(attributes, optional)
		}
	}
	if !state.Deadline.IsZero() {
		attributes = append(attributes, attribute.String("idempotency.flow.deadline", state.Deadline.Format(time.RFC3339)))
	}
	return attributes
}
