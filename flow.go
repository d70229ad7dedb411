package idempotency

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/flow"
	"github.com/idempotency/idempotency/internal/strictjson"
)

// Flow is work of several steps that finishes even if its process dies. Its function makes
// each database write in a [StepTx] and each outside call in a [Step] or a [StepOnce], and
// waits with [Await]. The steps are recorded in a journal in the key's record.
//
// To resume a flow, its function is called again from the top with the stored input, and each
// completed step returns what it returned before. So the code between the steps must have no
// effects, and must call the same steps when given the same results. Its context has only the
// values that a [Propagator] restores.
type Flow[In, Out any] struct {
	name string
	fn   func(context.Context, In) (Out, error)
	opts FlowOptions
}

// FlowOptions configure a Flow.
type FlowOptions struct {
	// TTL is how long a finished flow is remembered. The default is the store's TTL.
	TTL time.Duration
	// Concurrency is how many runs of the flow one call of Recover has in flight. The default is 16.
	Concurrency int
}

// InterruptedError means that a flow stopped before its end and will be resumed, so it may still
// take effect. It matches ErrInProgress. It does not unwrap to Cause, which a caller would
// mistake for the flow's result.
type InterruptedError struct {
	Cause error
}

func (e *InterruptedError) Error() string {
	return fmt.Sprintf("%v: the flow was interrupted, and will be resumed: %v", ErrInProgress, e.Cause)
}

// Unwrap returns ErrInProgress.
func (e *InterruptedError) Unwrap() error { return ErrInProgress }

// flowRuntime is the state of flows that a store shares with its scopes and transactions.
type flowRuntime struct {
	recoverers flow.Registry
	// warned has the subject of each warning that has been logged.
	warned sync.Map
}

// warnOnce logs a warning, unless one with this subject has been logged.
func (s *Store) warnOnce(ctx context.Context, subject any, message string, args ...any) {
	if _, isRepeat := s.flows.warned.LoadOrStore(subject, true); !isRepeat {
		s.engine.Log(ctx, slog.LevelWarn, message, args...)
	}
}

// NewFlow returns a flow. Its name is stored with each record, as a scope inside the
// caller's, and is how Recover finds the code. It follows the rules of scopes.
func NewFlow[In, Out any](name string, fn func(context.Context, In) (Out, error)) *Flow[In, Out] {
	return &Flow[In, Out]{name: name, fn: fn}
}

// WithOptions returns a copy of f with these options. Pass that copy to Recover too.
func (f *Flow[In, Out]) WithOptions(o FlowOptions) *Flow[In, Out] {
	return &Flow[In, Out]{name: f.name, fn: f.fn, opts: o}
}

// Do runs the flow once for key, with in as its payload. It needs a store on a SQL database.
//
// If the flow returns a value or an error marked [Final], that is stored and replayed. If it is
// suspended in [Await], Do returns ErrWaiting. If it fails in any other way, or ctx is
// cancelled, Do returns an [InterruptedError], and a retry or [Store.Recover] resumes the flow.
// It is abandoned after the store's RerunWindow without progress. But if the first attempt fails
// before any step is recorded, the key is released, and Do returns the plain error.
//
// Do is rejected inside another call or an adapter, whose key would keep a result that the flow
// later outdates. An HTTP handler uses idemhttp.Key and idemhttp.Error.
func (f *Flow[In, Out]) Do(ctx context.Context, s *Store, key string, in In) (_ Result[Out], err error) {
	s = s.Scope(f.name)
	ctx, call := s.observeCall(ctx, "Flow")
	defer call.end(&err)
	if engine.HoldsKey(ctx) {
		return Result[Out]{}, errors.New("idempotency: a flow cannot run inside the work of Do, DoTx, another flow or the middleware, " +
			"whose key would keep an answer that the flow later outdates: use Flow.Start, or call it directly, with idemhttp.Key and idemhttp.Error")
	}
	if err := f.checkRunnable(ctx, s); err != nil {
		return Result[Out]{}, err
	}
	req, content, err := f.newRequest(ctx, s, key, in)
	if err != nil {
		return Result[Out]{}, err
	}
	run, existing, err := flow.Acquire(ctx, s.engine, req, f.name, content)
	if err != nil {
		return Result[Out]{}, err
	}
	if run == nil {
		return replayResult[Out](call, key, existing)
	}
	result, _, err := f.runAttempt(ctx, call, run)
	return result, err
}

// Start records the flow for key without running it, and reports whether the key was free.
// [Store.Recover] runs it, with the context values that the propagators take from ctx.
//
// Start joins the transaction that ctx or s carries, so the flow exists only if that commits: it
// is a transactional outbox. With no transaction it commits by itself. It returns ErrMismatch if
// the key has another input, and ErrInProgress if a call of Do has the key and may still release it.
func (f *Flow[In, Out]) Start(ctx context.Context, s *Store, key string, in In) (isNew bool, err error) {
	s = s.Scope(f.name)
	ctx, call := s.observeCall(ctx, "Start")
	defer call.end(&err)
	if err := f.check(s); err != nil {
		return false, err
	}
	s, err = s.joinTx(ctx)
	if err != nil {
		return false, err
	}
	req, content, err := f.newRequest(ctx, s, key, in)
	if err != nil {
		return false, err
	}
	isNew, isProvisional, existing, err := flow.Start(ctx, s.engine, req, f.name, content)
	switch {
	case err != nil:
		return false, err
	case existing.Mismatch:
		call.outcome = OutcomeMismatch
		return false, &KeyError{Key: key, Err: ErrMismatch}
	case isProvisional:
		call.outcome = OutcomeInProgress
		return false, &KeyError{Key: key, Err: ErrInProgress}
	case !isNew:
		call.outcome = OutcomeConflict
		return false, nil
	}
	call.outcome = OutcomeNew
	if !s.flows.recoverers.Has(f.name) {
		s.warnOnce(ctx, f.name, "idempotency: a flow was started, and no call of Recover on this store has it: "+
			"it runs only if another process recovers it", "flow", f.name)
	}
	s.wakeRecover(f.name)
	return true, nil
}

// Get returns the result of the flow for key, as a retry would, but never runs the flow. Until
// that has finished, it returns ErrInProgress, ErrWaiting or ErrAbandoned. It returns ErrNotFound
// for an unknown key.
func (f *Flow[In, Out]) Get(ctx context.Context, s *Store, key string) (_ Result[Out], err error) {
	s = s.Scope(f.name)
	ctx, call := s.observeCall(ctx, "Flow.Get")
	defer call.end(&err)
	if err := cmp.Or(f.check(s), call.admit(ctx)); err != nil {
		return Result[Out]{}, err
	}
	found, err := s.readEntry(ctx, key)
	if err != nil {
		return Result[Out]{}, err
	}
	existing, err := s.engine.Decode(found)
	if err != nil {
		return Result[Out]{}, err
	}
	result, err := replayResult[Out](call, key, existing)
	call.outcome = OutcomeOK
	return result, err
}

// check returns an error if the flow cannot be stored in s.
func (f *Flow[In, Out]) check(s *Store) error {
	if s.err != nil {
		return s.err
	}
	repo, err := s.engine.Transactor()
	if err == nil {
		err = repo.CheckIsolation(sql.LevelDefault)
	}
	if err != nil {
		return fmt.Errorf("%w, because a flow commits its journal together with its rows", err)
	}
	return errors.Join(checkNotNegative("FlowOptions.TTL", f.opts.TTL), checkNotNegative("FlowOptions.Concurrency", f.opts.Concurrency),
		checkType[In](s), checkType[Out](s))
}

// checkRunnable is check, and also rejects a transaction that s or ctx carries.
func (f *Flow[In, Out]) checkRunnable(ctx context.Context, s *Store) error {
	if err := f.check(s); err != nil {
		return err
	}
	s = s.joinCurrentTx(ctx)
	if s.engine.InTx() {
		return errors.New("idempotency: a flow cannot run in the transaction of WithTx or Options.CurrentTx, because it commits " +
			"each step by itself: use Flow.Start, or the store itself, and in a handler idemhttp.Key and idemhttp.Error")
	}
	return s.err
}

// newRequest checks the key and the input of a new flow. ctx is the one that observeCall returned.
func (f *Flow[In, Out]) newRequest(ctx context.Context, s *Store, key string, in In) (*engine.AcquireRequest, flow.Content, error) {
	req, err := newAcquireRequest[Out](ctx, s, Request{Key: key, Payload: in, TTL: f.opts.TTL, Label: "flow " + f.name})
	if err != nil {
		return nil, flow.Content{}, err
	}
	if _, isJSON := s.opts.Codec.(jsonCodec); isJSON {
		if err := strictjson.CheckOmitted(in); err != nil {
			return nil, flow.Content{}, fmt.Errorf("%w: the flow would run without part of its input: %w", ErrInvalidPayload, err)
		}
	}
	input := encodeStepValue(s, in)
	if input.Err != nil {
		return nil, flow.Content{}, fmt.Errorf("idempotency: the flow's input cannot be stored: %w", input.Err)
	}
	values, err := s.injectValues(ctx)
	return req, flow.Content{Input: input.Data, Values: values}, err
}

// runAttempt calls the flow's function once, for a caller or for Recover. ctx is the one that
// observeCall returned.
func (f *Flow[In, Out]) runAttempt(ctx context.Context, call *observedCall, run *flow.Run) (Result[Out], flow.Result, error) {
	s, record := call.store, run.Record()
	call.outcome = OutcomeInterrupted // This stays if the function panics.
	defer func() { call.reportFlow(f.name, record, run.Journal(), 0) }()
	defer run.Close()

	var returned fnResult[Out]
	if in, err := decodeValue[In](s, run.Journal().Input); err != nil {
		returned.completion.Err = fmt.Errorf("the flow's stored input does not decode: %w", err)
	} else {
		value, err := f.fn(s.newFlowContext(ctx, f.name, run), in)
		returned = encodeResult(s, value, err)
	}
	finished := run.Finish(returned.completion)

	key := string(record.Key)
	switch {
	case finished.LeaseLost:
		call.outcome = OutcomeLeaseLost
		return Result[Out]{}, finished, &KeyError{Key: key, Err: &InterruptedError{Cause: errors.Join(ErrLeaseLost, finished.Err)}}
	case finished.IsWaiting:
		call.outcome = OutcomeWaiting
		return Result[Out]{}, finished, &KeyError{Key: key, Err: ErrWaiting}
	case finished.IsReleased:
		call.outcome = OutcomeError
		return Result[Out]{}, finished, finished.Err
	case finished.Err != nil:
		return Result[Out]{}, finished, &KeyError{Key: key, Err: &InterruptedError{Cause: finished.Err}}
	}
	result, err := buildResult(ctx, call, key, returned, finished.CallResult)
	return result, finished, err
}
