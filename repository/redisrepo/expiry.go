package redisrepo

import "github.com/idempotency/idempotency/model"

// A running record in model.KeyQueue is stored with a real expiry, queuedTTL after its due
// time, and with the matching PX. The key's PTTL then measures the lease on Redis's clock,
// even if a plain SET NX wrote it, and the scripts of earlier releases read it correctly.

// queuedTTL is in microseconds.
var queuedTTL = model.MaxDue.Microseconds()

// maxStampAge is how many microseconds after its stamp a record is still sent with its own times.
// The stored creation time is then known to this host, as complete.lua needs. The key's PX counts
// from the write either way.
const maxStampAge = 1_000_000

// toStored returns r as it is encoded by a write at this host's Unix time now. Its times count
// from its StampedAt.
func toStored(r *model.Record, now int64) model.Record {
	if age := now - r.StampedAt; age >= 0 && age <= maxStampAge {
		now = r.StampedAt
	}
	stored := *r
	queue, dueAt := r.Queue()
	if isKeyQueued(r) {
		stored.ExpiresAt = dueAt + queuedTTL
	}
	stored = stored.At(now)
	stored.StampedAt = now
	if queue != model.NoQueue && !isKeyQueued(r) {
		stored.ExpiresAt = r.ExpiresAt // A Lua number cannot hold it, so it stays on the writer's clock.
	}
	return stored
}

// computePX returns the TTL in milliseconds of a record from toStored, or -1 if it has none.
func computePX(stored *model.Record) int64 {
	if !hasFiniteExpiry(stored) {
		return -1
	}
	return max((stored.ExpiresAt-stored.StampedAt+999)/1000, 1)
}

// restoreQueue reverses the change of expiry that toStored made to r.
func restoreQueue(r *model.Record) {
	if r.State == model.Running && hasFiniteExpiry(r) && r.ExpiresAt-r.CreatedAt > queuedTTL/2 {
		// An earlier release may have given r any TTL, so the due time is clamped to the queue.
		r.ExpiresAt = min(model.KeyQueue.Expiry(max(r.ExpiresAt-queuedTTL, 0)), (model.KeyQueue+1).Expiry(0)-1)
	}
}

// isKeyQueued reports whether r is running and in model.KeyQueue.
func isKeyQueued(r *model.Record) bool {
	queue, _ := r.Queue()
	return queue == model.KeyQueue && r.State == model.Running
}

// hasFiniteExpiry reports whether r's expiry is a Unix time.
func hasFiniteExpiry(r *model.Record) bool { return r.ExpiresAt < model.NoQueue.Expiry(0) }
