// Package batch lets concurrent calls share a statement or a round trip.
//
// A call is sent at once if few batches are in flight. Calls that arrive while the server is
// busy are sent together in the next batch, so no call waits for a timer. Calls on one key
// keep their order, and a batch holds each key only once.
package batch

import (
	"container/list"
	"context"
	"runtime"
	"slices"
	"sync"
	"time"
)

// Config says how a Batcher sends requests of type Q, whose keys are K and responses R.
type Config[K comparable, Q, R any] struct {
	// Send executes one batch, and returns a response for each request, in order. A panic
	// in it becomes the batch's error.
	Send func(context.Context, []Q) ([]R, error)
	// Key returns the key of a request.
	Key func(Q) K
	// ClassifyError says how to handle an error from Send.
	ClassifyError func(error) ErrorKind

	// Size returns the size of a request in bytes. Nil means 0.
	Size func(Q) int
	// CanReuse reports whether the response to an earlier request with the same key also
	// answers this request, which then is not sent. Nil means never.
	CanReuse func(R, Q) bool
	// IsUrgent reports whether a request goes ahead of the others. Nil means none does.
	IsUrgent func(Q) bool
	// Serial means that only one batch should be in flight.
	Serial bool
	// Sizes, in ascending order, are the preferred numbers of requests in a batch.
	Sizes []int
}

// ErrorKind says what a Batcher does after Send has failed.
type ErrorKind int

const (
	// RequestError may be caused by one request. Each request of the batch is sent again alone.
	RequestError ErrorKind = iota
	// LockError is a RequestError after which a request that was alone is retried with backoff.
	LockError
	// ServerError fails every request of the batch.
	ServerError
)

// Batcher groups calls into batches. It has goroutines only while it has calls.
type Batcher[K comparable, Q, R any] struct {
	config Config[K, Q, R]

	mu   sync.Mutex
	keys map[K]*keyCalls[K, Q, R]
	// Calls start in the shared queue. If their batch fails, they are retried one at a time
	// from the isolated queue, so that a locked key or a bad request delays no other.
	shared, isolated queue
	// sending holds the batches whose Send has not returned, for evictHungBatches.
	sending           []*batch[K, Q, R]
	evictionScheduled bool
}

// keyCalls holds the unfinished calls on one key, oldest first. Only the first can be in a batch.
type keyCalls[K comparable, Q, R any] struct {
	queuePosition
	key     K
	calls   []*call[K, Q, R]
	backing [1]*call[K, Q, R] // The slice calls starts in this array, which saves an allocation.
	urgent  bool
	// busy means that the first call is in a batch, or is backing off after a LockError.
	busy bool
}

// call is one request of a caller.
type call[K comparable, Q, R any] struct {
	request      Q
	response     *R
	caller       *caller
	sameKey      *keyCalls[K, Q, R]
	batch        *batch[K, Q, R] // It is nil unless the call is in flight.
	failureCount int
	sent         bool
	// withdrawn means that the caller has stopped waiting for the call.
	withdrawn bool
	finished  bool
}

// caller is one invocation of Do.
type caller struct {
	ctx          context.Context
	pendingCount int
	sentAt       time.Time
	err          error
	done         chan struct{} // It is closed when all the calls have finished or one has failed.
	// wakeups is set by the batch that closes done. The caller decrements it once it has woken.
	wakeups *sync.WaitGroup
}

// Result is what Do returns.
type Result[Q, R any] struct {
	// Responses has the response to each request. It is nil after an error.
	Responses []R
	// InDoubt lists, after an error, the requests that had been sent.
	InDoubt []Q
	// SentAt is when the last of the requests left the queue. It is zero after an error.
	SentAt time.Time
}

// New returns a Batcher.
func New[K comparable, Q, R any](c Config[K, Q, R]) *Batcher[K, Q, R] {
	return &Batcher[K, Q, R]{config: c, keys: map[K]*keyCalls[K, Q, R]{}}
}

// Do sends requests and returns their responses. If ctx is cancelled or a request fails,
// the requests that are still queued are dropped.
//
// An unbatched call is sent from the caller's goroutine, because handing it to another would
// cost two wake-ups. It then returns as promptly as Send does when ctx is cancelled.
func (b *Batcher[K, Q, R]) Do(ctx context.Context, requests ...Q) (Result[Q, R], error) {
	if err := ctx.Err(); err != nil || len(requests) == 0 {
		return Result[Q, R]{}, err
	}
	self := &caller{ctx: ctx, pendingCount: len(requests), done: make(chan struct{})}
	calls, responses := make([]call[K, Q, R], len(requests)), make([]R, len(requests))

	b.mu.Lock()
	for i, request := range requests {
		calls[i] = call[K, Q, R]{request: request, response: &responses[i], caller: self}
		b.addCall(&calls[i])
	}
	unbatched := b.startSending(calls)
	b.mu.Unlock()
	if unbatched != nil {
		if next := b.sendBatch(unbatched); next != nil {
			go b.sendBatches(next)
		}
	}

	b.awaitResponses(self)
	if self.err == nil {
		return Result[Q, R]{Responses: responses, SentAt: self.sentAt}, nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	var result Result[Q, R]
	for i := range calls {
		if calls[i].sent {
			result.InDoubt = append(result.InDoubt, calls[i].request)
		}
		b.withdrawCall(&calls[i])
	}
	return result, self.err
}

// awaitResponses returns when a batch has finished c, or when c's context is cancelled,
// which it records in c.err. It is called without the lock.
func (b *Batcher[K, Q, R]) awaitResponses(c *caller) {
	select {
	case <-c.done:
	case <-c.ctx.Done():
		b.mu.Lock()
		finished := c.wakeups != nil
		if !finished {
			c.err = c.ctx.Err() // No batch finishes a caller that has an error.
		}
		b.mu.Unlock()
		if !finished {
			return
		}
		<-c.done
	}
	c.wakeups.Done()
}

// addCall appends c to the calls on its key.
func (b *Batcher[K, Q, R]) addCall(c *call[K, Q, R]) {
	key := b.config.Key(c.request)
	k := b.keys[key]
	if k == nil {
		k = &keyCalls[K, Q, R]{key: key}
		k.calls = k.backing[:0]
		b.keys[key] = k
	}
	c.sameKey, k.calls = k, append(k.calls, c)
	if !k.urgent && b.config.IsUrgent != nil && b.config.IsUrgent(c.request) {
		k.urgent = true
		k.dequeue()
	}
	b.enqueueKey(k)
}

// startSending dispatches calls that have just been queued. If there is one call and it has
// a batch to itself, that batch is returned for the caller to send. startSending may release
// the lock for a moment.
func (b *Batcher[K, Q, R]) startSending(calls []call[K, Q, R]) (unbatched *batch[K, Q, R]) {
	q := &b.shared
	if concurrency, _ := b.planBatch(q); q.active < concurrency && (q.lastWasShared || len(b.keys) > len(calls)) {
		// Under load, yielding lets the callers that are about to arrive join this batch.
		b.mu.Unlock()
		runtime.Gosched()
		b.mu.Lock()
	}
	if len(calls) == 1 && q.len() == 1 && b.firstKey(q).calls[0] == &calls[0] {
		unbatched = b.takeBatch(q)
	}
	b.dispatchBatches()
	return unbatched
}

// enqueueKey puts k in the queue in which its first call belongs, unless it is busy or is
// there already. It forgets a key that has no calls.
func (b *Batcher[K, Q, R]) enqueueKey(k *keyCalls[K, Q, R]) {
	switch {
	case k.busy:
	case len(k.calls) == 0:
		k.dequeue()
		delete(b.keys, k.key)
	case k.list == nil:
		q := &b.shared
		if k.calls[0].failureCount > 0 {
			q = &b.isolated
		}
		k.list = q.listFor(k.urgent)
		k.element = k.list.PushBack(k)
	}
}

// withdrawCall drops a call whose caller has stopped waiting. A batch is cancelled when all
// its calls have been withdrawn.
func (b *Batcher[K, Q, R]) withdrawCall(c *call[K, Q, R]) {
	if c.finished {
		return
	}
	c.withdrawn = true
	if c.batch != nil {
		c.batch.awaitedCount--
		if c.batch.awaitedCount == 0 {
			c.batch.cancel()
		}
		return
	}
	k := c.sameKey
	i := slices.Index(k.calls, c)
	k.calls = slices.Delete(k.calls, i, i+1)
	b.enqueueKey(k)
}

// queuePosition is a key's position in a queue. It is zero if the key is in none.
type queuePosition struct {
	list    *list.List
	element *list.Element
}

func (p *queuePosition) dequeue() {
	if p.list != nil {
		p.list.Remove(p.element)
		*p = queuePosition{}
	}
}
