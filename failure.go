package idempotency

import (
	"errors"
	"slices"
)

// Retryable marks fn's error as proof that nothing happened, such as a refused
// connection or a failed validation. Do then frees the key, and a retry runs.
//
// Like Final and Unknown, it returns nil for nil. If an error has several marks, the
// outermost counts. Of joined errors, the least certain counts.
func Retryable(err error) error { return markError(err, retryable) }

// Final marks fn's error as its lasting answer, such as a declined card. The error
// is stored, and a retry gets it again.
func Final(err error) error {
	if err == nil {
		return nil
	}
	return &FinalError{Message: err.Error(), cause: err}
}

// Unknown marks fn's error as leaving the outcome open. Do then abandons the key, as
// it does for an error with no mark, but without logging a warning.
func Unknown(err error) error { return markError(err, unknown) }

// certainty is what an error says about fn's effect, from the most certain to the least.
type certainty int

const (
	retryable certainty = iota
	final
	unknown
	unmarked
)

type markedError struct {
	error
	certainty certainty
}

func (m *markedError) Unwrap() error { return m.error }

func markError(err error, c certainty) error {
	if err == nil {
		return nil
	}
	return &markedError{err, c}
}

// classification is the mark that counts in an error.
type classification struct {
	certainty certainty
	final     *FinalError // It is set if the certainty is final.
}

//nolint:errorlint // it walks the tree itself, to find the outermost mark
func classifyError(err error) classification {
	switch e := err.(type) {
	case *FinalError:
		return classification{final, e}
	case *markedError:
		return classification{certainty: e.certainty}
	}
	causes := unwrapAll(err)
	if len(causes) == 0 {
		return classification{certainty: unmarked}
	}
	v := classifyError(causes[0])
	for _, cause := range causes[1:] {
		if other := classifyError(cause); other.certainty > v.certainty {
			v = other
		}
	}
	return v
}

// unwrapAll returns the errors that err wraps directly.
//
//nolint:errorlint // errors.As would look further down
func unwrapAll(err error) []error {
	var causes []error
	switch e := err.(type) {
	case interface{ Unwrap() error }:
		causes = []error{e.Unwrap()}
	case interface{ Unwrap() []error }:
		causes = slices.Clone(e.Unwrap())
	}
	return slices.DeleteFunc(causes, func(cause error) bool { return cause == nil })
}

// isolatedError is fn's error as its caller gets it. It hides what would be misread as
// the answer of that call or, if the caller is itself the fn of another call, as a mark.
// Everything else still works with errors.Is and errors.As.
type isolatedError struct{ err error }

func (e isolatedError) Error() string { return e.err.Error() }

func (e isolatedError) Is(target error) bool { return !isCallError(target) && errors.Is(e.err, target) }

func (e isolatedError) As(target any) bool {
	switch target.(type) {
	case **KeyError, **FinalError:
		return false
	}
	return errors.As(e.err, target)
}

// isolateError returns fn's error for its caller, unchanged unless it has something to hide.
func isolateError(err error) error {
	if err == nil {
		return nil
	}
	if classifyError(err).certainty == retryable || findCallError(err) != "" {
		return isolatedError{err}
	}
	return err
}

// isolateUnstoredError is isolateError for an error that was not stored. It also hides a FinalError
// inside it, which the caller would take for the key's lasting answer.
func isolateUnstoredError(err error) error {
	if _, ok := errors.AsType[*FinalError](err); ok {
		return isolatedError{err}
	}
	return isolateError(err)
}

// abortedError is fn's error from a transaction that the database had already aborted.
type abortedError struct{ error }

func (e abortedError) Unwrap() []error { return []error{e.error, ErrTxAborted} }
