package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/flow"
)

// CompleteStep supplies the result of the step that the flow for key is suspended or stuck in,
// and makes the flow due for [Store.Recover]. It joins a transaction as [Flow.Start] does.
//
// It returns ErrInProgress if an attempt is running or the flow has not reached step, ErrConflict
// if the step already has an outcome or the flow has finished, and ErrNotFound for an unknown
// key. It rejects a value that is too large, or is not of the step's type.
func (f *Flow[In, Out]) CompleteStep[T any](ctx context.Context, s *Store, key, step string, value T) error {
	return completeStep(ctx, s.Scope(f.name), key, step, value)
}

// FailStep is like [Flow.CompleteStep], but the step returns cause as a [Final] error, so that
// the flow's own compensation runs.
func (f *Flow[In, Out]) FailStep(ctx context.Context, s *Store, key, step string, cause error) error {
	return s.Scope(f.name).FailStep(ctx, key, step, cause)
}

// CompleteStep is [Flow.CompleteStep] for a program that does not have the flow's code. Call it on
// the scope that is named after the flow. value is in the codec's encoding.
func (s *Store) CompleteStep(ctx context.Context, key, step string, value Raw) error {
	return completeStep(ctx, s, key, step, value)
}

// FailStep is [Flow.FailStep] for a program that does not have the flow's code. Call it on the
// scope that is named after the flow.
func (s *Store) FailStep(ctx context.Context, key, step string, cause error) (err error) {
	ctx, call := s.observeCall(ctx, "FailStep")
	defer call.end(&err)
	if cause == nil {
		return errors.New("idempotency: FailStep needs a cause, got nil")
	}
	if classifyError(cause).final == nil {
		cause = Final(cause)
	}
	return supplyOutcome(ctx, call, key, step, encodeResult(s, 0, cause).completion, "")
}

func completeStep[T any](ctx context.Context, s *Store, key, step string, value T) (err error) {
	ctx, call := s.observeCall(ctx, "CompleteStep")
	defer call.end(&err)
	if err := checkType[T](s); err != nil {
		return err
	}
	return supplyOutcome(ctx, call, key, step, encodeStepValue(s, value), nameStepType[T]())
}

// supplyOutcome records c for a step of the flow whose name is the innermost scope of call's
// store. typeName is the result of nameStepType for a value.
func supplyOutcome(ctx context.Context, call *observedCall, key, step string, c engine.Completion, typeName string) error {
	if err := cmp.Or(call.store.err, checkText("step name", step, MaxScopeLength, 0)); err != nil {
		return err
	}
	if c.Err != nil {
		return fmt.Errorf("idempotency: the outcome of step %q cannot be stored: %w", step, c.Err)
	}
	s, err := call.store.joinTx(ctx)
	if err != nil {
		return err
	}
	if len(s.scopes) == 0 {
		return errors.New("idempotency: the key is not a flow's: call this on the scope that is named after the flow")
	}
	identity, err := s.newRecord(key)
	if err != nil {
		return err
	}
	call.store = s
	if err := call.admit(ctx); err != nil {
		return err
	}
	flowName := s.scopes[len(s.scopes)-1]
	rejection, err := flow.Supply(ctx, s.engine, identity, flowName, step, c, typeName)
	if err != nil {
		return err
	}
	if rejection != nil {
		call.outcome, err = describeStatus(rejection.Status)
		return &KeyError{Key: key, Err: fmt.Errorf("%w (%s)", err, rejection.Reason)}
	}
	call.outcome = OutcomeOK
	s.wakeRecover(flowName)
	return nil
}
