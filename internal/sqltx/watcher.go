package sqltx

import (
	"context"
	"sync"
	"time"
)

// watcher derives a context that outlives its parent by a grace period, so that a caller who
// disconnects does not interrupt a transaction that is about to commit. It starts no goroutine
// until the parent is done.
type watcher struct {
	// ctx has the parent's values. It is cancelled at expiry, with the parent's error as its cause.
	ctx      context.Context
	cancel   context.CancelCauseFunc
	parent   context.Context
	onExpiry func()

	mu          sync.Mutex
	gracePeriod time.Duration
	graceTimer  *time.Timer
	// timeoutTimer expires ctx regardless of the parent.
	timeoutTimer *time.Timer
	stopWatching func() bool
}

// start begins to watch parent. A timeout of 0 means none. onExpiry runs on another goroutine
// after w.ctx has been cancelled, and may run more than once or concurrently with stop.
func (w *watcher) start(parent context.Context, gracePeriod, timeout time.Duration, onExpiry func()) {
	w.parent, w.gracePeriod, w.onExpiry = parent, gracePeriod, onExpiry
	w.ctx, w.cancel = context.WithCancelCause(context.WithoutCancel(parent))
	w.mu.Lock()
	defer w.mu.Unlock()
	if timeout > 0 {
		w.timeoutTimer = time.AfterFunc(timeout, func() { w.expire(context.DeadlineExceeded) })
	}
	w.stopWatching = context.AfterFunc(parent, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.restartGraceTimer()
	})
}

// setGracePeriod replaces the grace period. If the parent is already done, it counts from now.
func (w *watcher) setGracePeriod(gracePeriod time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.gracePeriod = gracePeriod
	w.restartGraceTimer()
}

// restartGraceTimer does nothing until the parent is done. The caller holds mu.
func (w *watcher) restartGraceTimer() {
	cause := w.parent.Err()
	if cause == nil || w.ctx.Err() != nil {
		return
	}
	if w.graceTimer != nil {
		w.graceTimer.Stop()
	}
	w.graceTimer = time.AfterFunc(w.gracePeriod, func() { w.expire(cause) })
}

func (w *watcher) expire(cause error) {
	w.cancel(cause)
	w.onExpiry()
}

// stop cancels w.ctx and releases the timers.
func (w *watcher) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.cancel(nil)
	w.stopWatching()
	for _, timer := range [...]*time.Timer{w.graceTimer, w.timeoutTimer} {
		if timer != nil {
			timer.Stop()
		}
	}
}

// DeriveContext returns the context for the store's statements at the end of a savepoint that
// was set under ctx. In a borrowed transaction it outlasts ctx by both periods of o.
func (t *Tx) DeriveContext(ctx context.Context, o Options) (context.Context, context.CancelFunc) {
	if !t.isBorrowed {
		return t.watcher.ctx, func() {}
	}
	w := new(watcher)
	w.start(ctx, max(o.GracePeriod, o.GracePeriod+o.CommitTimeout), 0, func() {}) // The sum may overflow.
	return w.ctx, w.stop
}
