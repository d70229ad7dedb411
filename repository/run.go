package repository

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/retry"
	"github.com/idempotency/idempotency/internal/sqlconn"
)

// read calls fn, which only reads, in the transaction or else on the pool.
func (g *GORM) read(ctx context.Context, fn func(sqlconn.Conn) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if g.tx != nil {
		return g.tx.Run(ctx, g.handle.Logger, fn)
	}
	return g.runWithRetry(ctx, func() error { return g.db.Read(ctx, fn) })
}

// write runs the statement that render returns, in the transaction or else on the pool. It calls
// render for each attempt. wroteAll means that the result proves every record to be written.
func (g *GORM) write(ctx context.Context, render func(dialect.Session) dialect.Statement) (wroteAll bool, err error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	var s dialect.Statement
	var result sql.Result
	if g.tx != nil {
		err = g.tx.Run(ctx, g.handle.Logger, func(conn sqlconn.Conn) (err error) {
			s = render(conn.Session)
			result, err = conn.Exec(ctx, s)
			return err
		})
	} else {
		err = g.runWithRetry(ctx, func() (err error) {
			s = render(g.db.WriteSession())
			result, err = g.db.Write(ctx, s)
			return err
		})
	}
	if err != nil {
		return false, err
	}
	return s.WroteAll(result), nil
}

// runWithRetry calls fn again for a short time while its error is transient. It translates the
// last error into those of the Repository contract.
func (s *shared) runWithRetry(ctx context.Context, fn func() error) error {
	err := retry.Do(ctx, retry.DefaultTimeout, func(err error) bool {
		failure := s.db.Classify(err)
		return failure == dialect.Rejected || failure.NeedsNewConnection()
	}, fn)
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return retry.JoinContextError(ctx, err)
	}
	switch failure := s.db.Classify(err); {
	case sqlconn.IsPoolClosed(err):
		return fmt.Errorf("%w: %w", ErrClosed, err)
	case failure.NeedsNewConnection():
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	case failure == dialect.Locked, failure == dialect.Rejected: // Repeated deadlocks count as a lock wait.
		return fmt.Errorf("%w: %w", ErrLocked, err)
	default:
		return err
	}
}

// runWithLockRetry calls fn again while it returns ErrLocked, until ctx ends. It is for
// statements that serve a single caller, whose wait delays no other.
func runWithLockRetry(ctx context.Context, fn func() error) error {
	err := retry.Do(ctx, retry.NoTimeout, func(err error) bool { return errors.Is(err, ErrLocked) }, fn)
	if errors.Is(err, ErrLocked) {
		return retry.JoinContextError(ctx, err)
	}
	return err
}
