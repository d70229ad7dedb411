package idempotency

import (
	"errors"
	"fmt"
	"slices"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/repository"
)

// These errors are for errors.Is. Each speaks of the call that returned it: an error that
// the work returns never matches them, even if it came from another call on a store.
var (
	// ErrInvalidKey means that a key or a scope breaks the rules of CheckKey.
	ErrInvalidKey = errors.New("idempotency: invalid key")
	// ErrInvalidPayload means that Request.Payload cannot be hashed, so no retry can succeed.
	ErrInvalidPayload = errors.New("idempotency: the payload cannot be hashed")
	// ErrConflict means that the key was used before, and its work has ended.
	ErrConflict = errors.New("idempotency: the key was already used")
	// ErrInProgress means that the key's work has not ended yet.
	ErrInProgress = errors.New("idempotency: the key's work is still running")
	// ErrWaiting means that a flow is suspended in Await. It is also ErrInProgress.
	ErrWaiting = fmt.Errorf("%w: the flow is waiting for a step's outcome", ErrInProgress)
	// ErrMismatch means that the key was used with another payload.
	ErrMismatch = errors.New("idempotency: the key was used with another payload, and that request may have taken effect " +
		"(a payload also differs if a field was added to it, a time is in another zone, or it was compressed anew)")
	// ErrAbandoned means that the key's work began, and nobody knows how it ended.
	ErrAbandoned = errors.New("idempotency: the key's work was abandoned, and may or may not have happened")
	// ErrNoResult means that the key's work has run, and there is no result to replay. It is
	// also ErrConflict.
	ErrNoResult = fmt.Errorf("%w, and has no stored result", ErrConflict)
	// ErrNotFound means that the key has no live record.
	ErrNotFound = errors.New("idempotency: the key has no record")
	// ErrLeaseLost means that another call may have taken the key while the work ran.
	ErrLeaseLost = engine.ErrLeaseLost
	// ErrResultTooLarge means that a value is larger than Options.MaxResult.
	ErrResultTooLarge = errors.New("the result is too large")
	// ErrUnavailable means that the store cannot serve the call now. Retry with the same key.
	ErrUnavailable = repository.ErrUnavailable
)

// ErrTxAborted means that the database has ended the caller's transaction, which must be
// started again. The work's own error may match it too, since they share the transaction.
var ErrTxAborted = repository.ErrTxAborted

// ErrAwaitTimeout is the Final error of an Await whose timeout has passed.
var ErrAwaitTimeout = errors.New("idempotency: the awaited step timed out")

// namedError is a sentinel error with its identifier.
type namedError struct {
	name string
	err  error
}

// callErrors are the errors that describe only the call that returned them. Each comes before
// any that it wraps.
var callErrors = []namedError{
	{"ErrInvalidKey", ErrInvalidKey},
	{"ErrInvalidPayload", ErrInvalidPayload},
	{"ErrNoResult", ErrNoResult},
	{"ErrConflict", ErrConflict},
	{"ErrWaiting", ErrWaiting},
	{"ErrInProgress", ErrInProgress},
	{"ErrMismatch", ErrMismatch},
	{"ErrAbandoned", ErrAbandoned},
	{"ErrNotFound", ErrNotFound},
	{"ErrLeaseLost", ErrLeaseLost},
	{"ErrResultTooLarge", ErrResultTooLarge},
	{"ErrUnavailable", ErrUnavailable},
}

func isCallError(target error) bool {
	return slices.ContainsFunc(callErrors, func(e namedError) bool { return e.err == target }) //nolint:errorlint // target is a sentinel.
}

// findCallError returns the name of the first of callErrors that err matches, or "".
func findCallError(err error) string {
	for _, e := range callErrors {
		if errors.Is(err, e.err) {
			return e.name
		}
	}
	return ""
}

// nameErrorType returns CallReport.ErrorType for err.
func nameErrorType(err error) string {
	if name := findCallError(err); name != "" || err == nil {
		return name
	}
	if errors.Is(err, ErrTxAborted) {
		return "ErrTxAborted"
	}
	for {
		if isolated, ok := err.(isolatedError); ok { //nolint:errorlint // It walks the chain itself.
			err = isolated.err
		}
		causes := unwrapAll(err)
		if len(causes) == 0 {
			return fmt.Sprintf("%T", err)
		}
		err = causes[0]
	}
}

// KeyError is an answer about one key, such as ErrConflict.
type KeyError struct {
	Key string
	Err error
}

func (e *KeyError) Error() string { return fmt.Sprintf("%v: %q", e.Err, e.Key) }
func (e *KeyError) Unwrap() error { return e.Err }

// describeStatus returns the outcome and the error of a call that another call's record has
// kept from its key.
func describeStatus(status Status) (Outcome, error) {
	switch status {
	case StatusDone:
		return OutcomeConflict, ErrConflict
	case StatusWaiting:
		return OutcomeWaiting, ErrWaiting
	case StatusRunning:
		return OutcomeInProgress, ErrInProgress
	case StatusAbandoned:
		return OutcomeAbandoned, ErrAbandoned
	default:
		return OutcomeExpired, ErrNotFound
	}
}

// newKeyError returns the error for a call that found key with this status.
func newKeyError(key string, status Status) error {
	_, err := describeStatus(status)
	return &KeyError{Key: key, Err: err}
}

// checkApplied returns the error for a conditional write on key, or nil if it was applied.
func checkApplied(key string, result engine.WriteResult, err error) error {
	if err != nil || result.Applied {
		return err
	}
	return newKeyError(key, result.Status)
}
