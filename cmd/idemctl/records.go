package main

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
)

// recordView is a record as it is printed.
type recordView struct {
	Key        string             `json:"key"`
	Scopes     []string           `json:"scopes"`
	Status     idempotency.Status `json:"status"`
	Attempt    int                `json:"attempt"`
	Replayable bool               `json:"replayable"`
	CreatedAt  time.Time          `json:"created_at"`
	LeaseUntil time.Time          `json:"lease_until,omitzero"`
	ExpiresAt  time.Time          `json:"expires_at,omitzero"`
	Label      string             `json:"label,omitempty"`
	TraceID    string             `json:"trace_id,omitempty"`
	Cause      string             `json:"cause,omitempty"`
	Encrypted  bool               `json:"encrypted,omitempty"`
	Flow       *flowView          `json:"flow,omitempty"`
	Kind       string             `json:"kind,omitempty"`
	// DerivedKeys holds the provider's key for each name in --step.
	DerivedKeys map[string]string `json:"derived_keys,omitempty"`

	// Only show --result sets the fields below.
	Result       *string    `json:"result,omitempty"`
	ResultBase64 []byte     `json:"result_base64,omitempty"` // This holds a result that is not UTF-8.
	Error        *string    `json:"error,omitempty"`
	Reply        *replyView `json:"reply,omitempty"`
}

type flowView struct {
	Steps    []stepView `json:"steps"`
	Stuck    string     `json:"stuck,omitempty"`
	Deadline time.Time  `json:"deadline,omitzero"`
}

type stepView struct {
	Name  string `json:"name"`
	Kind  string `json:"kind"`
	Key   string `json:"provider_key,omitempty"`
	Done  bool   `json:"done"`
	Error string `json:"error,omitempty"`
}

const stepFlagUsage = "also print the key that the work derived for this step name; it may be repeated"

// encryptedCell stands for a label or a cause that could not be decrypted.
const encryptedCell = "(encrypted)"

// newRecordView returns the view of r, with the keys that it derives for steps.
func newRecordView(r idempotency.Record, steps []string) recordView {
	v := recordView{
		Key: r.Key, Scopes: append([]string{}, r.Scopes...), Status: r.Status, Attempt: r.Attempt,
		Replayable: r.Replayable, CreatedAt: r.CreatedAt, LeaseUntil: r.LeaseUntil, ExpiresAt: r.ExpiresAt,
		Label: r.Label, TraceID: r.TraceID, Cause: r.Cause, Encrypted: r.Encrypted,
		Kind: r.Kind, DerivedKeys: map[string]string{},
	}
	for _, step := range steps {
		v.DerivedKeys[step] = r.DeriveKey(step)
	}
	if r.Flow != nil {
		v.Flow = &flowView{Steps: []stepView{}, Stuck: r.Flow.Stuck, Deadline: r.Flow.Deadline}
		for _, step := range r.Flow.Steps {
			v.Flow.Steps = append(v.Flow.Steps, stepView(step))
		}
	}
	return v
}

func buildHeadings(steps []string) []string {
	headings := []string{"STATUS", "ATTEMPT", "REPLAYABLE", "CREATED", "LEASE UNTIL", "EXPIRES", "DEADLINE", "SCOPE", "KEY", "LABEL", "TRACE", "STUCK IN", "CAUSE"}
	for _, step := range steps {
		headings = append(headings, "DERIVED KEY "+formatCell(step))
	}
	return headings
}

// buildCells returns one cell for each of buildHeadings(steps).
func (v recordView) buildCells(steps []string) []string {
	scopes := []string{"-"}
	for i, scope := range v.Scopes {
		scopes = append(scopes[:i], formatCell(scope))
	}
	label, stuck, deadline := formatOptionalCell(v.Label), "-", "-"
	if v.Encrypted {
		label = encryptedCell
	}
	if v.Flow != nil {
		stuck, deadline = formatOptionalCell(v.Flow.Stuck), formatTimeCell(v.Flow.Deadline, "-")
	}
	cells := []string{
		string(v.Status), strconv.Itoa(v.Attempt), strconv.FormatBool(v.Replayable), formatTimeCell(v.CreatedAt, "-"),
		formatTimeCell(v.LeaseUntil, "-"), formatTimeCell(v.ExpiresAt, "never"), deadline, strings.Join(scopes, " > "), formatCell(v.Key),
		label, formatOptionalCell(v.TraceID), stuck, formatOptionalCell(v.Cause),
	}
	for _, step := range steps {
		cells = append(cells, formatOptionalCell(v.DerivedKeys[step]))
	}
	return cells
}

func (s stepView) String() string {
	text := formatCell(s.Name) + " (" + escapeLine(s.Kind) + "): "
	switch {
	case s.Error != "":
		text += "failed with " + formatCell(s.Error)
	case s.Done:
		text += "done"
	default:
		text += "started"
	}
	if s.Key != "" {
		text += ", provider key " + s.Key
	}
	return text
}

// addResult adds r's stored result to v, and returns its rows.
func (v *recordView) addResult(r idempotency.Record) [][]string {
	switch result, reply := string(r.Result), decodeStoredReply(r); {
	case reply != nil:
		v.Reply = newReplyView(reply)
		return v.Reply.buildRows()
	case r.Err != nil:
		v.Error, v.ResultBase64 = &r.Err.Message, r.Err.Detail
		return [][]string{{"ERROR", formatCell(r.Err.Message)}, {"DETAIL", formatCell(string(r.Err.Detail))}}
	case utf8.ValidString(result):
		v.Result = &result
		return [][]string{{"RESULT", escapeLine(result)}}
	default:
		v.ResultBase64 = r.Result
		return [][]string{{"RESULT", formatCell(result)}}
	}
}

func (t *tool) newShowCommand() *cobra.Command {
	var withResult bool
	var steps []string
	c := &cobra.Command{Use: "show KEY", Short: "Print one key's record", Args: cobra.ExactArgs(1)}
	c.Flags().BoolVar(&withResult, "result", false, "also print the stored result, which may be private")
	c.Flags().StringArrayVar(&steps, "step", nil, stepFlagUsage)
	c.RunE = t.withStore(nil, func(ctx context.Context, s *idempotency.Store, args []string) error {
		r, err := s.Get(ctx, args[0])
		if err != nil {
			return err
		}
		v, headings := newRecordView(r, steps), buildHeadings(steps)
		var rows [][]string
		for i, value := range v.buildCells(steps) {
			rows = append(rows, []string{headings[i], value})
		}
		if r.Status == idempotency.StatusAbandoned && r.Flow == nil && len(steps) == 0 {
			rows = append(rows, []string{"DERIVED KEY", "add --step with the name that the work passes to DeriveKey"})
		}
		if v.Flow != nil {
			for i, step := range v.Flow.Steps {
				rows = append(rows, []string{fmt.Sprint("STEP ", i+1), step.String()})
			}
		}
		if withResult && r.Replayable {
			rows = append(rows, v.addResult(r)...)
		}
		return t.print(v, rows...)
	})
	return c
}
