package flow

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/strictjson"
	"github.com/idempotency/idempotency/model"
)

// maxSupplyAttempts is how often Supply reads a record that keeps changing.
const maxSupplyAttempts = 3

// ResultType describes a step's result type to a process that may not have the flow's code.
type ResultType struct {
	Name string `json:"name"`
	// Shape is nil unless the codec is JSON.
	Shape *strictjson.Shape `json:"shape,omitempty"`
}

// check returns an error if data is not a value of type t. typeName names the type from which
// data was encoded, or is empty. Either a matching name or a matching shape is enough, because a
// type may gain a field or be renamed while a flow waits.
func (t *ResultType) check(data []byte, typeName string) error {
	switch {
	case t == nil || t.Name == typeName:
		return nil
	case t.Shape != nil:
		if err := t.Shape.Check(data); err != nil {
			return fmt.Errorf("the step returns a %s: %w", t.Name, err)
		}
	case typeName != "":
		return fmt.Errorf("the step returns a %s, got a %s", t.Name, typeName)
	}
	return nil
}

// Rejection is the result of a Supply that the flow's state does not allow.
type Rejection struct {
	// Status is StatusDone if the step or the flow has an outcome, StatusAbsent if there is no
	// flow, and otherwise StatusRunning.
	Status model.Status
	Reason string
}

// Supply records c as the outcome of the step that a flow is stopped in, and makes the flow due.
// identity identifies the record, and typeName is as in ResultType.check.
func Supply(ctx context.Context, e *engine.Engine, identity *model.Record, flowName, stepName string, c engine.Completion, typeName string) (*Rejection, error) {
	for range maxSupplyAttempts {
		existing, err := e.Inspect(ctx, identity)
		switch {
		case err != nil:
			return nil, err
		case !existing.Live():
			return &Rejection{model.StatusAbsent, "no flow has this key"}, nil
		case existing.State == model.Done:
			return &Rejection{model.StatusDone, "the flow has finished"}, nil
		case !engine.IsResumable(existing.Record):
			return nil, errors.New("idempotency: the key is not a flow's, so it has no steps")
		}
		j, err := Load(ctx, e, existing)
		if errors.Is(err, engine.ErrAttachmentMissing) {
			continue
		}
		if err != nil {
			return nil, err
		}
		index, rejection := j.findOpenStep(stepName, existing.Lapsed())
		if rejection != nil {
			return rejection, nil
		}
		step := j.ListSteps(0)[index]
		if c.Outcome == model.Value {
			if err := step.Type.check(c.Data, typeName); err != nil {
				return nil, fmt.Errorf("idempotency: the value for step %q has the wrong type: %w", stepName, err)
			}
		}
		step.Outcome, step.Data, step.IsSupplied, step.IsUndecodable = c.Outcome, c.Data, true, false
		j.setStep(index, step, existing.Now-existing.CreatedAt)
		j.Cause = ""
		written, err := e.Reschedule(ctx, existing, j.encode(), model.FlowQueue(flowName), 0)
		if err != nil || written.Applied {
			return nil, err
		}
	}
	return &Rejection{model.StatusRunning, "the flow's record keeps changing"}, nil
}

// findOpenStep returns the index of the step with this name whose outcome may be
// supplied. Only the last step can be that, and only if isIdle says that no attempt is running.
func (j *Journal) findOpenStep(name string, isIdle bool) (int, *Rejection) {
	steps := j.ListSteps(0)
	last := len(steps) - 1
	isOpen := last >= j.ArchivedCount && (steps[last].Outcome == model.NoOutcome || steps[last].IsUndecodable)
	isNamed := func(step Step) bool { return step.Name == name }
	switch {
	case isOpen && isNamed(steps[last]) && isIdle:
		return last, nil
	case (!isOpen || !isNamed(steps[last])) && slices.ContainsFunc(steps, isNamed):
		return 0, &Rejection{model.StatusDone, fmt.Sprintf("step %q already has an outcome", name)}
	case !isIdle:
		return 0, &Rejection{model.StatusRunning, "an attempt at the flow is running"}
	case isOpen:
		return 0, &Rejection{model.StatusRunning, fmt.Sprintf("the flow is in step %q, and has not reached a step %q", steps[last].Name, name)}
	default:
		return 0, &Rejection{model.StatusRunning, fmt.Sprintf("the flow has not reached a step %q", name)}
	}
}

// Resume gives a flow that no attempt holds a new rerun window, and makes it due at once. A
// waiting flow keeps its deadline.
func Resume(ctx context.Context, e *engine.Engine, existing engine.Existing, flowName string) (engine.WriteResult, error) {
	j, err := Decode(existing)
	if err != nil {
		return engine.WriteResult{}, err
	}
	j.WindowStart, j.FailureCount = existing.Now-existing.CreatedAt, 0
	return e.Reschedule(ctx, existing, j.encode(), model.FlowQueue(flowName), 0)
}
