package engine

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/idempotency/idempotency/internal/retry"
)

// TxRetrier decides whether fn runs again in a new transaction after a deadlock or a
// serialization failure.
type TxRetrier struct {
	remainingCount int
	schedule       *backoff.ExponentialBackOff
}

// NewTxRetrier returns the TxRetrier for one call under ctx.
func (e *Engine) NewTxRetrier(ctx context.Context) TxRetrier {
	if e.MaxTxRetries == 0 {
		return TxRetrier{}
	}
	if marker, ok := ctx.Value(noTxRetryKey{}).(noTxRetry); ok && marker.enclosing == CurrentCall(ctx) {
		return TxRetrier{}
	}
	return TxRetrier{remainingCount: e.MaxTxRetries, schedule: retry.NewBackoff()}
}

// WaitForRetry is called after t has been rolled back. fnErr is fn's error, and may be nil. If
// fn should run again, WaitForRetry sleeps for the backoff and reports true.
func (r *TxRetrier) WaitForRetry(t *Transaction, fnErr error) bool {
	if r.remainingCount == 0 || t.callerCtx.Err() != nil || !t.HasConflict(fnErr) {
		return false
	}
	r.remainingCount--
	select {
	case <-time.After(r.schedule.NextBackOff()):
		return true
	case <-t.callerCtx.Done():
		return false
	}
}

type noTxRetryKey struct{}

type noTxRetry struct{ enclosing *Call }

// WithoutTxRetries returns a context whose next call runs fn at most once, whatever MaxTxRetries
// is. It does not affect the calls that are nested in that one.
func WithoutTxRetries(ctx context.Context) context.Context {
	return context.WithValue(ctx, noTxRetryKey{}, noTxRetry{CurrentCall(ctx)})
}
