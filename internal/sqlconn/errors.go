package sqlconn

import (
	"database/sql"
	"errors"
	"strings"

	"github.com/idempotency/idempotency/dialect"
)

// ConnectError is a failure to obtain a connection. It is transient whatever its code: a
// server that is starting, failing over or rotating passwords rejects a login with the same
// codes as a wrong configuration.
type ConnectError struct{ cause error }

// NewConnectError marks cause as a failure to obtain a connection.
func NewConnectError(cause error) error { return &ConnectError{cause} }

func (e *ConnectError) Error() string { return e.cause.Error() }
func (e *ConnectError) Unwrap() error { return e.cause }

// PermanentError is an error that this module raises itself, and that no retry can resolve.
// A dialect would classify an error that is not the server's as a lost connection.
type PermanentError struct{ cause error }

// NewPermanentError marks cause as permanent.
func NewPermanentError(cause error) error { return &PermanentError{cause} }

func (e *PermanentError) Error() string { return e.cause.Error() }
func (e *PermanentError) Unwrap() error { return e.cause }

// Classify returns the meaning of an error from a statement or from Connect.
func (d *DB) Classify(err error) dialect.Failure {
	if FromPackageSQL(err) && !errors.Is(err, sql.ErrConnDone) {
		return dialect.Permanent // The pool is closed, the transaction has ended, or a value is unreadable.
	}
	if errors.As(err, new(*PermanentError)) {
		return dialect.Permanent
	}
	if errors.As(err, new(*ConnectError)) {
		return dialect.Disconnected
	}
	return d.Dialect.Classify(err)
}

// IsPoolClosed reports whether err means that the application has closed the pool.
func IsPoolClosed(err error) bool {
	return FromPackageSQL(err) && strings.HasSuffix(err.Error(), "sql: database is closed")
}

// FromPackageSQL reports whether err comes from database/sql itself, and not from a driver
// or a server. Most such errors are not exported, so only their text identifies them.
func FromPackageSQL(err error) bool {
	for ; err != nil; err = errors.Unwrap(err) {
		if strings.HasPrefix(err.Error(), "sql: ") {
			return true
		}
	}
	return false
}
