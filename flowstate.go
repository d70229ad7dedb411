package idempotency

import (
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/flow"
	"github.com/idempotency/idempotency/model"
)

// FlowState describes the journal of an unfinished flow.
type FlowState struct {
	Steps []StepState
	// Stuck is the name of the step that has begun, failed or is awaited, and has no outcome, if any.
	Stuck string
	// Deadline is when the awaited step times out. It is zero for a flow that is not in Await.
	Deadline time.Time
}

// StepState describes one step of a flow.
type StepState struct {
	Name string
	// Kind is "Step", "StepTx", "StepOnce" or "Await".
	Kind string
	// Key is the key that a Step gives its provider. It is empty for the other kinds.
	Key string
	// Done means that the step has an outcome, and Error is the message of its error, if any.
	Done  bool
	Error string
}

// describeFlow describes j, the journal of r, from the step with index firstIndex on.
func describeFlow(r *model.Record, j *flow.Journal, firstIndex int) FlowState {
	steps := j.ListSteps(firstIndex)
	state := FlowState{Steps: make([]StepState, len(steps))}
	for i, step := range steps {
		described := StepState{Name: step.Name, Kind: string(step.Kind), Done: step.Outcome != model.NoOutcome}
		if step.Kind == flow.KindStep {
			described.Key = j.StepKey(r, firstIndex+i, step.Name)
		}
		switch step.Outcome {
		case model.NoOutcome:
			state.Stuck = step.Name
			if step.Kind == flow.KindAwait && j.Failed == nil {
				state.Deadline = time.UnixMicro(r.CreatedAt + j.WaitUntil).UTC()
			}
		case model.NotStored:
			described.Error = ErrAbandoned.Error()
		case model.FinalError:
			if failure, err := decodeFinal(step.Data); err == nil {
				described.Error = engine.Sanitize(failure.Message)
			}
		default:
		}
		state.Steps[i] = described
	}
	return state
}

// describeStoredFlow describes an unfinished flow. It reads the database only for a long one. A
// journal that cannot be decoded is shown with no steps.
func (s *Store) describeStoredFlow(ctx context.Context, existing engine.Existing) (*FlowState, error) {
	j, err := flow.Decode(existing)
	if err != nil {
		return &FlowState{}, nil
	}
	err = j.LoadAttachments(ctx, s.engine)
	if errors.Is(err, engine.ErrAttachmentMissing) { // The flow has finished since its record was read.
		return new(describeFlow(existing.Record, j, j.ArchivedCount)), nil
	}
	if err != nil {
		return &FlowState{}, err
	}
	return new(describeFlow(existing.Record, j, 0)), nil
}

// reportFlow adds describeFlow's result to the call's report.
func (c *observedCall) reportFlow(name string, r *model.Record, j *flow.Journal, firstIndex int) {
	if c.receiver != nil {
		c.report.FlowName, c.report.Flow, c.report.LastError = name, describeFlow(r, j, firstIndex), j.Cause
	}
}
