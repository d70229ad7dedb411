package model

import (
	"cmp"
	"hash/fnv"
	"math"
	"time"
)

// Forever is the duration that stands for no limit.
const Forever time.Duration = math.MaxInt64

// Queue is a range of expiries that lies too far in the future ever to be reached. A record
// in a queue has the start of that range plus its due time as its expiry. So the index on
// the expiry finds a queue's records in order of due time, whatever the size of the table.
type Queue int64

// The queues. Those between KeyQueue and InternalQueue belong to flows; see FlowQueue.
const (
	// NoQueue means that the expiry is a Unix time, Never or Unfinished.
	NoQueue Queue = 0
	// KeyQueue holds the running and abandoned keys of Do.
	KeyQueue Queue = 1
	// InternalQueue holds records that the store keeps for itself, and that are not keys.
	InternalQueue Queue = 510
)

const (
	queueBase  = 1 << 62
	queueWidth = 1 << 53 // This many microseconds reach from 1970 to the year 2255.

	// MaxDue is the longest Timing.Due. A record that is never due has it.
	MaxDue = 100 * 365 * 24 * time.Hour
)

// FlowQueue returns the queue of the flows with this name. Two names may share a queue.
func FlowQueue(name string) Queue {
	hash := fnv.New32a()
	hash.Write([]byte(name))
	return KeyQueue + 1 + Queue(hash.Sum32())%(InternalQueue-KeyQueue-1)
}

// Expiry returns the expiry of a record in q that is due at a Unix time in microseconds.
// Expiry(0) is the start of q.
func (q Queue) Expiry(dueAt int64) int64 { return queueBase + int64(q)*queueWidth + dueAt }

// Queue returns r's queue and the Unix time at which r is due, or NoQueue and 0.
func (r *Record) Queue() (q Queue, dueAt int64) {
	if r.ExpiresAt < KeyQueue.Expiry(0) || r.ExpiresAt >= (InternalQueue+1).Expiry(0) {
		return NoQueue, 0
	}
	return Queue((r.ExpiresAt - queueBase) / queueWidth), r.ExpiresAt % queueWidth
}

// Timing gives a record's times as durations from the moment of its write.
type Timing struct {
	// Age is how long before the write the record counts as created.
	Age time.Duration
	// Lease is how long the lease lasts. If it is negative, the lease has already expired.
	Lease time.Duration
	// TTL is how long the record lives, or Forever. It does not apply in a queue.
	TTL time.Duration
	// Queue, if it is set, is the record's queue, and Due is how long until it is due there.
	Queue Queue
	Due   time.Duration
}

// Stamp sets r's times from t and this host's clock. A repository moves them to its own
// clock when it writes r, so only the durations in t reach the stored record.
func (r *Record) Stamp(t Timing) {
	now := time.Now().UnixMicro()
	r.FirstStampedAt = cmp.Or(r.FirstStampedAt, now)
	r.StampedAt, r.CreatedAt, r.LeaseUntil = now, now-Microseconds(t.Age), now+Microseconds(t.Lease)
	switch {
	case t.Queue != NoQueue:
		r.ExpiresAt = t.Queue.Expiry(now + Microseconds(min(t.Due, MaxDue)))
	case t.TTL == Forever:
		r.ExpiresAt = Never
	default:
		r.ExpiresAt = now + Microseconds(t.TTL)
	}
}

// Offsets returns the microseconds from r's write to each of its times. The expiries Never
// and Unfinished are returned as they are.
func (r *Record) Offsets() (created, lease, expiry int64) {
	expiry = r.ExpiresAt
	if expiry < Unfinished {
		expiry -= r.StampedAt
	}
	return r.CreatedAt - r.StampedAt, r.LeaseUntil - r.StampedAt, expiry
}

// At returns r as it is stored by a write at the Unix time now, on the repository's clock.
func (r Record) At(now int64) Record {
	created, lease, expiry := r.Offsets()
	if expiry < Unfinished {
		expiry += now
	}
	r.StampedAt, r.FirstStampedAt = 0, 0
	r.CreatedAt, r.LeaseUntil, r.ExpiresAt = now+created, now+lease, expiry
	return r
}

// Microseconds converts d to the unit of a record's times. It rounds a positive d up.
func Microseconds(d time.Duration) int64 {
	if d <= 0 {
		return d.Microseconds()
	}
	return (d - 1).Microseconds() + 1
}
