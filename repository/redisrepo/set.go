package redisrepo

import (
	"context"
	"errors"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// A reservation seldom needs a script, which costs the server several times as much as SET.
//
//   - SET NX takes a new key.
//   - SET NX GET also returns the record that is in the way, which answers a replay. Its
//     reply to a new key is an error in go-redis, and slower, so it is used only after a duplicate.
//
// Whatever these leave unanswered goes on to the script.
//
// SET IFEQ must not replace the script that stores a result. While Redis 8.8 resizes its
// table of keys, that command can reply OK and leave the old value in place.

// plainSet is a SET that may do an operation's work.
type plainSet struct {
	cmd redis.Cmder // It is nil if there is none, or once it has been sent.
	now int64       // This is the host's time when it was built.
}

// newSet returns the SET that can write op's record, if there is one. now is this host's time.
func (r *Repository) newSet(ctx context.Context, op *operation, now int64) plainSet {
	// Redis's clock is not needed if the key's own expiry measures the record's times, or if the
	// record has no lease to measure.
	needsClock := op.record.State == model.Running && !isKeyQueued(op.record)
	switch {
	case r.clock != nil || needsClock || !op.record.Reserves():
		return plainSet{}
	case !r.metDuplicate.Load():
		return plainSet{redis.NewBoolCmd(ctx, op.setCommand(now)...), now}
	case r.hasSetGet.Load() && r.replicas == 0: // WAIT does not cover a record that was only read.
		// Duplicates tend to come together, and after SET NX each would need a second round trip.
		return plainSet{redis.NewStringCmd(ctx, append(op.setCommand(now), "get")...), now}
	default:
		return plainSet{}
	}
}

// setCommand returns the SET NX that stores op's record at this host's time now.
func (op *operation) setCommand(now int64) []any {
	stored := toStored(op.record, now)
	args := append(make([]any, 0, 7), "set", op.key, appendRecord(nil, &stored), "nx")
	if px := computePX(&stored); px > 0 {
		args = append(args, "px", px)
	}
	return args
}

// readSetReply answers op if the reply to its SET is enough for that. A failure to write is
// not, because after a resend the caller's own value is in the way.
func (op *operation) readSetReply(cmd redis.Cmder) {
	switch cmd := cmd.(type) {
	case *redis.BoolCmd:
		if cmd.Val() {
			op.answerWritten()
		}
	case *redis.StringCmd:
		if errors.Is(cmd.Err(), redis.Nil) {
			op.answerWritten()
			return
		}
		// The script decides about a lease, and about a record that looks expired from this host.
		if found, err := decode(op.id, []byte(cmd.Val())); err == nil && found.State == model.Done && op.set.now <= found.ExpiresAt {
			op.answer(repository.Entry{Record: found, Now: op.set.now})
		}
	}
}
