package batch

import (
	"container/list"
	"context"
	"slices"
	"time"
)

const (
	// minRequests and maxRequests bound the size of the batches into which a load is divided.
	minRequests, maxRequests = 4, 256
	// maxBytes bounds the sum of Config.Size in a batch, unless it has only one request.
	maxBytes = 512 << 10
	// maxConcurrency is the most batches that a queue has in flight while the server responds.
	maxConcurrency = 4
	// stallTimeout is how long a queue waits for its batches before it starts more beside them.
	stallTimeout = 100 * time.Millisecond
	// maxShared and maxIsolated bound each queue's batches, and so its connections, on a
	// server that has stopped responding.
	maxShared, maxIsolated = 8, 2
)

// queue holds the keys that are waiting to be sent, and counts its batches.
type queue struct {
	urgent, normal list.List // Each element is a *keyCalls.

	inFlight int
	// active counts the batches in flight that were started since the last stall.
	active              int
	stallCount          int
	startedCount        int
	lastWasShared       bool
	stallCheckScheduled bool
}

func (q *queue) len() int { return q.urgent.Len() + q.normal.Len() }

func (q *queue) listFor(urgent bool) *list.List {
	if urgent {
		return &q.urgent
	}
	return &q.normal
}

func (b *Batcher[K, Q, R]) firstKey(q *queue) *keyCalls[K, Q, R] {
	k, _ := q.listFor(q.urgent.Len() > 0).Front().Value.(*keyCalls[K, Q, R])
	return k
}

// planBatch returns how many batches q may have active, and how many requests the next one gets.
func (b *Batcher[K, Q, R]) planBatch(q *queue) (concurrency, requestCount int) {
	switch {
	case q == &b.isolated:
		return maxIsolated, 1
	case b.config.Serial:
		concurrency = 1
	case len(b.keys) <= maxConcurrency:
		// So few calls would lose more by waiting than they gain by sharing.
		concurrency = maxConcurrency
	default:
		// Two batches measured best, until each is so large that its fixed cost is small.
		concurrency = min(2+len(b.keys)/96, maxConcurrency)
	}
	// With even shares, the server works on one batch while another's callers are served.
	share := max((len(b.keys)+concurrency-1)/concurrency, minRequests)
	requestCount = min(q.len(), share, maxRequests)
	for _, size := range slices.Backward(b.config.Sizes) {
		if size <= min(q.len(), share*3/2) && 2*size > requestCount {
			return concurrency, size
		}
	}
	return concurrency, requestCount
}

// takeBatch takes a batch from q. It returns nil if q is empty or has enough in flight.
func (b *Batcher[K, Q, R]) takeBatch(q *queue) *batch[K, Q, R] {
	if q.len() == 0 {
		return nil
	}
	concurrency, requestCount := b.planBatch(q)
	limit := maxShared
	if q == &b.isolated {
		limit = maxIsolated
	}
	if q.active >= concurrency || q.inFlight >= limit {
		b.scheduleStallCheck(q)
		return nil
	}
	next := &batch[K, Q, R]{
		queue: q, stallCount: q.stallCount, sentAt: time.Now(),
		calls: make([]*call[K, Q, R], 0, requestCount), requests: make([]Q, 0, requestCount),
	}
	for size := 0; len(next.calls) < requestCount; {
		k := b.firstKey(q)
		c := k.calls[0]
		if b.config.Size != nil {
			size += b.config.Size(c.request)
		}
		if size > maxBytes && len(next.calls) > 0 {
			break
		}
		k.dequeue()
		k.busy, c.sent, c.batch, c.caller.sentAt = true, true, next, next.sentAt
		next.calls, next.requests = append(next.calls, c), append(next.requests, c.request)
		next.coalesced = append(next.coalesced, k.calls[1:]...)
	}
	next.awaitedCount = len(next.calls)
	q.lastWasShared = len(next.calls) > 1
	if q.lastWasShared {
		next.ctx, next.cancel = context.WithCancel(context.Background()) //nolint:gosec // sendBatch calls cancel.
	} else {
		next.ctx, next.cancel = next.calls[0].caller.ctx, func() {}
	}
	q.inFlight++
	q.active++
	q.startedCount++
	b.sending = append(b.sending, next)
	b.scheduleEviction()
	return next
}

// releaseSlot notes that a batch no longer counts as in flight.
func (b *Batcher[K, Q, R]) releaseSlot(finished *batch[K, Q, R]) {
	q := finished.queue
	q.inFlight--
	if finished.stallCount == q.stallCount {
		q.active--
	}
}

// scheduleStallCheck lets q start more batches if none of those in flight returns within
// stallTimeout, as happens on a lock or a dead connection.
func (b *Batcher[K, Q, R]) scheduleStallCheck(q *queue) {
	if q.stallCheckScheduled {
		return
	}
	q.stallCheckScheduled = true
	startedCount := q.startedCount
	time.AfterFunc(stallTimeout, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		q.stallCheckScheduled = false
		if q.startedCount == startedCount {
			q.stallCount++
			q.active = 0
		}
		b.dispatchBatches()
	})
}

// dispatchBatches starts a goroutine for every batch that can be sent now.
func (b *Batcher[K, Q, R]) dispatchBatches() {
	for _, q := range [...]*queue{&b.shared, &b.isolated} {
		for next := b.takeBatch(q); next != nil; next = b.takeBatch(q) {
			go b.sendBatches(next)
		}
	}
}
