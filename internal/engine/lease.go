package engine

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/idempotency/idempotency/model"
)

// ErrLeaseLost is the cause with which fn's context is cancelled when another call may take
// its key over.
var ErrLeaseLost = errors.New("idempotency: the lease on the key was lost")

// lease holds a key while fn runs and until its completion is written.
//
// It goes by this process's monotonic clock, counted from when each write was sent. So it
// never believes in a lease that the database already sees as expired.
type lease struct {
	engine *Engine
	// allowsTakeover means that another call may run once the lease has expired.
	allowsTakeover bool
	ctx            context.Context // fn's context derives from this one.
	cancel         context.CancelCauseFunc

	mu        sync.Mutex
	record    *model.Record
	renewedAt time.Time // The last write that extended the lease was sent then.
	// watched is the context of the code that holds the key: fn's, and then that of each
	// attempt to write its completion. It was last seen uncancelled at healthyAt. Code that is
	// still running one lease later is taken to hang, and gets no more renewals.
	watched   context.Context
	healthyAt time.Time
	// renewalTimer starts the next renewal. expiryTimer is nil until the first.
	renewalTimer, expiryTimer *time.Timer
	// paused means that an update is changing the owner token, which a renewal would misread.
	paused                      bool
	hung, failing, lost, closed bool
}

// startLease begins the renewals, or returns an error if fn should not be called.
func (l *lease) startLease(ctx context.Context) error {
	l.ctx, l.cancel = context.WithCancelCause(ctx)
	if err := l.Refresh(ctx); err != nil {
		l.cancel(nil)
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watched, l.healthyAt = l.ctx, l.renewedAt
	l.renewalTimer = time.AfterFunc(l.renewalInterval()-time.Since(l.renewedAt), l.renewAndReschedule)
	return nil
}

// Refresh is called before a side effect. It renews the lease if the last write took so long
// that little of it may be left, and returns an error if the side effect should not begin.
func (l *lease) Refresh(ctx context.Context) error {
	l.mu.Lock()
	stale := time.Since(l.renewedAt) > l.renewalInterval()
	l.mu.Unlock()
	if stale {
		if err := l.renew(ctx); err != nil {
			return err
		}
	}
	if l.isLost() {
		return ErrLeaseLost
	}
	return ctx.Err()
}

func (l *lease) renewalInterval() time.Duration { return l.engine.Lease / 3 }

// Record returns the record that is held.
func (l *lease) Record() *model.Record {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.record
}

func (l *lease) isLost() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lost
}

// watch makes ctx the watched context, and restarts the renewals if they had stopped.
func (l *lease) watch(ctx context.Context) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watched, l.healthyAt = ctx, time.Now()
	if l.hung {
		l.hung = false
		l.renewalTimer.Reset(l.renewalInterval())
	}
}

// renew extends the lease once. It returns ErrLeaseLost if the record has another owner.
func (l *lease) renew(ctx context.Context) error {
	l.mu.Lock()
	record, paused := l.record, l.paused
	l.mu.Unlock()
	if paused {
		return nil
	}
	result, err := l.engine.swaps.Do(ctx, replaceHeld(record, record))
	stored, err := firstEntry(result.Responses, err)

	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.paused || l.record != record: // The reply is about a record that has been replaced.
		return nil
	case err != nil:
		return err
	case !stored.Is(record):
		l.markLost()
		return ErrLeaseLost
	}
	l.renewedAt = result.SentAt
	return nil
}

// renewAndReschedule is the function of renewalTimer.
func (l *lease) renewAndReschedule() {
	if !l.shouldRenew() {
		return
	}
	start := time.Now()
	// A renewal that times out loses its position in the queue, so under load a short timeout
	// would let none through.
	err := runWithTimeout(context.WithoutCancel(l.ctx), max(l.engine.Lease/2, completionTimeout), l.renew)
	if errors.Is(err, ErrLeaseLost) {
		return
	}
	delay := l.renewalInterval()
	if err != nil {
		delay = min(delay/4, time.Second)
	}

	l.mu.Lock()
	firstFailure := err != nil && !l.failing
	l.failing = err != nil
	if !l.closed {
		l.scheduleExpiry()
		l.renewalTimer.Reset(max(delay-time.Since(start), time.Millisecond))
	}
	l.mu.Unlock()
	if firstFailure {
		l.engine.Log(l.ctx, slog.LevelWarn, "idempotency: could not renew a lease, and will keep trying", "error", err)
	}
}

func (l *lease) shouldRenew() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return false
	}
	l.scheduleExpiry()
	if l.watched.Err() == nil {
		l.healthyAt = time.Now()
	}
	l.hung = time.Since(l.healthyAt) >= l.engine.Lease
	return !l.hung
}

// scheduleExpiry arranges for fn to be cancelled when the lease expires, if another call can
// then take the key over. It is called with the lock held.
func (l *lease) scheduleExpiry() {
	if !l.allowsTakeover {
		return
	}
	remaining := l.engine.Lease - time.Since(l.renewedAt)
	if l.expiryTimer != nil {
		l.expiryTimer.Reset(remaining)
		return
	}
	l.expiryTimer = time.AfterFunc(remaining, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if !l.paused && time.Since(l.renewedAt) >= l.engine.Lease {
			l.markLost()
		}
	})
}

// markLost cancels fn. It is called with the lock held.
func (l *lease) markLost() {
	l.lost = true
	l.cancel(ErrLeaseLost)
}

// pauseRenewals is called before an update, and returns the record that is held.
func (l *lease) pauseRenewals() *model.Record {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.paused = true
	return l.record
}

func (l *lease) resumeRenewals() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.paused = false
}

// replaceRecord notes that next replaced the record, in a write that was sent at sentAt.
func (l *lease) replaceRecord(next *model.Record, sentAt time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.record, l.renewedAt = next, sentAt
}

// close stops the renewals, and wakes this process's duplicates.
func (l *lease) close() {
	l.mu.Lock()
	l.closed, l.hung = true, false
	l.renewalTimer.Stop()
	if l.expiryTimer != nil {
		l.expiryTimer.Stop()
	}
	id := l.record.ID
	l.mu.Unlock()
	l.engine.leaseWaiters.wake(id)
}
