package idempotency

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/flow"
	"github.com/idempotency/idempotency/internal/sqltx"
	"github.com/idempotency/idempotency/internal/strictjson"
	"github.com/idempotency/idempotency/model"
)

// StepTx is a step of a [Flow] that writes to the store's database exactly once. Its rows
// commit together with its entry in the journal. An error marked [Final] is recorded
// without the rows.
//
// Every kind of step records its value or Final error, and returns it as a replay would,
// so that the flow can act on a Final error. After any other failure, later steps return
// that error without running, and the flow is left to be resumed whatever it returns.
// Steps are matched to the journal by position and name. They cannot nest or overlap.
func StepTx[T any](ctx context.Context, name string, fn func(ctx context.Context, tx *gorm.DB) (T, error)) (T, error) {
	return runStep(ctx, flow.StepRequest{Kind: flow.KindStepTx, Name: name},
		func(ctx context.Context, _ string, tx *gorm.DB) (T, error) { return fn(ctx, tx) })
}

// Step is a step of a [Flow] that calls a service which deduplicates by key, such as a
// payment provider. Pass it key, which is the same on every attempt. If fn fails or its
// process dies, it is called again, for up to the store's RerunWindow from its start.
// [StepTx] gives the rules that all steps share.
func Step[T any](ctx context.Context, name string, fn func(ctx context.Context, key string) (T, error)) (T, error) {
	return runStep(ctx, flow.StepRequest{Kind: flow.KindStep, Name: name},
		func(ctx context.Context, key string, _ *gorm.DB) (T, error) { return fn(ctx, key) })
}

// StepOnce is a step of a [Flow] that calls a service which cannot deduplicate, such as a
// mail server. fn is called again only after an error marked [Retryable]. If it returns an
// error with no mark, or its process dies, StepOnce records and returns ErrAbandoned, and
// the flow decides how to go on. [StepTx] gives the rules that all steps share.
func StepOnce[T any](ctx context.Context, name string, fn func(ctx context.Context) (T, error)) (T, error) {
	return runStep(ctx, flow.StepRequest{Kind: flow.KindStepOnce, Name: name},
		func(ctx context.Context, _ string, _ *gorm.DB) (T, error) { return fn(ctx) })
}

// Await is a step of a [Flow] whose outcome comes from [Flow.CompleteStep] or [Flow.FailStep].
// Until then it returns ErrWaiting, as every later step does, and the flow is suspended: it holds
// no goroutine or lease. timeout must be positive, and may be Forever. After it the step
// records ErrAwaitTimeout as a [Final] error. [StepTx] gives the rules that all steps share.
func Await[T any](ctx context.Context, name string, timeout time.Duration) (T, error) {
	return runStep(ctx, flow.StepRequest{Kind: flow.KindAwait, Name: name, Timeout: timeout},
		func(context.Context, string, *gorm.DB) (zero T, _ error) { return zero, Final(ErrAwaitTimeout) })
}

// Patched guards a change to a [Flow]'s steps. It returns false for a run whose journal was
// already past this point without the change, and otherwise true. A run gets the same result for
// name on every attempt. It must be called between steps, and panics outside a flow.
func Patched(ctx context.Context, name string) bool {
	current := findCurrentFlow(ctx)
	if current == nil {
		panic("idempotency: Patched needs the context that a flow's function was given")
	}
	return current.run.Patched(name)
}

type currentFlowKey struct{}

// currentFlow is what a flow's steps find in their context.
type currentFlow struct {
	store *Store
	name  string
	run   *flow.Run
}

// findCurrentFlow returns the flow whose function ctx belongs to, or nil.
func findCurrentFlow(ctx context.Context) *currentFlow {
	current, _ := engine.ContextValue(ctx, currentFlowKey{}).(*currentFlow)
	if current == nil || engine.CurrentCall(ctx).Record.ID != current.run.Record().ID {
		return nil
	}
	return current
}

func runStep[T any](ctx context.Context, req flow.StepRequest, fn func(context.Context, string, *gorm.DB) (T, error)) (value T, err error) {
	current := findCurrentFlow(ctx)
	if current == nil {
		return value, fmt.Errorf("idempotency: %s %q needs the context that a flow's function was given", req.Kind, req.Name)
	}
	ctx, call := current.store.observeCall(sqltx.LeaveTx(ctx), string(req.Kind))
	defer call.end(&err)
	handler := &stepHandler[T]{current: current, call: call, name: req.Name, fn: fn, outcome: OutcomeReplayed}
	req.Handler = handler
	switch err := current.run.Step(ctx, req); {
	case err == flow.ErrSuspended: //nolint:errorlint // fn's error must not match.
		call.outcome = OutcomeWaiting
		return value, fmt.Errorf("step %q: %w", req.Name, ErrWaiting)
	case err != nil:
		return value, err
	}
	call.outcome = handler.outcome
	return handler.result.value, handler.result.err
}

// stepHandler implements flow.StepHandler for a step whose result is a T.
type stepHandler[T any] struct {
	current *currentFlow
	call    *observedCall
	name    string
	fn      func(context.Context, string, *gorm.DB) (T, error)

	outcome Outcome
	result  fnResult[T]
}

func (h *stepHandler[T]) Validate() error {
	return isolateError(cmp.Or(checkText("step name", h.name, MaxScopeLength, 0), checkType[T](h.current.store)))
}

func (h *stepHandler[T]) Call(ctx context.Context, key string, tx *gorm.DB) engine.Completion {
	h.outcome = OutcomeNew
	value, err := h.fn(ctx, key, tx)
	if err != nil {
		return encodeResult(h.current.store, value, err).completion
	}
	return encodeStepValue(h.current.store, value)
}

func (h *stepHandler[T]) Decode(entry flow.Step) (err error) {
	if entry.Outcome == model.NotStored {
		h.outcome, h.result.err = OutcomeAbandoned, fmt.Errorf("step %q: %w", h.name, ErrAbandoned)
		return nil
	}
	h.result, err = decodeResult[T](h.current.store, entry.Outcome, entry.Data)
	return isolateError(err)
}

func (h *stepHandler[T]) DescribeType() *flow.ResultType {
	name := nameStepType[T]()
	if name == "" {
		return nil
	}
	if _, isJSON := h.current.store.opts.Codec.(jsonCodec); !isJSON {
		return &flow.ResultType{Name: name}
	}
	return &flow.ResultType{Name: name, Shape: new(strictjson.ShapeOf(reflect.TypeFor[T]()))}
}

// Inspect reports only the inline steps, so that its cost does not grow with the journal.
func (h *stepHandler[T]) Inspect(j *flow.Journal) {
	h.call.reportFlow(h.current.name, h.current.run.Record(), j, j.ArchivedCount)
}

// nameStepType returns the name of T, or of the type that it points to. It is empty for Raw
// and for an interface, whose values may encode anything.
func nameStepType[T any]() string {
	t := reflect.TypeFor[T]()
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t == reflect.TypeFor[Raw]() || t.Kind() == reflect.Interface {
		return ""
	}
	return t.String()
}

// encodeStepValue is encodeValue for a journal, in which a nil Raw is an empty one.
func encodeStepValue[T any](s *Store, value T) engine.Completion {
	_, completion := encodeValue(s, value)
	if completion.Err == nil {
		completion.Outcome = model.Value
	}
	return completion
}
