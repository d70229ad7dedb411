package idempotency

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
)

// Resolve applies resolution to one abandoned key, or to a flow that no attempt is running. It
// returns ErrInProgress for a running key, ErrConflict for a done one, and ErrNotFound for one
// that is free. Reconcile does the same for many keys.
func (s *Store) Resolve(ctx context.Context, key string, resolution Resolution) error {
	return s.resolveKey(ctx, "Resolve", key, engine.Existing.Lapsed, resolution)
}

// Free makes an abandoned or done key available, so that its work runs again. Call it once
// you know that the work did not happen. It returns ErrInProgress for a running key and
// ErrNotFound for one that is free. It rejects an unfinished flow.
func (s *Store) Free(ctx context.Context, key string) error {
	isAllowed := func(existing engine.Existing) bool {
		return existing.Status != StatusRunning || engine.IsResumable(existing.Record) // ResolveFree gives a flow's reason.
	}
	return s.resolveKey(ctx, "Free", key, isAllowed, ResolveFree())
}

// MarkDone is Resolve with ResolveDone(result), where result is in the codec's encoding.
func (s *Store) MarkDone(ctx context.Context, key string, result Raw) error {
	return s.resolveKey(ctx, "MarkDone", key, engine.Existing.Lapsed, ResolveDone(result))
}

// ReplaceResult corrects the result of a done key, and keeps its expiry. It returns
// ErrInProgress, ErrAbandoned or ErrNotFound for a key that is not done. It rejects a key that
// was redacted, and a result of another Record.Kind than the stored one. To change the kind,
// replace the result with nil first.
func (s *Store) ReplaceResult(ctx context.Context, key string, result Raw) error {
	isDone := func(existing engine.Existing) bool { return existing.Status == StatusDone }
	return s.resolveKey(ctx, "ReplaceResult", key, isDone, ResolveDone(result))
}

// Resume lets an abandoned flow go on with its journal, for a new RerunWindow. Call it on
// the scope that is named after the flow. The step that the flow is stuck in is called
// again, so check first that its provider still has the step's key, or never acted on it.
// Resume returns ErrInProgress while the flow's code is running, and ErrConflict once it
// has finished.
func (s *Store) Resume(ctx context.Context, key string) error {
	return s.resolveKey(ctx, "Resume", key, engine.Existing.Lapsed, ResolveResume())
}

// resolveKey applies resolution to key's live record, if that passes isAllowed.
func (s *Store) resolveKey(ctx context.Context, callName, key string, isAllowed func(engine.Existing) bool, resolution Resolution) error {
	s = s.joinCurrentTx(ctx)
	return s.runObserved(ctx, callName, func(ctx context.Context) error {
		identity, err := s.newRecord(key)
		if err != nil {
			return err
		}
		existing, err := s.engine.Inspect(ctx, identity)
		if err != nil {
			return err
		}
		if !existing.Live() || !isAllowed(existing) {
			return newKeyError(key, existing.Status)
		}
		if resolution.apply == nil {
			return nil
		}
		result, err := resolution.apply(ctx, s, existing, s.scopes)
		return checkApplied(key, result, err)
	})
}

// Purge deletes the expired records of every scope, and counts them. It works in short
// batches, outside any transaction, and is safe beside traffic and other purgers. A store
// does this by itself unless Options.ManualPurge is set. An expired key is free either way.
func (s *Store) Purge(ctx context.Context) (deleted int64, err error) {
	err = s.runObserved(ctx, "Purge", func(ctx context.Context) (err error) {
		deleted, err = s.engine.Purge(ctx)
		return err
	})
	return deleted, err
}

// Sweep calls Purge now and after each interval, and logs its failures. It returns nil when
// ctx ends.
func (s *Store) Sweep(ctx context.Context, interval time.Duration) error {
	if interval <= 0 {
		return fmt.Errorf("idempotency: the sweep interval must be positive: %v", interval)
	}
	for s.err == nil {
		if _, err := s.Purge(ctx); err != nil && ctx.Err() == nil {
			s.engine.Log(ctx, slog.LevelError, "idempotency: could not sweep", "error", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(interval):
		}
	}
	return s.err
}
