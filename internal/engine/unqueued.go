package engine

import (
	"context"
	"log/slog"
	"time"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// Earlier releases gave a running record an ordinary expiry, so only a full scan finds it. Each
// full scan moves such unqueued records into model.KeyQueue once their leases have expired.
//
// On a large table the scan then writes a marker record, which lets every process use the index
// until the marker is due. Its LeaseUntil is the time since which no scan has found an unqueued
// record, and it is due after that long again. So the interval doubles, and a record from an
// instance that is not yet upgraded is still found.

const (
	minRescanInterval = time.Minute
	maxRescanInterval = 24 * time.Hour
	// A table gets a marker if a full scan takes slowScanDuration and it has largeTableSize records.
	slowScanDuration = 20 * time.Millisecond
	largeTableSize   = 10_000
	// upkeepTimeout bounds each write in this file, for a record that a transaction has locked.
	upkeepTimeout = 5 * time.Second
)

// markerID is no key's ID, because a key cannot contain NUL.
var markerID = model.NewID(nil, "\x00full scan")

func isMarkerValid(marker repository.Entry) bool {
	if marker.Record == nil {
		return false
	}
	_, dueAt := marker.Queue()
	return marker.Now < dueAt
}

func isUnqueued(r *model.Record) bool {
	queue, _ := r.Queue()
	return r.State == model.Running && queue == model.NoQueue && r.ExpiresAt != model.Unfinished
}

// queueMover moves the unqueued records of one full scan. Its writes are best effort, so a scan
// needs no write privilege, and it writes nothing in a caller's transaction.
type queueMover struct {
	engine  *Engine
	pending []repository.Entry
	// foundCount is the number of unqueued records, and movedCount that of those that no longer are.
	foundCount, movedCount int
	failed                 bool
}

func (m *queueMover) add(ctx context.Context, found repository.Entry) {
	if !isUnqueued(found.Record) {
		return
	}
	m.foundCount++
	if found.Lapsed() && checkFormat(found.Record) == nil {
		m.pending = append(m.pending, found)
	}
	if len(m.pending) == listBatchSize {
		m.flush(ctx)
	}
}

func (m *queueMover) flush(ctx context.Context) {
	if len(m.pending) > 0 {
		m.tryWrite(ctx, m.movePending)
	}
	m.pending = nil
}

func (m *queueMover) tryWrite(ctx context.Context, write func(context.Context) error) {
	if m.failed || m.engine.InTx() {
		return
	}
	writeCtx, cancel := context.WithTimeout(ctx, upkeepTimeout)
	defer cancel()
	err := write(writeCtx)
	m.failed = err != nil
	if m.failed && ctx.Err() == nil {
		m.engine.Log(ctx, slog.LevelWarn, "idempotency: could not index the running keys, so listing them reads the whole table", "error", err)
	}
}

// movePending keeps each record's owner, so a call that was only paused can still complete it.
func (m *queueMover) movePending(ctx context.Context) error {
	entries, err := m.engine.rereadAll(ctx, m.pending)
	if err != nil {
		return err
	}
	var changes []repository.Change
	for _, found := range entries {
		if found.Lapsed() && isUnqueued(found.Record) && checkFormat(found.Record) == nil {
			next := *found.Record
			next.Stamp(model.Timing{Lease: time.Duration(found.LeaseUntil-found.Now) * time.Microsecond, Queue: model.KeyQueue})
			changes = append(changes, replaceFound(found, &next))
		}
	}
	if _, err := m.engine.swapAll(ctx, changes...); err != nil {
		return err
	}
	// A swap that keeps the owner and the state does not tell whether it was applied.
	entries, err = m.engine.rereadAll(ctx, m.pending)
	for _, found := range entries {
		if !isUnqueued(found.Record) {
			m.movedCount++
		}
	}
	return err
}

// updateMarker records a full scan of the whole table. marker is what was stored before it.
func (m *queueMover) updateMarker(ctx context.Context, marker repository.Entry, scanDuration time.Duration) {
	isComplete := m.movedCount == m.foundCount
	if marker.Record == nil && (!isComplete || scanDuration < slowScanDuration || !m.engine.isTableLarge(ctx)) {
		return
	}
	timing := model.Timing{Queue: model.InternalQueue}
	if marker.Record != nil && m.foundCount == 0 {
		timing.Lease = time.Duration(marker.LeaseUntil-marker.Now) * time.Microsecond
	}
	if isComplete {
		timing.Due = min(max(-timing.Lease, minRescanInterval), maxRescanInterval)
	}
	next := &model.Record{ID: markerID, Owner: model.NewToken(), Attempt: 1}
	markDone(next, model.NoOutcome, timing) // Earlier releases would list a running one as abandoned.
	m.tryWrite(ctx, func(ctx context.Context) (err error) {
		if marker.Record == nil {
			_, err = m.engine.put(ctx, next)
		} else {
			_, err = m.engine.swap(ctx, replaceFound(marker, next))
		}
		return err
	})
}

func (e *Engine) isTableLarge(ctx context.Context) bool {
	recordCount := 0
	for _, err := range e.Repository().Scan(ctx, repository.All) {
		recordCount++
		if err != nil || recordCount == largeTableSize {
			return err == nil
		}
	}
	return false
}
