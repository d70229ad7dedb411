package engine

import (
	"context"
	"iter"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// isRedacted reports whether Redact has erased r. Any other record of a call with a result has
// a payload hash.
func isRedacted(r *model.Record) bool { return r.Outcome == model.NotStored && len(r.PayloadHash) == 0 }

// Redact erases the key, scope, payload hash and value of records that Scan found, and keeps
// their keys taken. It counts those that it erased. It leaves a record that is running or
// abandoned, has a later format, or has changed since it was found.
func (e *Engine) Redact(ctx context.Context, records iter.Seq[repository.Entry]) (redactedCount int64, err error) {
	var changes []repository.Change
	var tombstones []*model.Record
	for found := range records {
		blank := model.Record{ID: found.ID, Owner: model.NewToken(), Attempt: found.Attempt}
		switch status := e.Classify(found); {
		case status == model.StatusExpired: // Swap does not change an expired record.
			tombstones = append(tombstones, toReleased(blank))
		case status == model.StatusReleased:
			blank.Owner = found.Owner
			changes = append(changes, replaceFound(found, toReleased(blank)))
		case status == model.StatusDone && checkFormat(found.Record) == nil:
			changes = append(changes, replaceFound(found, toDone(blank, model.NotStored, remainingTTL(found))))
		}
	}
	swapped, err := e.swapAll(ctx, changes...)
	for i, stored := range swapped {
		if stored.Is(changes[i].Next) {
			redactedCount++
		}
	}
	if err != nil {
		return redactedCount, wrapError("redact", err)
	}
	written, _, err := e.putAll(ctx, tombstones...)
	for i, stored := range written {
		if stored.Is(tombstones[i]) {
			redactedCount++
		}
	}
	return redactedCount, wrapError("redact", err)
}
