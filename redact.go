package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// RedactError means that Redact or RedactScopes had to leave some records.
type RedactError struct {
	// Left is their number.
	Left int64
}

func (e *RedactError) Error() string {
	return fmt.Sprintf("idempotency: %d of the scope's keys are running, abandoned or in use, and were not redacted: "+
		"let them end or resolve them, and redact again", e.Left)
}

// Redact erases the data of s's scope and those nested in it, such as a customer's, and
// counts the records that it has changed. It blanks their key, scope, payload hash and
// result. The keys stay taken until they expire, and a retry gets ErrNoResult.
//
// It rejects a store with no scope. It leaves running and abandoned records, and returns a
// *RedactError with their number. It scans the table, so use RedactScopes for several scopes.
func (s *Store) Redact(ctx context.Context) (redacted int64, err error) {
	err = s.runObserved(ctx, "Redact", func(ctx context.Context) (err error) {
		if len(s.scopes) == 0 {
			return errors.New("idempotency: Redact needs a scope, such as store.Scope(customer)")
		}
		redacted, err = s.redactSelected(ctx, "Redact", nil, func([]string) bool { return true })
		return err
	})
	return redacted, err
}

// RedactScopes is Redact for each of the named scopes directly inside s, with one scan of the
// table for all of them. If a name is invalid, it returns ErrInvalidKey and changes nothing.
func (s *Store) RedactScopes(ctx context.Context, names ...string) (redacted int64, err error) {
	err = s.runObserved(ctx, "RedactScopes", func(ctx context.Context) (err error) {
		isNamed := make(map[string]bool, len(names))
		for i, name := range names {
			if err := checkScope(s.scopes, name); err != nil {
				return fmt.Errorf("%w (names[%d])", err, i)
			}
			isNamed[name] = true
		}
		if len(names) == 0 {
			return nil
		}
		depth := len(s.scopes)
		redacted, err = s.redactSelected(ctx, "RedactScopes", repository.NewScopeSet(s.scopes, names...),
			func(scopes []string) bool { return len(scopes) > depth && isNamed[scopes[depth]] })
		return err
	})
	return redacted, err
}

// redactSelected erases the records in candidates, or in s's scope if that is nil, whose scopes
// pass isSelected.
func (s *Store) redactSelected(ctx context.Context, callName string, candidates *repository.ScopeSet, isSelected func(scopes []string) bool) (int64, error) {
	var redactedCount, selectedCount int64
	var writeErr error
	batch := map[model.ID]repository.Entry{} // A scan may yield a record twice.
	flush := func() {
		var count int64
		count, writeErr = s.engine.Redact(ctx, maps.Values(batch))
		redactedCount += count
		selectedCount += int64(len(batch))
		clear(batch)
		s.reportProgress(callName, redactedCount)
	}
	err := s.scan(ctx, engine.Query{Scopes: candidates}, func(listed engine.Listed, scopes []string) bool {
		if isSelected(scopes) {
			batch[listed.ID] = listed.Entry
		}
		if len(batch) == progressInterval {
			flush()
		}
		return writeErr == nil
	})
	if err == nil && writeErr == nil {
		flush()
	}
	err = cmp.Or(err, writeErr)
	if err == nil && redactedCount < selectedCount {
		err = &RedactError{Left: selectedCount - redactedCount}
	}
	return redactedCount, err
}
