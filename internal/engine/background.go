package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/retry"
	"github.com/idempotency/idempotency/repository"
)

const (
	// completionTimeout is how long a caller waits for fn's completion to be written.
	completionTimeout = 5 * time.Second
	// releaseTimeout is how long a caller that has failed waits for its keys to be released.
	releaseTimeout = 100 * time.Millisecond
	// unclassifiedTimeout is how long a write is retried while it fails with errors that are
	// known neither to be transient nor to be permanent.
	unclassifiedTimeout = 15 * time.Minute

	// maxPendingSize is the size in bytes of background writes past which reservations are
	// rejected. Each write counts as its values, plus writeOverhead for its goroutine and
	// recordOverhead for each record of a list.
	maxPendingSize = 64 << 20
	writeOverhead  = 8 << 10
	recordOverhead = 256
)

// errWritePending means that a write has not succeeded yet, and is being retried.
var errWritePending = errors.New("the write continues in the background")

// writeFunc is one attempt at a write. It may be called again after any failure.
type writeFunc func(context.Context) error

// backgroundWrites counts the writes that outlive their first attempt.
type backgroundWrites struct {
	size atomic.Int64

	mu      sync.Mutex
	count   int
	drained chan struct{} // It is closed when count returns to zero.
	// droppedCount counts the completions that were given up since the last Drain, and
	// droppedErr is the error of the last one.
	droppedCount int
	droppedErr   error
}

func (b *backgroundWrites) add(size int) (remove func()) {
	b.size.Add(int64(size))
	b.mu.Lock()
	defer b.mu.Unlock()
	b.count++
	if b.count == 1 {
		b.drained = make(chan struct{})
	}
	return func() {
		b.size.Add(-int64(size))
		b.mu.Lock()
		defer b.mu.Unlock()
		b.count--
		if b.count == 0 {
			close(b.drained)
		}
	}
}

func (b *backgroundWrites) countDropped(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.droppedCount, b.droppedErr = b.droppedCount+1, err
}

func (b *backgroundWrites) checkCapacity() error {
	if b.size.Load() > maxPendingSize {
		return fmt.Errorf("%w: over %d MiB of earlier results and releases are still waiting to be written",
			repository.ErrUnavailable, maxPendingSize>>20)
	}
	return nil
}

// Drain waits until no write is left in the background. It returns an error if a completion
// has been dropped since the last call.
func (s *shared) Drain(ctx context.Context) error {
	b := &s.background
	b.mu.Lock()
	count, drained := b.count, b.drained
	b.mu.Unlock()
	if count > 0 {
		select {
		case <-drained:
		case <-ctx.Done():
			return wrapError("some results or releases are still not written", ctx.Err())
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	count, err := b.droppedCount, b.droppedErr
	b.droppedCount, b.droppedErr = 0, nil
	return wrapError(fmt.Sprintf("%d results or releases could not be written, and were dropped; the last error", count), err)
}

// writeWithRetry writes a completion, and then closes l. It calls write until that succeeds or
// proves impossible, and in the second case calls fallback, unless it is nil. If that takes
// longer than completionTimeout, it returns errWritePending and continues in the background.
func (s *shared) writeWithRetry(l *lease, size int, write, fallback writeFunc) error {
	ctx, start := context.WithoutCancel(l.ctx), time.Now()
	underLease := func(write writeFunc) writeFunc {
		return func(ctx context.Context) error {
			l.watch(ctx)
			return write(ctx)
		}
	}
	if runWithTimeout(ctx, completionTimeout, underLease(write)) == nil {
		l.close()
		return nil
	}
	return s.runInBackground(size, completionTimeout-time.Since(start), func() error {
		defer l.close()
		err := retryWrite(ctx, unclassifiedTimeout, underLease(write))
		if err == nil {
			return nil
		}
		s.background.countDropped(err)
		s.Log(ctx, slog.LevelError, "idempotency: a result or a release cannot be written, and is dropped, so retries get ErrNoResult or ErrAbandoned", "error", err)
		if fallback == nil {
			return err
		}
		return retryWrite(ctx, retry.DefaultTimeout, underLease(fallback))
	})
}

// writeAsync undoes the writes of a call that has failed with cause. It waits only for
// releaseTimeout, and then continues in the background.
func (s *shared) writeAsync(ctx context.Context, size int, cause error, write writeFunc) {
	timeout := unclassifiedTimeout
	if ctx.Err() == nil && !isTransient(cause) {
		// This is probably a missing table or privilege, which every call meets.
		timeout = retry.DefaultTimeout
	}
	ctx = context.WithoutCancel(ctx)
	_ = s.runInBackground(size, releaseTimeout, func() error { // A failure is logged.
		err := retryWrite(ctx, timeout, write)
		if err != nil {
			s.Log(ctx, slog.LevelError, "idempotency: could not release the key of a failed call, so the key may stay taken", "error", err)
		}
		return err
	})
}

// runInBackground calls task on a goroutine that Drain waits for. It returns task's error, or
// errWritePending after timeout.
func (s *shared) runInBackground(size int, timeout time.Duration, task func() error) error {
	remove := s.background.add(writeOverhead + size)
	result := make(chan error, 1)
	go func() {
		defer remove()
		result <- task()
	}()
	select {
	case err := <-result:
		return err
	case <-time.After(timeout):
		return errWritePending
	}
}

// retryWrite calls write, with backoff, until it succeeds or is proved impossible, or has
// returned only unclassified errors for unclassifiedFor.
func retryWrite(ctx context.Context, unclassifiedFor time.Duration, write writeFunc) error {
	lastTransient := time.Now()
	shouldRetry := func(err error) bool {
		if errors.Is(err, repository.ErrInvalidRecord) || errors.Is(err, repository.ErrClosed) {
			return false
		}
		if isTransient(err) {
			lastTransient = time.Now()
		}
		return time.Since(lastTransient) < unclassifiedFor
	}
	timeout := completionTimeout
	return retry.Do(ctx, retry.NoTimeout, shouldRetry, func() error {
		start := time.Now()
		err := runWithTimeout(ctx, timeout, write)
		if time.Since(start) >= timeout {
			timeout = addSaturating(timeout, timeout) // A slow link needs longer, and a dead one needs a new attempt.
		}
		return err
	})
}

// isTransient reports whether err is known to pass with time. Nothing is known of a cipher's error.
func isTransient(err error) bool {
	return (isUnavailable(err) || isLocked(err)) && !errors.Is(err, errEncrypt)
}

// runWithTimeout calls fn with a timeout, whose expiry gives ErrUnavailable. It turns a panic
// into an error, because fn may call a cipher or a decorator on a goroutine of the store.
func runWithTimeout(ctx context.Context, timeout time.Duration, fn func(context.Context) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
		}
	}()
	err = fn(ctx)
	// A socket can notice a deadline a moment before the context does.
	if deadline, _ := ctx.Deadline(); err != nil && !isUnavailable(err) && !time.Now().Before(deadline) {
		return fmt.Errorf("%w: %w", repository.ErrUnavailable, err)
	}
	return err
}
