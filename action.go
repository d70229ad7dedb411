package idempotency

import (
	"errors"
	"fmt"
)

// Action is what a queue consumer should do with a message.
type Action int

// The actions.
const (
	// Ack means that the message has been processed, now or before.
	Ack Action = iota
	// Redeliver means that the message should be retried after a backoff.
	Redeliver
	// DeadLetter means that no retry can succeed, and a person has to look at the message.
	DeadLetter
)

// String returns the action's name.
func (a Action) String() string {
	switch a {
	case Ack:
		return "Ack"
	case Redeliver:
		return "Redeliver"
	case DeadLetter:
		return "DeadLetter"
	}
	return fmt.Sprintf("Action(%d)", int(a))
}

// ActionFor says what a consumer should do with a message for which a call returned err.
// That is Ack for nil, ErrConflict and a Final error that the store has committed; DeadLetter
// for ErrAbandoned, ErrMismatch, ErrInvalidKey and ErrInvalidPayload; and Redeliver for any
// other error. A Final error that a WithTx store has just written is not committed yet.
func ActionFor(err error) Action {
	if err == nil {
		return Ack
	}
	switch final := classifyError(err).final; {
	case final != nil && final.committed, errors.Is(err, ErrConflict):
		return Ack
	case errors.Is(err, ErrAbandoned), errors.Is(err, ErrMismatch), errors.Is(err, ErrInvalidKey), errors.Is(err, ErrInvalidPayload):
		return DeadLetter
	}
	return Redeliver
}
