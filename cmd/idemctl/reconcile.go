package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
)

// The values of --stdin.
const (
	linesFormat = "lines"
	jsonFormat  = "json"
)

// resolveMany prints the abandoned keys that the flags select, and with --yes resolves them.
func (t *tool) resolveMany(ctx context.Context, s *idempotency.Store, r resolveFlags) error {
	change, err := r.buildChange()
	if err != nil {
		return err
	}
	planned, skippedCount, err := t.planChanges(ctx, s, r, change)
	if err != nil {
		return err
	}
	err = t.printRecords(func(yield func(idempotency.Record, error) bool) {
		for _, record := range slices.SortedFunc(maps.Values(planned), compareCreatedAt) {
			if !yield(record, nil) {
				return
			}
		}
	}, nil)
	switch {
	case err != nil:
		return err
	case len(planned) == 0:
		return errors.New("no abandoned key can be resolved with these flags")
	case !r.yes:
		return fmt.Errorf("nothing was changed: add --yes, and the %d keys above become %s", len(planned), change.status)
	}

	bar := t.startProgress("resolving")
	bar.ChangeMax(len(planned))
	resolvedCount, err := s.Reconcile(ctx, idempotency.Filter{Label: r.filter.label}, func(_ context.Context, current idempotency.Record) (idempotency.Resolution, error) {
		printed, ok := planned[model.NewID(current.Scopes, current.Key)]
		if !ok || current.Attempt != printed.Attempt || !current.CreatedAt.Equal(printed.CreatedAt) {
			return idempotency.Resolution{}, nil
		}
		_ = bar.Add(1)
		return change.resolution, nil
	})
	_ = bar.Finish()
	fmt.Fprintf(t.errOut, "%d keys are %s\n", resolvedCount, change.status)
	if leftCount := int64(len(planned)+skippedCount) - resolvedCount; leftCount > 0 {
		return errors.Join(fmt.Errorf("%d keys were skipped, or changed while the command ran", leftCount), err)
	}
	return err
}

func compareCreatedAt(a, b idempotency.Record) int { return a.CreatedAt.Compare(b.CreatedAt) }

// planChanges returns the abandoned records that r selects and change can be applied to. It
// reports and counts the other selected keys.
func (t *tool) planChanges(ctx context.Context, s *idempotency.Store, r resolveFlags, change change) (planned map[model.ID]idempotency.Record, skippedCount int, err error) {
	requested, err := t.readKeys(r.stdinFormat)
	if err != nil {
		return nil, 0, err
	}
	planned, unmatched := map[model.ID]idempotency.Record{}, maps.Clone(requested)
	var skipped []string
	for record, err := range t.listMatching(ctx, s, r.filter, idempotency.StatusAbandoned) {
		if err != nil {
			return nil, 0, err
		}
		id := model.NewID(record.Scopes, record.Key)
		if requested != nil && requested[id] == "" {
			continue
		}
		delete(unmatched, id)
		if err := change.checkRecord(record); err != nil {
			skipped = append(skipped, formatCell(record.Key)+": "+err.Error())
		} else {
			planned[id] = record
		}
	}
	for _, key := range unmatched {
		skipped = append(skipped, formatCell(key)+": it is not an abandoned key that --scope and the filters select")
	}
	slices.Sort(skipped)
	for _, line := range skipped {
		fmt.Fprintln(t.errOut, "idemctl: skipping", line)
	}
	return planned, len(skipped), nil
}

// readKeys returns the keys on standard input by their IDs, or nil if format is empty. A plain
// key is in exactly the scope of --scope, since another scope may have a key of the same text.
func (t *tool) readKeys(format string) (map[model.ID]string, error) {
	if format == "" {
		return nil, nil
	}
	if format != linesFormat && format != jsonFormat {
		return nil, fmt.Errorf("--stdin=%s is neither %s nor %s", format, linesFormat, jsonFormat)
	}
	keys := map[model.ID]string{}
	return keys, t.readList("-", func(line string) error {
		view := recordView{Key: line, Scopes: t.scopes}
		if format == jsonFormat {
			view = recordView{Scopes: slices.Clone(t.scopes)}
			if err := json.Unmarshal([]byte(line), &view); err != nil {
				return fmt.Errorf("expected a line of list --json: %w", err)
			}
		}
		keys[model.NewID(view.Scopes, view.Key)] = view.Key
		return idempotency.CheckKey(view.Key)
	})
}
