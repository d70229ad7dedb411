package engine

import (
	"context"
	"slices"
	"time"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// chunkSize is how many records of a long list are queued at a time, so that other callers'
// records are sent in between.
const chunkSize = 4096

// WriteResult is the result of a conditional write with no fn to follow.
type WriteResult struct {
	Applied bool
	// Status is that of the record which kept the write from being applied.
	Status model.Status
}

// Reserve takes the keys of records for ttl. The IDs are distinct. After an error none of the
// keys stays taken.
func (e *Engine) Reserve(ctx context.Context, ttl time.Duration, records ...*model.Record) ([]WriteResult, error) {
	for _, r := range records {
		markDone(r, model.NoOutcome, model.Timing{TTL: ttl})
	}
	entries, err := e.reserveRecords(ctx, records...)
	if err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil && e.tx == nil {
		// The caller's next step would fail at once, and its keys would stay taken.
		if acquired := selectAcquired(entries, records); len(acquired) > 0 {
			e.releaseReservations(ctx, acquired, err)
			return nil, wrapError("reserve", err)
		}
	}
	results := make([]WriteResult, len(entries))
	for i, stored := range entries {
		results[i] = e.buildReservationResult(stored, records[i])
	}
	return results, nil
}

// isAcquired reports whether the reservation r was written, even if Free has come since.
func isAcquired(stored repository.Entry, r *model.Record) bool { return stored.Owner == r.Owner }

func (s *shared) buildReservationResult(stored repository.Entry, r *model.Record) WriteResult {
	if isAcquired(stored, r) {
		return WriteResult{Applied: true}
	}
	return WriteResult{Status: s.Classify(stored)}
}

// Import takes the keys of records as if at the Unix times in their CreatedAt. A key whose
// ttl has passed since then is not written, and gets StatusExpired.
func (e *Engine) Import(ctx context.Context, ttl time.Duration, records []*model.Record) ([]WriteResult, error) {
	now, err := e.Repository().Now(ctx)
	if err != nil {
		return nil, wrapError("import", err)
	}
	results := make([]WriteResult, len(records))
	var live []*model.Record
	for i, r := range records {
		timing := model.Timing{Age: time.UnixMicro(now).Sub(time.UnixMicro(r.CreatedAt)), TTL: ttl}
		switch {
		case ttl == model.Forever:
		case timing.Age >= ttl:
			results[i].Status = model.StatusExpired
			continue
		case timing.Age < 0:
			timing.TTL = addSaturating(ttl, -max(timing.Age, -model.Forever))
		default:
			timing.TTL -= timing.Age
		}
		markDone(r, model.NoOutcome, timing)
		live = append(live, r)
	}
	entries, _, err := e.putAll(ctx, live...)
	if err != nil {
		return nil, wrapError("import", err)
	}
	for i, r := range records {
		if results[i].Status != model.StatusExpired {
			results[i], entries = e.buildReservationResult(entries[0], r), entries[1:]
		}
	}
	return results, nil
}

// reserveRecords writes records that take keys. After an error it releases them, because no
// call would run for them.
func (e *Engine) reserveRecords(ctx context.Context, records ...*model.Record) (entries []repository.Entry, err error) {
	e.countWrites(len(records))
	if e.tx != nil {
		entries, _, err = e.putAll(ctx, records...)
		return entries, wrapError("reserve", err)
	}
	if HoldsKey(ctx) && slices.ContainsFunc(records, func(r *model.Record) bool { return e.isLockedByCaller(ctx, r.ID) }) {
		return nil, ErrLockedByCaller
	}
	for chunk := range slices.Chunk(records, chunkSize) {
		var written []repository.Entry
		var inDoubt []*model.Record
		err = e.background.checkCapacity()
		if err == nil {
			written, inDoubt, err = e.putAll(ctx, chunk...)
		}
		if len(records) == 1 && isUnavailable(err) {
			if found, ok := e.findDone(ctx, records[0]); ok {
				return []repository.Entry{found}, nil
			}
		}
		if err != nil {
			e.releaseReservations(ctx, append(selectAcquired(entries, records), inDoubt...), err)
			return nil, wrapError("reserve", err)
		}
		if entries == nil {
			entries = written
		} else {
			entries = append(entries, written...)
		}
	}
	return entries, nil
}

// findDone reads the record with which another call has completed r's key, if there is one. A
// server that is full or read-only can then still answer duplicates.
func (e *Engine) findDone(ctx context.Context, r *model.Record) (repository.Entry, bool) {
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
	defer cancel()
	found, err := e.Get(ctx, r.ID)
	return found, err == nil && e.Classify(found) == model.StatusDone && !isAcquired(found, r)
}

// releaseReservations releases records by their tokens, whether or not they were written,
// after their call has failed with cause.
func (e *Engine) releaseReservations(ctx context.Context, records []*model.Record, cause error) {
	if len(records) == 0 {
		return
	}
	e.writeAsync(ctx, len(records)*recordOverhead, cause, func(ctx context.Context) error {
		for len(records) > 0 {
			tombstones := make([]*model.Record, min(len(records), chunkSize))
			for i := range tombstones {
				tombstones[i] = toReleased(*records[i])
			}
			if _, _, err := e.putAll(ctx, tombstones...); err != nil {
				return err
			}
			records = records[len(tombstones):]
		}
		return nil
	})
}

func selectAcquired(entries []repository.Entry, records []*model.Record) (acquired []*model.Record) {
	for i, stored := range entries {
		if isAcquired(stored, records[i]) {
			acquired = append(acquired, records[i])
		}
	}
	return acquired
}
