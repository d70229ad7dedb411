package idempotency

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/repository"
)

// List yields the records in s's scope and those nested in it, in no order: all of them, or
// those with one of the given statuses. On SQL an index finds the running, waiting and
// abandoned ones. Any other status takes a scan of the table.
func (s *Store) List(ctx context.Context, only ...Status) iter.Seq2[Record, error] {
	isSelected := func(status Status) bool { return len(only) == 0 || slices.Contains(only, status) }
	query := engine.Query{
		OnlyRunning: !isSelected(StatusDone) && !isSelected(StatusReleased) && !isSelected(StatusExpired),
		NeedsValue: func(found repository.Entry) bool {
			return isSelected(StatusRunning) || found.Lapsed() && (isSelected(StatusAbandoned) || isSelected(StatusWaiting))
		},
	}
	return func(yield func(Record, error) bool) {
		err := s.scan(ctx, query, func(listed engine.Listed, scopes []string) bool {
			if !isSelected(listed.Status) {
				return true
			}
			r, err := s.describeRecord(ctx, listed.Existing, string(listed.Key), scopes)
			r.Encrypted = errors.Is(errors.Join(listed.DecodeErr, err), engine.ErrUndecryptable)
			if err != nil && !r.Encrypted {
				yield(Record{}, err)
				return false
			}
			return yield(r, nil)
		})
		if err != nil {
			yield(Record{}, err)
		}
	}
}

// scan calls visit for each record in s's scope that matches query, until it returns false.
func (s *Store) scan(ctx context.Context, query engine.Query, visit func(listed engine.Listed, scopes []string) bool) error {
	if s.err != nil {
		return s.err
	}
	release, err := s.engine.Admit(engine.Resolve(ctx))
	if err != nil {
		return err
	}
	defer release()
	if depth := len(s.scopes); depth > 0 && query.Scopes == nil {
		query.Scopes = repository.NewScopeSet(s.scopes[:depth-1], s.scopes[depth-1])
	}
	for listed, err := range s.engine.List(ctx, query) {
		if err != nil {
			return err
		}
		scopes, isInside := s.parseScopes(listed.Record)
		if isInside && !visit(listed, scopes) {
			break
		}
	}
	return nil
}

// Stats counts what List yields, by status. It scans the table.
func (s *Store) Stats(ctx context.Context) (map[Status]int64, error) {
	counts := map[Status]int64{StatusRunning: 0, StatusAbandoned: 0, StatusDone: 0, StatusReleased: 0, StatusExpired: 0}
	var recordCount int64
	err := s.scan(ctx, engine.Query{NeedsValue: engine.MayBeResumable}, func(listed engine.Listed, _ []string) bool {
		counts[listed.Status]++
		recordCount++
		if recordCount%progressInterval == 0 {
			s.reportProgress("Stats", recordCount)
		}
		return true
	})
	if err != nil {
		return nil, err
	}
	return counts, nil
}

// progressInterval is the number of records between two calls of Options.Progress.
const progressInterval = 1000

func (s *Store) reportProgress(callName string, recordCount int64) {
	if s.opts.Progress != nil {
		s.opts.Progress(callName, recordCount)
	}
}

// Backlog counts the keys that need Reconcile, Recover or a person.
type Backlog struct {
	// Abandoned includes keys whose process crashed, and flows past their rerun window.
	Abandoned int64
	// UnfinishedFlows counts those that are running, waiting or abandoned, and WaitingFlows
	// those of them that are suspended in Await.
	UnfinishedFlows, WaitingFlows int64
	// OldestAbandoned is the time since the oldest abandoned key began. OldestFlow is the longest
	// time since a flow began or its last wait ended, so a waiting flow does not count.
	OldestAbandoned, OldestFlow time.Duration
}

// Backlog describes the unfinished work in s's scope and those nested in it. On SQL its cost is
// in proportion to that work. Redis scans every key, so cache the answer, as package idemotel does.
func (s *Store) Backlog(ctx context.Context) (b Backlog, err error) {
	err = s.scan(ctx, engine.Query{OnlyRunning: true, NeedsValue: engine.MayBeResumable}, func(listed engine.Listed, _ []string) bool {
		age := measureAge(listed.Entry)
		if listed.Status == StatusAbandoned {
			b.Abandoned++
			b.OldestAbandoned = max(b.OldestAbandoned, age)
		}
		if engine.IsResumable(listed.Record) {
			b.UnfinishedFlows++
			b.OldestFlow = max(b.OldestFlow, age-time.Duration(listed.Note.WaitUntil)*time.Microsecond)
		}
		if listed.Status == StatusWaiting {
			b.WaitingFlows++
		}
		return true
	})
	return b, err
}

// measureAge returns the time since found's first attempt began, on the repository's clock.
func measureAge(found repository.Entry) time.Duration {
	return time.Duration(found.Now-found.CreatedAt) * time.Microsecond
}
