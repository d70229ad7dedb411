package main

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// redaction is what redact prints.
type redaction struct {
	Redacted  int64    `json:"redacted"`
	Left      int64    `json:"left"`
	Unmatched []string `json:"unmatched,omitempty"`
}

func (t *tool) newRedactCommand() *cobra.Command {
	var scopesFile string
	c := &cobra.Command{
		Use:   "redact (--scope SCOPE | --scopes-file FILE)",
		Short: "Erase the data of scopes and those inside them, while their keys go on rejecting duplicates",
		Args:  cobra.NoArgs,
	}
	c.Flags().StringVar(&scopesFile, "scopes-file", "", "file of scopes directly inside --scope, one a line, or - for standard input")
	c.RunE = func(c *cobra.Command, args []string) error {
		var names []string
		switch last := len(t.scopes) - 1; {
		case scopesFile != "":
			err := t.readList(scopesFile, func(name string) error {
				names = append(names, name)
				return idempotency.CheckKey(name)
			})
			if err != nil {
				return err
			}
		case last >= 0:
			t.scopes, names = t.scopes[:last], t.scopes[last:]
		default:
			return errors.New("name the scopes to erase with --scope or --scopes-file")
		}
		recorder := &scopeRecorder{scanned: map[string]bool{}}
		t.decorate = func(repo repository.Repository) repository.Repository {
			recorder.Repository = repo
			return recorder
		}
		return t.withStore(nil, func(ctx context.Context, s *idempotency.Store, _ []string) error {
			return t.redactScopes(ctx, s, names, recorder)
		})(c, args)
	}
	return c
}

func (t *tool) redactScopes(ctx context.Context, s *idempotency.Store, names []string, recorder *scopeRecorder) error {
	bar := t.startProgress("redacting")
	redactedCount, err := s.RedactScopes(ctx, names...)
	_ = bar.Finish()
	result := redaction{Redacted: redactedCount}
	if incomplete, ok := errors.AsType[*idempotency.RedactError](err); ok {
		result.Left = incomplete.Left
		err = fmt.Errorf("%w (idemctl list with the same --scope shows them)", err)
	} else if err != nil {
		return fmt.Errorf("stopped after %d records: %w", redactedCount, err)
	}
	rows := [][]string{{"redacted", fmt.Sprint(result.Redacted)}, {"left", fmt.Sprint(result.Left)}}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		if !recorder.scanned[strings.Join(append(slices.Clip(t.scopes), name), model.ScopeSeparator)] {
			result.Unmatched = append(result.Unmatched, name)
			rows = append(rows, []string{"matched nothing", formatCell(name)})
		}
	}
	return errors.Join(t.print(result, rows...), err)
}

// scopeRecorder notes the scope of each record that a scan yields, and the scopes around that.
type scopeRecorder struct {
	repository.Repository
	scanned map[string]bool
}

// Scan implements repository.Repository.
func (r *scopeRecorder) Scan(ctx context.Context, filter repository.Filter) iter.Seq2[repository.Entry, error] {
	return func(yield func(repository.Entry, error) bool) {
		for found, err := range r.Repository.Scan(ctx, filter) {
			if err == nil {
				r.addScope(string(found.Scope))
			}
			if !yield(found, err) {
				return
			}
		}
	}
}

func (r *scopeRecorder) addScope(scope string) {
	r.scanned[scope] = true
	if parent, _, isNested := strings.CutLast(scope, model.ScopeSeparator); isNested {
		r.addScope(parent)
	}
}
