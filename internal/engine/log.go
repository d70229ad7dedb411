package engine

import (
	"cmp"
	"context"
	"log/slog"
	"time"
)

const (
	// logTimeout is how long Log waits for the application's logger.
	logTimeout = 100 * time.Millisecond
	// maxPendingLogs is how many calls to that logger may be in progress. Further messages
	// are dropped once they have waited for logTimeout.
	maxPendingLogs = 16
)

// Log reports a failure that no caller sees. It calls the logger on another goroutine, so
// that a handler which panics or blocks cannot stop a renewal or a write.
func (s *shared) Log(ctx context.Context, level slog.Level, message string, args ...any) {
	timeout := time.After(logTimeout)
	select {
	case s.logSlots <- struct{}{}:
	case <-timeout:
		return
	}
	done := make(chan struct{})
	go func() {
		defer func() {
			_ = recover() // There is no logger to report it to.
			<-s.logSlots
			close(done)
		}()
		cmp.Or(s.Logger, slog.Default()).Log(ctx, level, message, args...)
	}()
	select {
	case <-done:
	case <-timeout:
	}
}
