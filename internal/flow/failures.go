package flow

import (
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
)

// logInterval is the least time between two log lines about one flow name.
const logInterval = time.Minute

// failureLog counts the failures of one flow name, and logs them as one line.
type failureLog struct {
	engine   *engine.Engine
	flowName string

	mu       sync.Mutex
	pending  failureCounts
	loggedAt time.Time
}

type failureCounts struct {
	interrupted, abandoned, panicked, storeErrors int
	// lastError is the text of the last panic or store error. A flow's own error is only in its record.
	lastError string
}

func (l *failureLog) update(change func(*failureCounts)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change(&l.pending)
}

func (l *failureLog) addInterrupted() { l.update(func(c *failureCounts) { c.interrupted++ }) }
func (l *failureLog) addAbandoned()   { l.update(func(c *failureCounts) { c.abandoned++ }) }

func (l *failureLog) addError(err error) {
	text := engine.DescribeError(err)
	l.update(func(c *failureCounts) { c.storeErrors, c.lastError = c.storeErrors+1, text })
}

// catchPanic stops and counts a panic. It must be deferred directly.
func (l *failureLog) catchPanic() {
	if p := recover(); p != nil {
		text := fmt.Sprintf("panic: %v\n%s", p, debug.Stack())
		l.update(func(c *failureCounts) { c.panicked, c.lastError = c.panicked+1, text })
	}
}

// flush logs the pending counts, unless the last line is less than minInterval old.
func (l *failureLog) flush(ctx context.Context, minInterval time.Duration) {
	l.mu.Lock()
	counts := l.pending
	isDue := counts != failureCounts{} && time.Since(l.loggedAt) >= minInterval
	if isDue {
		l.pending, l.loggedAt = failureCounts{}, time.Now()
	}
	l.mu.Unlock()
	if !isDue {
		return
	}
	level := slog.LevelWarn
	if counts.abandoned+counts.panicked+counts.storeErrors > 0 {
		level = slog.LevelError
	}
	args := []any{
		"flow", l.flowName, "interrupted", counts.interrupted, "panicked", counts.panicked,
		"abandoned", counts.abandoned, "store_errors", counts.storeErrors,
	}
	if counts.lastError != "" {
		args = append(args, "last_error", counts.lastError)
	}
	l.engine.Log(ctx, level, "idempotency: Recover could not finish some flows; their records have the causes, "+
		"and they are retried unless they are abandoned", args...)
}
