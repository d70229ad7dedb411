// Package flow runs functions of several steps on the engine, so that any process can resume them.
//
// A flow's record holds a Journal (journal.go). A Run is one attempt, which replays the
// journal and then appends to it (run.go, step.go). Supply records a step's outcome from
// outside the flow (supply.go), and Recover runs the flows that are due (recover.go).
//
// Like the engine, this package deals in bytes. The root package encodes values.
package flow

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
)

const (
	// MaxStepCount is the number of steps that one flow may have.
	MaxStepCount = 10_000
	// maxInlineSize is the size in bytes past which a journal's content moves to an attachment.
	maxInlineSize = 8 << 10
	// stepOverhead is roughly the size in bytes of a stored step without its name and data.
	stepOverhead = 50
)

// Journal is the value of an unfinished flow's record, stored as JSON. Format 2 has only the
// members of Note, and input, steps and failed.
type Journal struct {
	engine.Note
	// Content is stored without the part that is in attachments.
	Content
	// Failed is the step that the last attempt failed in, if it has no entry in Steps. It does
	// not constrain a later attempt.
	Failed *Step `json:"failed,omitempty"`

	// KeysIncludePayload is false for a flow that began in format 2; see StepKey.
	KeysIncludePayload bool `json:"payload_keys,omitempty"`
	// IsStarted means that Start recorded the flow.
	IsStarted bool `json:"started,omitempty"`
	// FailureCount is the number of attempts that have failed since a step last completed.
	FailureCount int `json:"failures,omitempty"`
	// ReturnedCount is the number of attempts that neither timed out nor lost their lease.
	ReturnedCount int64 `json:"returned,omitempty"`
	// ArchivedCount is the number of steps that are in attachments.
	ArchivedCount int `json:"archived,omitempty"`
}

// Content is the part of a journal that only grows. Each attachment holds a Content, and only
// the first has Input and Values.
type Content struct {
	Input []byte `json:"input,omitempty"`
	// Values has the strings from which the flow's context values are restored.
	Values map[string]string `json:"values,omitempty"`
	Steps  []Step            `json:"steps,omitempty"`
}

// StepKind names the function that made a step.
type StepKind string

// The kinds of step. Their names are stored.
const (
	KindStep     StepKind = "Step"
	KindStepTx   StepKind = "StepTx"
	KindStepOnce StepKind = "StepOnce"
	KindAwait    StepKind = "Await"
)

// Step is one entry of a journal.
type Step struct {
	Name string   `json:"name"`
	Kind StepKind `json:"kind"`
	// Outcome is NoOutcome while the step is pending. It is NotStored for a StepOnce that
	// began and whose outcome is unknown.
	Outcome model.Outcome `json:"outcome,omitempty"`
	Data    []byte        `json:"data,omitempty"`
	// Patches has the names for which Patched first returned true just before this step.
	Patches []string `json:"patches,omitempty"`
	// Type is set once an attempt has stopped in the step, for Supply.
	Type *ResultType `json:"type,omitempty"`
	// IsUndecodable means that a supplied value did not decode, so Supply may replace it.
	IsUndecodable bool `json:"undecodable,omitempty"`
	IsSupplied    bool `json:"supplied,omitempty"`
}

// Decode returns the journal of a resumable record, without reading its attachments. The first
// ArchivedCount steps are zero values.
func Decode(existing engine.Existing) (*Journal, error) {
	j := &Journal{}
	if err := json.Unmarshal(existing.Data, j); err != nil {
		return nil, newDamagedError(err)
	}
	if j.ArchivedCount < 0 || j.ArchivedCount > MaxStepCount {
		return nil, newDamagedError(fmt.Errorf("it has %d archived steps", j.ArchivedCount))
	}
	j.Steps = append(make([]Step, j.ArchivedCount), j.Steps...)
	if existing.Version < model.Format3 {
		j.ReturnedCount = existing.Attempt
	}
	return j, nil
}

// Load calls Decode and LoadAttachments.
func Load(ctx context.Context, e *engine.Engine, existing engine.Existing) (*Journal, error) {
	j, err := Decode(existing)
	if err != nil {
		return nil, err
	}
	return j, j.LoadAttachments(ctx, e)
}

// LoadAttachments adds the content of the attachments to a journal that Decode returned.
func (j *Journal) LoadAttachments(ctx context.Context, e *engine.Engine) error {
	attachments, err := e.ReadAttachments(ctx, j.Attachments)
	if err != nil {
		return err
	}
	unfilled := j.Steps[:j.ArchivedCount]
	for i, data := range attachments {
		var content Content
		if err := json.Unmarshal(data, &content); err != nil {
			return newDamagedError(err)
		}
		if i == 0 {
			j.Input, j.Values = content.Input, content.Values
		}
		unfilled = unfilled[copy(unfilled, content.Steps):]
	}
	return nil
}

func newDamagedError(cause error) error {
	return fmt.Errorf("idempotency: the record's journal is damaged: %w", cause)
}

// inlineContent returns the content that is not in attachments.
func (j *Journal) inlineContent() Content {
	if j.Attachments.Count == 0 {
		return j.Content
	}
	return Content{Steps: j.Steps[j.ArchivedCount:]}
}

// isOversized reports whether the inline content should move to an attachment.
func (j *Journal) isOversized() bool {
	content := j.inlineContent()
	size := len(content.Input)
	for key, value := range content.Values {
		size += len(key) + len(value)
	}
	for _, step := range content.Steps {
		size += stepOverhead + len(step.Name) + len(step.Data)
	}
	return size > maxInlineSize
}

// encode returns the record's value.
func (j *Journal) encode() engine.Value {
	stored := *j
	stored.Content = j.inlineContent()
	data, _ := json.Marshal(&stored) // Strings, bytes and integers always encode.
	return engine.Value{Data: data, Resumable: true, Format: model.Format3, Attachments: j.Attachments}
}

// archiveAndEncode is encode for a write that can add an attachment. If j is oversized, it
// first moves the input and the completed steps to one.
func (j *Journal) archiveAndEncode() engine.Value {
	if !j.isOversized() {
		return j.encode()
	}
	content := j.inlineContent()
	if j.hasPendingEntry() {
		content.Steps = content.Steps[:len(content.Steps)-1]
	}
	j.Attachments, j.ArchivedCount = j.Attachments.Next(), j.ArchivedCount+len(content.Steps)
	value := j.encode()
	value.NewAttachment, _ = json.Marshal(&content)
	return value
}

// hasPendingEntry reports whether the last step has begun and has no outcome.
func (j *Journal) hasPendingEntry() bool {
	return len(j.Steps) > 0 && j.Steps[len(j.Steps)-1].Outcome == model.NoOutcome
}

// setStep makes step the last entry, at index. That counts as progress at the
// record's given age, and ends a wait.
func (j *Journal) setStep(index int, step Step, age int64) {
	j.Steps, j.Failed = append(j.Steps[:index], step), nil
	j.WindowStart, j.WaitUntil = age, min(j.WaitUntil, age)
	if step.Outcome != model.NoOutcome {
		j.FailureCount = 0
	}
}

// ListSteps returns the steps from firstIndex on, followed by Failed if that is set. Callers must
// not change them.
func (j *Journal) ListSteps(firstIndex int) []Step {
	if j.Failed == nil {
		return j.Steps[firstIndex:]
	}
	return append(slices.Clip(j.Steps[firstIndex:]), *j.Failed)
}

// StepKey returns the key for the step with this index and name, in the flow whose record is
// r. Providers hold these keys, so the derivation must never change.
func (j *Journal) StepKey(r *model.Record, index int, name string) string {
	input := append([]byte("step"), r.ID[:]...)
	if j.KeysIncludePayload {
		input = append(input, r.PayloadHash...)
	}
	sum := sha256.Sum256(append(binary.BigEndian.AppendUint32(input, uint32(index)), name...))
	return hex.EncodeToString(sum[:16])
}
