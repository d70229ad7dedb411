package main

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/engine"
)

// recordFilter holds the flags that select records.
type recordFilter struct {
	label, cause string
	olderThan    time.Duration
}

func (f *recordFilter) addFlags(flags *pflag.FlagSet) {
	flags.StringVar(&f.label, "label", "", "select the keys with exactly this label")
	flags.StringVar(&f.cause, "cause", "", "select the keys whose last error contains this text")
	flags.DurationVar(&f.olderThan, "older-than", 0, "select the keys that began at least this long ago, such as 10m")
}

// listMatching yields the records that have one of statuses and match f.
func (t *tool) listMatching(ctx context.Context, s *idempotency.Store, f recordFilter, statuses ...idempotency.Status) iter.Seq2[idempotency.Record, error] {
	return func(yield func(idempotency.Record, error) bool) {
		bar := t.startProgress("scanning")
		defer bar.Finish() //nolint:errcheck // It only draws.
		for r, err := range s.List(ctx, statuses...) {
			_ = bar.Add(1)
			if err == nil && r.Encrypted && f.label+f.cause != "" {
				err = fmt.Errorf("--label and --cause cannot be checked: %w", engine.ErrUndecryptable)
			}
			isOldEnough := f.olderThan == 0 || time.Since(r.CreatedAt) >= f.olderThan
			matches := isOldEnough && (f.label == "" || r.Label == f.label) && strings.Contains(r.Cause, f.cause)
			if (matches || err != nil) && !yield(r, err) {
				return
			}
		}
	}
}

func allStatuses() []idempotency.Status {
	return []idempotency.Status{
		idempotency.StatusRunning, idempotency.StatusWaiting, idempotency.StatusAbandoned,
		idempotency.StatusDone, idempotency.StatusReleased, idempotency.StatusExpired,
	}
}

func (t *tool) newListCommand() *cobra.Command {
	var filter recordFilter
	var statusNames, steps []string
	var groupBy string
	c := &cobra.Command{Use: "list", Short: "List the unfinished keys of a scope, or of all", Args: cobra.NoArgs}
	filter.addFlags(c.Flags())
	c.Flags().StringSliceVar(&statusNames, "status", []string{"running", "waiting", "abandoned"}, fmt.Sprint("which of ", allStatuses(), " to list"))
	c.Flags().StringVar(&groupBy, "group-by", "", "count the keys by label or by cause")
	c.Flags().StringArrayVar(&steps, "step", nil, stepFlagUsage)
	c.MarkFlagsMutuallyExclusive("group-by", "step")
	c.RunE = t.withStore(nil, func(ctx context.Context, s *idempotency.Store, _ []string) error {
		statuses := make([]idempotency.Status, len(statusNames))
		for i, name := range statusNames {
			statuses[i] = idempotency.Status(name)
			if !slices.Contains(allStatuses(), statuses[i]) {
				return fmt.Errorf("--status %q is not one of %v", name, allStatuses())
			}
		}
		records := t.listMatching(ctx, s, filter, statuses...)
		if groupBy != "" {
			return t.printGroups(records, groupBy)
		}
		return t.printRecords(records, steps)
	})
	return c
}

// printRecords prints records with the keys that they derive for steps.
func (t *tool) printRecords(records iter.Seq2[idempotency.Record, error], steps []string) error {
	const pageSize = 1000 // Rows are aligned a page at a time, to bound memory.
	rows := [][]string{buildHeadings(steps)}
	for r, err := range records {
		if err != nil {
			return err
		}
		view := newRecordView(r, steps)
		rows = append(rows, view.buildCells(steps))
		if t.json || len(rows) == pageSize {
			if err := t.print(view, rows...); err != nil {
				return err
			}
			rows = nil
		}
	}
	if t.json {
		return nil
	}
	return t.print(nil, rows...)
}

// printGroups prints the number of records for each value of field, the largest first.
func (t *tool) printGroups(records iter.Seq2[idempotency.Record, error], field string) error {
	if field != "label" && field != "cause" {
		return fmt.Errorf("--group-by %q is neither label nor cause", field)
	}
	counts, oldest := map[string]int64{}, map[string]time.Time{}
	for r, err := range records {
		if err != nil {
			return err
		}
		value := r.Label
		switch {
		case r.Encrypted:
			value = encryptedCell
		case field == "cause":
			value = r.Cause
		}
		counts[value]++
		if counts[value] == 1 || r.CreatedAt.Before(oldest[value]) {
			oldest[value] = r.CreatedAt
		}
	}
	rows := [][]string{{"KEYS", "OLDEST", strings.ToUpper(field)}}
	byCount := func(a, b string) int { return cmp.Or(cmp.Compare(counts[b], counts[a]), cmp.Compare(a, b)) }
	for _, value := range slices.SortedFunc(maps.Keys(counts), byCount) {
		if !t.json {
			rows = append(rows, []string{fmt.Sprint(counts[value]), formatTimeCell(oldest[value], "-"), formatOptionalCell(value)})
		} else if err := t.print(map[string]any{field: value, "keys": counts[value], "oldest": oldest[value]}); err != nil {
			return err
		}
	}
	if t.json {
		return nil
	}
	return t.print(nil, rows...)
}

func (t *tool) newStatsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "stats",
		Short: "Count the keys of a scope, or of all, by status",
		Args:  cobra.NoArgs,
		RunE: t.withStore(nil, func(ctx context.Context, s *idempotency.Store, _ []string) error {
			bar := t.startProgress("counting")
			counts, err := s.Stats(ctx)
			_ = bar.Finish()
			if err != nil {
				return err
			}
			rows := [][]string{{"STATUS", "KEYS"}}
			for _, status := range allStatuses() {
				rows = append(rows, []string{string(status), fmt.Sprint(counts[status])})
			}
			return t.print(counts, rows...)
		}),
	}
}
