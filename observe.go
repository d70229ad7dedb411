package idempotency

import (
	"context"
	"errors"
	"fmt"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
)

// Outcome is how a call ended.
type Outcome string

// The outcomes.
const (
	OutcomeNew         Outcome = "new"         // The key was free, and this call took it.
	OutcomeReplayed    Outcome = "replayed"    // A stored value or final error was returned.
	OutcomeConflict    Outcome = "conflict"    // The key was used before.
	OutcomeInProgress  Outcome = "in_progress" // Another call's work is running.
	OutcomeMismatch    Outcome = "mismatch"    // The key was used with another payload.
	OutcomeAbandoned   Outcome = "abandoned"   // This call abandoned the key, or found it abandoned.
	OutcomeInterrupted Outcome = "interrupted" // A flow stopped before its end, and will be resumed.
	OutcomeWaiting     Outcome = "waiting"     // A flow is suspended in Await.
	OutcomeLeaseLost   Outcome = "lease_lost"  // Another call may have taken the key during the work.
	OutcomeExpired     Outcome = "expired"     // Import found that the key is past the TTL.
	OutcomeOK          Outcome = "ok"          // A call that takes no key succeeded.
	OutcomeError       Outcome = "error"       // The call failed, and has not abandoned its key.
)

// Observer is called as each call begins, with the name of the method or function. The
// call goes on under the returned context, and ends by calling the returned function once,
// even if the work panics. An observer is never shown a key or a result.
type Observer func(ctx context.Context, call string) (context.Context, func(Outcome))

// ReportReceiver is an optional interface of the context that an Observer returns. The store
// calls it just before the observer's own function, with more than the outcome.
type ReportReceiver interface {
	ReceiveReport(CallReport)
}

// CallReport describes a call that is about to return. It holds no key and no result.
type CallReport struct {
	// ErrorType is empty unless the call returns an error. It is the name of one of this
	// package's errors, such as ErrUnavailable, or else the Go type of the error's root cause.
	ErrorType string
	// FlowName, Flow and LastError are set for a call that ran a flow or a step. They are what
	// Get would report, except that a step's report omits the early steps of a long flow.
	FlowName  string
	Flow      FlowState
	LastError string
}

// observedCall is one call on a store. Its function defers end.
type observedCall struct {
	store *Store
	// outcome starts as OutcomeError, and report is nil unless there is a receiver.
	outcome  Outcome
	report   *CallReport
	receiver ReportReceiver
	onEnd    func(Outcome)

	execution *engine.Execution
	release   func()
}

// observeCall begins the named call, and returns the context under which it continues.
func (s *Store) observeCall(ctx context.Context, name string) (context.Context, *observedCall) {
	ctx, call := engine.Resolve(ctx), &observedCall{store: s, outcome: OutcomeError}
	if s.opts.Observer != nil {
		ctx, call.onEnd = s.opts.Observer(ctx, name)
		if receiver, ok := ctx.(ReportReceiver); ok {
			call.receiver, call.report = receiver, &CallReport{}
		}
	}
	return ctx, call
}

// admit is for a call that uses a connection outside any transaction of its own. It returns
// an error if the call cannot proceed.
func (c *observedCall) admit(ctx context.Context) (err error) {
	if c.store.err != nil {
		return c.store.err
	}
	c.release, err = c.store.engine.Admit(ctx)
	return err
}

// watchExecution is called before fn. The outcome that it sets stays if fn panics.
func (c *observedCall) watchExecution(execution *engine.Execution) {
	c.outcome, c.execution = OutcomeAbandoned, execution
	if c.onEnd != nil {
		execution.OnDeferredFinish = func(completion engine.Completion, result engine.CallResult) {
			c.notifyObserver(outcomeOfExecution(completion, result), completion.Err)
		}
	}
}

// end finishes the call. err points to the error that it returns.
func (c *observedCall) end(err *error) {
	if c.release != nil {
		c.release()
	}
	if *err == engine.ErrLockedByCaller { //nolint:errorlint // fn's error must not match.
		c.outcome, *err = OutcomeInProgress, fmt.Errorf("%w: %w", ErrInProgress, *err)
	}
	if c.execution == nil || !c.execution.Deferred() {
		c.notifyObserver(c.outcome, *err)
	}
}

func (c *observedCall) notifyObserver(outcome Outcome, err error) {
	if c.receiver != nil {
		c.report.ErrorType = nameErrorType(err)
		c.receiver.ReceiveReport(*c.report)
	}
	if c.onEnd != nil {
		c.onEnd(outcome)
	}
}

// runObserved runs fn as the named call, for one that only succeeds or fails.
func (s *Store) runObserved(ctx context.Context, name string, fn func(context.Context) error) (err error) {
	ctx, call := s.observeCall(ctx, name)
	defer call.end(&err)
	if err := call.admit(ctx); err != nil {
		return err
	}
	err = fn(ctx)
	if err == nil || errors.Is(err, ErrNotFound) {
		call.outcome = OutcomeOK
	}
	return err
}

// outcomeOfExecution returns the outcome of a call whose own fn has run.
func outcomeOfExecution(c engine.Completion, result engine.CallResult) Outcome {
	switch {
	case result.LeaseLost:
		return OutcomeLeaseLost
	case result.Abandoned:
		return OutcomeAbandoned
	case c.Outcome == model.NoOutcome:
		return OutcomeError
	}
	return OutcomeNew
}
