package engine

import (
	"context"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/idempotency/idempotency/internal/retry"
	"github.com/idempotency/idempotency/model"
)

// waiters groups this process's callers by key, so that one of them at a time uses the
// database while the others wait for it.
type waiters struct {
	mu    sync.Mutex
	byKey map[model.ID]*keyWaiters
}

// keyWaiters are the callers on one key.
type keyWaiters struct {
	count   int
	lock    chan struct{} // It is full while one of them uses the database.
	changed chan struct{} // It is closed once the key has changed.

	// These belong to the caller that has the lock.
	backoff    *backoff.ExponentialBackOff
	nextPollAt time.Time
}

// join adds a caller to id's group.
func (w *waiters) join(id model.ID) *keyWaiters {
	w.mu.Lock()
	defer w.mu.Unlock()
	group := w.byKey[id]
	if group == nil {
		if w.byKey == nil {
			w.byKey = map[model.ID]*keyWaiters{}
		}
		group = &keyWaiters{lock: make(chan struct{}, 1), changed: make(chan struct{})}
		w.byKey[id] = group
	}
	group.count++
	return group
}

// leave undoes join.
func (w *waiters) leave(id model.ID, group *keyWaiters) {
	w.mu.Lock()
	defer w.mu.Unlock()
	group.count--
	if group.count == 0 && w.byKey[id] == group {
		delete(w.byKey, id)
	}
}

// wake tells id's group that the key has changed. Later callers get a new group.
func (w *waiters) wake(id model.ID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if group := w.byKey[id]; group != nil {
		close(group.changed)
		delete(w.byKey, id)
	}
}

// awaitExisting waits until a running record changes or its lease expires, for what is left
// of req.Wait. It reports whether the caller should try to acquire the key again.
func (e *Engine) awaitExisting(ctx context.Context, req *AcquireRequest, existing Existing) (tryAgain bool, err error) {
	held := existing.Record
	if req.Wait <= 0 || e.tx != nil || existing.Status != model.StatusRunning || existing.Mismatch || existing.Lapsed() || isHeldByCaller(ctx, held) {
		return false, nil
	}
	if req.waitTimer == nil {
		req.waitTimer = time.After(req.Wait)
	}
	group := e.leaseWaiters.join(held.ID)
	defer e.leaseWaiters.leave(held.ID, group)
	lock := group.lock
	var poll <-chan time.Time
	for {
		select {
		case <-group.changed:
			return true, nil
		case <-req.waitTimer:
			req.Wait = 0 // The caller tries once more, so that its answer is current.
			return true, nil
		case <-ctx.Done():
			return false, wrapError("wait for the running call", ctx.Err())
		case lock <- struct{}{}:
			defer func() { <-group.lock }()
			lock = nil
			if group.backoff == nil {
				group.backoff = retry.NewBackoff()
				group.nextPollAt = time.Now().Add(group.backoff.NextBackOff())
			}
		case <-poll:
			found, err := e.Get(ctx, held.ID)
			if err != nil && ctx.Err() != nil {
				return false, err
			}
			// A failed read wakes the group too, so that each caller gets its own error.
			if !found.Is(held) || found.Lapsed() {
				e.leaseWaiters.wake(held.ID)
				return true, nil
			}
			group.nextPollAt = time.Now().Add(group.backoff.NextBackOff())
		}
		poll = time.After(time.Until(group.nextPollAt))
	}
}

// keyLock lets one DoTx of this process at a time work on a key.
type keyLock struct {
	waiters   *waiters
	id        model.ID
	group     *keyWaiters
	stopTimer func()
	// release lets the next caller in. It may be called more than once.
	release func()
}

// lockKey waits for the lock on id. It returns nil if another caller reports meanwhile that
// the key is taken.
func (e *Engine) lockKey(ctx context.Context, id model.ID) (*keyLock, error) {
	group := e.txWaiters.join(id)
	select {
	case group.lock <- struct{}{}:
		release := sync.OnceFunc(func() { <-group.lock })
		stopTimer := CancelAfter(ctx, e.Lease, release) // A hung fn loses its transaction then.
		return &keyLock{waiters: &e.txWaiters, id: id, group: group, stopTimer: stopTimer, release: release}, nil
	case <-group.changed:
		e.txWaiters.leave(id, group)
		return nil, nil
	case <-ctx.Done():
		e.txWaiters.leave(id, group)
		return nil, wrapError("wait for the running call", ctx.Err())
	}
}

// unlock releases the lock, and reports whether the key is now taken. It does nothing if l is
// nil or already unlocked.
func (l *keyLock) unlock(taken bool) {
	if l == nil || l.group == nil {
		return
	}
	if taken {
		l.waiters.wake(l.id)
	}
	l.stopTimer()
	l.release()
	l.waiters.leave(l.id, l.group)
	l.group = nil
}
