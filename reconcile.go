package idempotency

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/repository"
)

// Filter selects abandoned keys. The zero Filter selects all of them.
type Filter struct {
	// Label, unless it is empty, must equal Record.Label.
	Label string
	// OlderThan is the least time since the key's first attempt began.
	OlderThan time.Duration
}

const (
	// reconcileConcurrency is the number of records that Reconcile handles at once.
	reconcileConcurrency = 16
	// maxReportedErrors is the number of records whose errors Reconcile returns.
	maxReportedErrors = 20
)

// Reconcile calls fn for each abandoned key or flow that matches f, in s's scope and those nested
// in it, and applies the Resolution that fn returns. It calls fn from up to 16 goroutines at once,
// and returns the number of records that it has changed.
//
// Each change is a compare-and-swap on the record that fn was given. If a retry or another
// Reconcile has changed the record since, it is skipped with no error. So fn may be called for one
// record in several instances, and should only look the outcome up.
//
// If fn fails or panics, or its Resolution is rejected, that record stays abandoned and the others
// are still handled. The error then counts the failed records, and wraps the first few errors.
func (s *Store) Reconcile(ctx context.Context, f Filter, fn func(context.Context, Record) (Resolution, error)) (resolvedCount int64, err error) {
	var tally reconcileTally
	err = s.runObserved(ctx, "Reconcile", func(ctx context.Context) error {
		if fn == nil {
			return errors.New("idempotency: Reconcile: fn is nil")
		}
		if err := checkNotNegative("Filter.OlderThan", f.OlderThan); err != nil {
			return err
		}
		var running sync.WaitGroup
		slots := make(chan struct{}, reconcileConcurrency)
		isCandidate := func(found repository.Entry) bool { return found.Lapsed() && measureAge(found) >= f.OlderThan }
		scanErr := s.scan(ctx, engine.Query{OnlyRunning: true, NeedsValue: isCandidate}, func(listed engine.Listed, scopes []string) bool {
			mayHaveLabel := f.Label == "" || f.Label == listed.Note.Label || listed.DecodeErr != nil
			if listed.Status != StatusAbandoned || !isCandidate(listed.Entry) || !mayHaveLabel {
				return true
			}
			slots <- struct{}{}
			running.Go(func() {
				defer func() { <-slots }()
				isResolved, err := s.reconcileRecord(ctx, listed, scopes, fn)
				tally.add(string(listed.Key), isResolved, err)
			})
			if s.engine.InTx() { // A transaction takes one statement at a time.
				running.Wait()
			}
			return ctx.Err() == nil
		})
		running.Wait()
		if scanErr == nil {
			scanErr = ctx.Err()
		}
		return errors.Join(scanErr, tally.buildError())
	})
	return tally.resolvedCount, err
}

func (s *Store) reconcileRecord(ctx context.Context, listed engine.Listed, scopes []string, fn func(context.Context, Record) (Resolution, error)) (isResolved bool, err error) {
	defer func() {
		if value := recover(); value != nil { // The caller could not recover it on this goroutine.
			err = fmt.Errorf("panic: %v\n%s", value, debug.Stack())
		}
	}()
	if listed.DecodeErr != nil || ctx.Err() != nil {
		return false, listed.DecodeErr
	}
	record, err := s.describeRecord(ctx, listed.Existing, string(listed.Key), slices.Clone(scopes))
	if err != nil {
		return false, err
	}
	resolution, err := fn(ctx, record)
	if err != nil || resolution.apply == nil {
		return false, isolateUnstoredError(err)
	}
	result, err := resolution.apply(ctx, s, listed.Existing, scopes)
	return result.Applied, err
}

// reconcileTally collects the results of Reconcile's goroutines.
type reconcileTally struct {
	mu                         sync.Mutex
	resolvedCount, failedCount int64
	errs                       []error
}

func (t *reconcileTally) add(key string, isResolved bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case isResolved:
		t.resolvedCount++
	case err != nil:
		t.failedCount++
		if len(t.errs) < maxReportedErrors {
			t.errs = append(t.errs, &KeyError{Key: key, Err: err})
		}
	}
}

func (t *reconcileTally) buildError() error {
	if t.failedCount == 0 {
		return nil
	}
	return fmt.Errorf("idempotency: could not reconcile %d of the records:\n%w", t.failedCount, errors.Join(t.errs...))
}
