package flow

import (
	"context"
	"fmt"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
)

// saveTimeout is how long the write of a StepOnce's outcome may take, even after a cancellation.
const saveTimeout = 5 * time.Second

// StepRequest is a call of a step.
type StepRequest struct {
	Name string
	Kind StepKind
	// Timeout is how long an Await waits.
	Timeout time.Duration
	Handler StepHandler
}

// StepHandler is the part of a step that depends on its result type.
type StepHandler interface {
	// Validate returns an error if the step cannot be run or replayed.
	Validate() error
	// Call runs the step's function. tx is nil except in a StepTx. For an Await it is called at
	// the deadline, and returns the outcome of a timeout.
	Call(ctx context.Context, key string, tx *gorm.DB) engine.Completion
	// Decode is given the step's entry once that has an outcome.
	Decode(Step) error
	// DescribeType describes the step's result type.
	DescribeType() *ResultType
	// Inspect is given the journal as the step returns.
	Inspect(*Journal)
}

// Step replays or runs the flow's next step. An error halts the flow.
func (r *Run) Step(ctx context.Context, req StepRequest) (err error) {
	if !r.mu.TryLock() {
		return r.halt(fmt.Errorf("idempotency: step %q was called during another step: steps cannot nest or overlap", req.Name))
	}
	defer r.mu.Unlock()
	if haltErr := r.haltErr.Load(); haltErr != nil {
		return *haltErr
	}
	step := Step{Name: req.Name, Kind: req.Kind, Patches: r.newPatches}
	r.newPatches = nil
	err = engine.ErrPanic // This stays if the step panics, even if the flow's function recovers.
	defer func() {
		if err != nil {
			err = r.haltAtStep(step, req.Handler, err)
		}
		req.Handler.Inspect(r.journal)
	}()

	if err := req.Handler.Validate(); err != nil {
		return err
	}
	if err := r.ensureOutcome(ctx, step, req); err != nil {
		return err
	}
	entry := &r.journal.Steps[r.index]
	decodeErr := req.Handler.Decode(*entry)
	entry.IsUndecodable = entry.IsSupplied && decodeErr != nil
	if decodeErr == nil {
		r.index++
	}
	return decodeErr
}

// haltAtStep halts the flow because step has returned err, and notes in the journal what Supply
// needs for that step.
func (r *Run) haltAtStep(step Step, handler StepHandler, err error) error {
	if err != ErrSuspended { //nolint:errorlint // A step's own error must not match.
		err = fmt.Errorf("step %q: %w", step.Name, err)
		r.journal.Cause = engine.DescribeError(err)
	}
	err = r.halt(err)
	switch j := r.journal; {
	case r.index == len(j.Steps):
		step.Type = handler.DescribeType()
		j.Failed = &step
	case j.Steps[r.index].Outcome == model.NoOutcome && j.Steps[r.index].Name == step.Name:
		j.Steps[r.index].Type = handler.DescribeType()
	}
	return err
}

// ensureOutcome runs step, unless the journal already has its outcome.
func (r *Run) ensureOutcome(ctx context.Context, step Step, req StepRequest) error {
	hasBegun := r.index < len(r.journal.Steps)
	if hasBegun {
		step = r.journal.Steps[r.index]
	}
	switch {
	case step.Name != req.Name || step.Kind != req.Kind:
		return fmt.Errorf("the code calls %s %q as step %d, but the journal has %s %q there: use Patched to change a flow",
			req.Kind, req.Name, r.index+1, step.Kind, step.Name)
	case step.Outcome != model.NoOutcome:
		return nil
	case r.index >= MaxStepCount:
		return fmt.Errorf("a flow may have at most %d steps", MaxStepCount)
	case r.Context().Err() != nil:
		return context.Cause(r.Context())
	case ctx.Err() != nil:
		return ctx.Err()
	}

	key := r.journal.StepKey(r.Record(), r.index, step.Name)
	ctx = engine.WithKeySeed(ctx, key)
	switch {
	case step.Kind == KindStepTx:
		return r.runInTx(ctx, step, key, req.Handler)
	case step.Kind == KindStepOnce:
		return r.runOnce(ctx, step, key, req.Handler, hasBegun)
	case step.Kind == KindAwait && !hasBegun: // An Await that has begun is resumed only after its deadline.
		return r.beginAwait(ctx, step, req.Timeout)
	case !hasBegun:
		if err := r.beginStep(ctx, step); err != nil {
			return err
		}
	}
	// The outcome is saved with the flow's next write, which precedes its next effect. After a
	// crash before that, the call is repeated under the same key.
	return r.setOutcome(r.journal, step, req.Handler.Call(ctx, key, nil))
}

// runOnce runs a StepOnce. One that an earlier attempt began gets the outcome NotStored.
func (r *Run) runOnce(ctx context.Context, step Step, key string, handler StepHandler, hasBegun bool) error {
	completion := engine.Completion{Outcome: model.NotStored}
	if !hasBegun {
		if err := r.beginStep(ctx, step); err != nil {
			return err
		}
		switch returned := handler.Call(ctx, key, nil); {
		case returned.Retryable:
			r.undoBegin()
			return returned.Err
		case returned.Outcome == model.NoOutcome:
			r.journal.Cause = engine.Sanitize(fmt.Sprintf("step %q: %v", step.Name, returned.Err))
		default:
			completion = returned
		}
	}
	if err := r.setOutcome(r.journal, step, completion); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), saveTimeout)
	defer cancel()
	return r.save(ctx)
}

// runInTx runs a StepTx. Options.MaxTxRetries allows reruns after a conflict.
func (r *Run) runInTx(ctx context.Context, step Step, key string, handler StepHandler) error {
	retrier := r.execution.NewTxRetrier(ctx)
	for {
		tx, err := r.execution.BeginUpdate(ctx)
		if err != nil {
			return err
		}
		err = r.callAndCommit(tx, step, key, handler)
		if err == nil || r.execution.InDoubt() || !retrier.WaitForRetry(tx.Transaction, err) {
			return err
		}
	}
}

// callAndCommit calls a StepTx's function, and commits its rows together with its entry.
func (r *Run) callAndCommit(tx engine.UpdateTx, step Step, key string, handler StepHandler) error {
	defer tx.Close()
	completion := handler.Call(tx.Context(), key, tx.DB())
	if err := tx.Leave(completion); err != nil && completion.Outcome != model.NoOutcome {
		return err
	}
	next := *r.journal
	if err := r.setOutcome(&next, step, completion); err != nil {
		return err
	}
	return r.noteWrite(&next, tx.Commit(next.archiveAndEncode()))
}

// beginAwait appends step with its deadline. Finish saves both, in the write that ends the lease.
func (r *Run) beginAwait(ctx context.Context, step Step, timeout time.Duration) error {
	if timeout <= 0 {
		return fmt.Errorf("the timeout must be positive, got %v", timeout)
	}
	if r.journal.isOversized() {
		if err := r.save(ctx); err != nil {
			return err
		}
	}
	age := r.execution.Age()
	r.journal.setStep(r.index, step, age)
	r.journal.WaitUntil = age + model.Microseconds(min(timeout, model.MaxDue))
	return ErrSuspended
}

// beginStep records that step's function is about to be called.
func (r *Run) beginStep(ctx context.Context, step Step) error {
	r.journal.setStep(r.index, step, r.execution.Age())
	err := r.save(ctx)
	if err == nil {
		err = r.execution.Refresh(ctx)
	}
	if err != nil {
		r.undoBegin()
	}
	return err
}

// undoBegin removes the entry of a step that is known to have had no effect.
func (r *Run) undoBegin() {
	r.journal.Steps = r.journal.Steps[:r.index]
	if r.inDoubt != nil {
		r.inDoubt.Steps = r.journal.Steps
	}
}

// setOutcome enters step's completion in j, or returns the completion's error.
func (r *Run) setOutcome(j *Journal, step Step, c engine.Completion) error {
	if c.Err != nil {
		return c.Err
	}
	step.Outcome, step.Data, step.Type = c.Outcome, c.Data, nil
	j.setStep(r.index, step, r.execution.Age())
	return nil
}

// save writes the journal, if this attempt still holds the key.
func (r *Run) save(ctx context.Context) error {
	next := *r.journal
	return r.noteWrite(&next, r.execution.Update(ctx, next.archiveAndEncode()))
}

// noteWrite takes the result of a write of next, and returns err.
func (r *Run) noteWrite(next *Journal, err error) error {
	if err != nil {
		r.inDoubt = next
		return err
	}
	r.journal, r.isReleasable = next, false
	return nil
}

// Patched reports whether the run takes the code that the patch name added. That is so unless
// the journal has a step at this point that was recorded without the patch. The first result for
// a name applies to the whole run.
func (r *Run) Patched(name string) bool {
	if !r.mu.TryLock() {
		_ = r.halt(fmt.Errorf("idempotency: Patched %q was called during a step: call it between steps", name))
		return false
	}
	defer r.mu.Unlock()
	isPatched, isKnown := r.patches[name]
	if isKnown {
		return isPatched
	}
	if r.index < len(r.journal.Steps) {
		isPatched = slices.Contains(r.journal.Steps[r.index].Patches, name)
	} else {
		isPatched, r.newPatches = true, append(r.newPatches, name)
	}
	if r.patches == nil {
		r.patches = map[string]bool{}
	}
	r.patches[name] = isPatched
	return isPatched
}
