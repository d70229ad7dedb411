package outbound

import (
	"cmp"
	"context"
	"errors"
	"math"
	"strconv"
	"time"

	"github.com/cenkalti/backoff/v7"
)

// defaultMaxElapsed exceeds the default lease, so that retries outlast the in-progress
// period that follows a server's crash.
const defaultMaxElapsed = time.Minute

// Limits bound the retries of one request.
type Limits struct {
	// MaxElapsed is how long after the first failure a retry may start. 0 selects the
	// default, and a negative value means no limit.
	MaxElapsed time.Duration
	// MaxAttempts includes the first attempt. 0 or less means no limit.
	MaxAttempts int
}

// Decision is the classification of one attempt's outcome.
type Decision struct {
	ShouldRetry bool
	// MinDelay is the delay that the server requested before the retry, or 0.
	MinDelay time.Duration
}

// Retry calls attempt until it requests no retry, a limit is reached or ctx is done. It
// calls discard before it waits for a retry, to release the last attempt's outcome.
//
// Retry returns an error only if ctx prevented a retry. It does not wait for a retry that
// would start after ctx's deadline: it returns context.DeadlineExceeded at once, without
// calling discard.
func (l Limits) Retry(ctx context.Context, attempt func() Decision, discard func()) error {
	decision := attempt()
	firstFailure := time.Now()
	maxElapsed := cmp.Or(l.MaxElapsed, defaultMaxElapsed)
	deadline, hasDeadline := ctx.Deadline()
	// backoff.Retry does not fit: it can stop after its notification, which would discard the
	// outcome that the caller needs, and it resets the interval after a server's delay.
	schedule := backoff.ExponentialBackOff{
		InitialInterval: 100 * time.Millisecond, MaxInterval: 5 * time.Second, Multiplier: 2, RandomizationFactor: 0.5,
	}
	for attemptCount := 1; decision.ShouldRetry && attemptCount != l.MaxAttempts; attemptCount++ {
		delay := max(schedule.NextBackOff(), decision.MinDelay)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case hasDeadline && delay >= time.Until(deadline):
			return context.DeadlineExceeded
		case maxElapsed > 0 && delay > maxElapsed-time.Since(firstFailure):
			return nil
		}
		discard()
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(delay):
		}
		decision = attempt()
	}
	return nil
}

// ParseDelay parses text as a non-negative decimal number of units. A delay that overflows
// time.Duration saturates.
func ParseDelay(text string, unit time.Duration) (delay time.Duration, ok bool) {
	unitCount, err := strconv.ParseUint(text, 10, 63)
	if err != nil && !errors.Is(err, strconv.ErrRange) {
		return 0, false
	}
	return min(time.Duration(unitCount), math.MaxInt64/unit) * unit, true
}
