// Package retry holds the backoff with which the store retries its own statements.
package retry

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v7"
)

// DefaultTimeout is how long a transient error is usually retried before a caller sees it.
const DefaultTimeout = 1500 * time.Millisecond

// NoTimeout means that only the context limits the retries.
const NoTimeout time.Duration = 0

// NewBackoff returns delays that double from 2 ms to 200 ms, with jitter.
func NewBackoff() *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{
		InitialInterval:     2 * time.Millisecond,
		MaxInterval:         200 * time.Millisecond,
		Multiplier:          2,
		RandomizationFactor: 0.5,
	}
}

// Do calls fn until it succeeds, shouldRetry rejects its error, ctx is cancelled, or timeout has
// passed since its first failure. It returns fn's last error.
func Do(ctx context.Context, timeout time.Duration, shouldRetry func(error) bool, fn func() error) error {
	err := fn()
	if err == nil {
		return nil // The usual case allocates nothing.
	}
	isFirst := true
	_, _ = backoff.Retry(ctx, func() (struct{}, error) {
		if !isFirst {
			err = fn()
		}
		isFirst = false
		if err != nil && !shouldRetry(err) {
			return struct{}{}, backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithBackOff(NewBackoff()), backoff.WithMaxElapsedTime(timeout))
	return err
}

// JoinContextError returns err so that it also matches ctx's error, if ctx is cancelled. Not
// every driver's error does.
func JoinContextError(ctx context.Context, err error) error {
	if ctx.Err() == nil || errors.Is(err, ctx.Err()) {
		return err
	}
	return fmt.Errorf("%w: %w", err, ctx.Err())
}
