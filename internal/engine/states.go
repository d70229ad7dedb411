package engine

import (
	"time"

	"github.com/idempotency/idempotency/model"
)

const (
	// tombstoneTTL is how long a released record is kept. It outlasts any write of its owner
	// that is still in flight.
	tombstoneTTL = 10 * time.Minute
	// expiredLease is the lease of a record that no call holds.
	expiredLease = -time.Second
)

// markRunning makes r, which has not been sent yet, a record that is held by a lease. It is
// due in queue when that lease expires.
func markRunning(r *model.Record, queue model.Queue, lease time.Duration) {
	r.State = model.Running
	r.Stamp(model.Timing{Lease: lease, Queue: queue, Due: lease, TTL: model.Forever})
}

// markDone makes r, which has not been sent yet, a done record with no value.
func markDone(r *model.Record, outcome model.Outcome, timing model.Timing) {
	r.State, r.Outcome, r.Result, r.Version = model.Done, outcome, nil, model.Format1
	r.Stamp(timing)
}

// The functions below return a copy of r in its next state.

// toSuspended returns a running record that no call holds, which is abandoned unless it is
// resumable. It has a new owner, so that a renewal that is still in flight cannot revive it.
func toSuspended(r model.Record, queue model.Queue, due time.Duration) *model.Record {
	r.Owner, r.State = model.NewToken(), model.Running
	r.Stamp(model.Timing{Lease: expiredLease, Queue: queue, Due: due})
	return &r
}

// toRestored undoes the takeover of previous by held.
func toRestored(held, previous *model.Record, queue model.Queue) *model.Record {
	restored := toSuspended(*held, queue, 0)
	restored.Attempt, restored.Version, restored.Result = previous.Attempt, previous.Version, previous.Result
	return restored
}

func toDone(r model.Record, outcome model.Outcome, ttl time.Duration) *model.Record {
	markDone(&r, outcome, model.Timing{TTL: ttl})
	return &r
}

// toCompleted is toDone with the completion's value.
func (s *shared) toCompleted(r *model.Record, c Completion, ttl time.Duration) (*model.Record, error) {
	next := toDone(*r, c.Outcome, ttl)
	if err := s.SealValue(next, Value{Data: c.Data}); err != nil {
		return nil, err
	}
	return next, nil
}

func toReleased(r model.Record) *model.Record {
	tombstone := toDone(r, model.NoOutcome, tombstoneTTL)
	tombstone.State = model.Released
	return tombstone
}

// addSaturating adds two durations that are not negative, and stops at model.Forever.
func addSaturating(a, b time.Duration) time.Duration { return a + min(b, model.Forever-a) }
