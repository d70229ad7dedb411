package engine

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"
)

// A background purge starts at a write that comes purgeWriteCount writes or purgeInterval
// after the last one. It stops after purgeTimeout, and a later write starts the next. Each
// purge that finds nothing doubles the number of writes, up to maxPurgeBackoff times.
const (
	purgeWriteCount = 1000
	maxPurgeBackoff = 6
	purgeInterval   = 5 * time.Second
	purgeTimeout    = time.Minute
	// After a purge has failed with an error that may be permanent, the next waits this long.
	purgeFailureDelay = time.Hour
)

// purger decides when expired records are deleted in the background.
type purger struct {
	createdAt  time.Time
	writeCount atomic.Int64 // It counts from the start of the last purge.
	lastEnd    atomic.Int64 // The last purge returned this long after createdAt.
	backoff    atomic.Int32
	busy       atomic.Bool
}

// Purge deletes the expired records, and counts them.
func (s *shared) Purge(ctx context.Context) (deletedCount int64, err error) {
	for batch, err := range s.base.Purge(ctx) {
		deletedCount += batch.Deleted
		if err != nil {
			return deletedCount, wrapError("purge", err)
		}
	}
	return deletedCount, nil
}

// countWrites notes n reservations, and starts a background purge if one is due.
func (s *shared) countWrites(n int) {
	p := &s.purger
	if s.ManualPurge {
		return
	}
	due := p.writeCount.Add(int64(n)) >= purgeWriteCount<<p.backoff.Load() ||
		time.Since(p.createdAt)-time.Duration(p.lastEnd.Load()) >= purgeInterval
	if due && p.busy.CompareAndSwap(false, true) {
		go s.purgeInBackground()
	}
}

func (s *shared) purgeInBackground() {
	p := &s.purger
	for again := true; again; {
		p.writeCount.Store(0)
		err := runWithTimeout(context.Background(), purgeTimeout, func(ctx context.Context) error {
			deletedCount, err := s.Purge(ctx)
			if deletedCount == 0 {
				p.backoff.Store(min(p.backoff.Load()+1, maxPurgeBackoff))
			} else {
				p.backoff.Store(0)
			}
			return err
		})
		if err != nil && !isTransient(err) {
			time.AfterFunc(purgeFailureDelay, func() { p.busy.Store(false) })
			s.Log(context.Background(), slog.LevelWarn, "idempotency: background purging has failed, and pauses for an hour: "+
				"let the store delete rows, or set Options.ManualPurge and purge from elsewhere", "error", err)
			return
		}
		again = err == nil && p.writeCount.Load() >= purgeWriteCount<<p.backoff.Load()
	}
	p.lastEnd.Store(int64(time.Since(p.createdAt)))
	p.busy.Store(false)
}
