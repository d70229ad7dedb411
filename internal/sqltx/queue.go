package sqltx

import (
	"container/list"
	"context"
	"database/sql"
	"runtime"
	"sync"
	"time"
	"weak"
)

// reservationPeriod is how long one slot stays reserved after a nested call has returned or has
// been rejected. Without it, waiting transactions would fill the pool again, and every nested
// call would be rejected.
const reservationPeriod = time.Second

// queue shares a limited pool among transactions. It has a slot for each connection.
//
// Transactions wait for a slot in FIFO order. database/sql picks a waiter at random, so in a
// full pool some would wait several times as long as others.
//
// A nested call is one that is made from inside a transaction and needs another connection.
// It must not wait for a slot, because every transaction might be doing the same. Nested calls
// share one reserved slot instead, and are rejected if there is none.
type queue struct {
	mu      sync.Mutex
	size    int       // The pool's limit, as the last caller saw it. Zero means no limit.
	waiters list.List // Each element is a channel that is closed when it gets a slot.

	usedSlotCount   int
	nestedCallCount int       // The nested calls in flight.
	nestedTxCount   int       // Those of them that are transactions.
	reservedUntil   time.Time // A slot stays reserved until then, even with no nested call.
	timer           *time.Timer
}

// queues maps a weak pointer to each pool to its queue, which all its repositories share.
var queues sync.Map

func findQueue(pool *sql.DB) *queue {
	key := weak.Make(pool)
	found, loaded := queues.LoadOrStore(key, new(queue))
	if !loaded {
		runtime.AddCleanup(pool, func(key weak.Pointer[sql.DB]) { queues.Delete(key) }, key)
	}
	q, _ := found.(*queue)
	return q
}

// acquire waits for a slot in a pool of the given size.
func (q *queue) acquire(ctx context.Context, size int) (release func(), err error) {
	granted := make(chan struct{})
	var waiter *list.Element
	q.update(func() { q.size, waiter = size, q.waiters.PushBack(granted) })
	select {
	case <-granted:
		return q.release, nil
	case <-ctx.Done():
	}
	q.update(func() {
		select {
		case <-granted: // It got a slot concurrently.
			q.usedSlotCount--
		default:
			q.waiters.Remove(waiter)
		}
	})
	return nil, context.Cause(ctx)
}

// occupy takes a slot at once, for a transaction that already has its connection.
func (q *queue) occupy() (release func()) {
	q.update(func() { q.usedSlotCount++ })
	return q.release
}

func (q *queue) release() { q.update(func() { q.usedSlotCount-- }) }

// acquireNested admits a nested call, or reports false if it could deadlock. isTx means that the
// call begins a transaction. isFromNestedTx means that it comes from such a transaction, which
// may itself be using the reserved slot.
func (q *queue) acquireNested(size int, isTx, isFromNestedTx bool) (release func(), ok bool) {
	txCount := 0
	if isTx {
		txCount = 1
	}
	q.update(func() {
		q.size, q.reservedUntil = size, time.Now().Add(reservationPeriod)
		usedCount := q.usedSlotCount
		if isFromNestedTx {
			usedCount += q.nestedTxCount
		}
		ok = size == 0 || usedCount < size
		if ok {
			q.nestedCallCount++
			q.nestedTxCount += txCount
		}
	})
	return func() {
		q.update(func() {
			q.nestedCallCount--
			q.nestedTxCount -= txCount
			q.reservedUntil = time.Now().Add(reservationPeriod)
		})
	}, ok
}

// update calls change under the lock, and then grants slots to as many waiters as fit.
func (q *queue) update(change func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	change()
	if q.waiters.Len() == 0 {
		return
	}
	slotCount, reservedFor := q.size-q.nestedTxCount, time.Until(q.reservedUntil)
	if q.size > 1 && (q.nestedCallCount > 0 || reservedFor > 0) {
		slotCount--
	}
	for q.waiters.Len() > 0 && (q.size == 0 || q.usedSlotCount < slotCount) {
		granted, _ := q.waiters.Remove(q.waiters.Front()).(chan struct{})
		q.usedSlotCount++
		close(granted)
	}
	if q.waiters.Len() > 0 && reservedFor > 0 && q.timer == nil {
		q.timer = time.AfterFunc(reservedFor, func() { q.update(func() { q.timer = nil }) })
	}
}
