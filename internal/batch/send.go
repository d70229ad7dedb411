package batch

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"time"
)

// batch is the calls that are sent together.
type batch[K comparable, Q, R any] struct {
	queue      *queue
	stallCount int // This is the queue's count when the batch started.
	sentAt     time.Time
	ctx        context.Context
	cancel     context.CancelFunc
	calls      []*call[K, Q, R]
	requests   []Q
	// awaitedCount counts the calls that have not been withdrawn.
	awaitedCount int
	// coalesced are the calls that were already queued behind these, on the same keys.
	// They reuse the batch's responses where Config.CanReuse allows it.
	coalesced []*call[K, Q, R]
	// finishedCallers are the callers to wake, and pendingWakeups counts those not yet woken.
	finishedCallers []*caller
	pendingWakeups  sync.WaitGroup
}

// sendBatches sends first, and then further batches from its queue while there are any.
func (b *Batcher[K, Q, R]) sendBatches(first *batch[K, Q, R]) {
	for next := first; next != nil; {
		next = b.sendBatch(next)
	}
}

// sendBatch sends a batch and wakes its callers. It returns the next batch of the same
// queue, if there is one. It is called without the lock.
func (b *Batcher[K, Q, R]) sendBatch(sent *batch[K, Q, R]) (next *batch[K, Q, R]) {
	responses, err := b.callSend(sent)
	sent.cancel()
	kind := RequestError
	if err != nil {
		kind = b.config.ClassifyError(err)
	}

	b.mu.Lock()
	i := slices.Index(b.sending, sent)
	if i < 0 { // The batch has been evicted.
		b.mu.Unlock()
		return nil
	}
	b.sending = slices.Delete(b.sending, i, i+1)
	b.deliverResponses(sent, responses, err, kind)
	b.mu.Unlock()
	sent.wakeCallers()
	if len(sent.calls) > 1 {
		// Those callers often have another call ready, so the next batch is fuller if it
		// starts after they have woken. This waits only for the scheduler. A batch of one
		// does not wait, because its caller may be this goroutine.
		sent.pendingWakeups.Wait()
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	b.releaseSlot(sent)
	next = b.takeBatch(sent.queue)
	b.dispatchBatches()
	return next
}

// callSend calls Config.Send, and turns a panic or a wrong number of responses into an error.
func (b *Batcher[K, Q, R]) callSend(sent *batch[K, Q, R]) (responses []R, err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
		}
	}()
	responses, err = b.config.Send(sent.ctx, sent.requests)
	if err == nil && len(responses) != len(sent.requests) {
		err = fmt.Errorf("expected %d responses, got %d", len(sent.requests), len(responses))
	}
	return responses, err
}

// deliverResponses finishes the calls of a batch that has returned, or queues them again.
func (b *Batcher[K, Q, R]) deliverResponses(sent *batch[K, Q, R], responses []R, err error, kind ErrorKind) {
	sent.finishedCallers = make([]*caller, 0, len(sent.calls))
	if err == nil && len(sent.coalesced) > 0 && b.config.CanReuse != nil {
		b.deliverCoalesced(sent, responses)
	}
	for i, c := range sent.calls {
		k := c.sameKey
		c.batch, k.busy = nil, false
		switch {
		case err == nil:
			sent.finishCall(c, &responses[i], nil)
		case c.withdrawn || kind == ServerError:
			sent.finishCall(c, nil, err)
		case len(sent.calls) > 1:
			c.failureCount++
		case kind == LockError:
			c.failureCount++
			b.backOff(k, c.failureCount)
		default:
			sent.finishCall(c, nil, err)
		}
		k.calls = slices.DeleteFunc(k.calls, func(c *call[K, Q, R]) bool { return c.finished })
		b.enqueueKey(k)
	}
}

func (b *Batcher[K, Q, R]) deliverCoalesced(sent *batch[K, Q, R], responses []R) {
	byKey := make(map[*keyCalls[K, Q, R]]*R, len(responses))
	for i, c := range sent.calls {
		byKey[c.sameKey] = &responses[i]
	}
	for _, c := range sent.coalesced {
		if response := byKey[c.sameKey]; response != nil && b.config.CanReuse(*response, c.request) {
			sent.finishCall(c, response, nil)
		} else {
			delete(byKey, c.sameKey) // The calls behind this one must see what it writes.
		}
	}
}

// finishCall gives a call its response or its error.
func (sent *batch[K, Q, R]) finishCall(c *call[K, Q, R], response *R, err error) {
	c.finished = true
	if c.withdrawn || c.caller.err != nil {
		return
	}
	if err == nil {
		*c.response = *response
	}
	c.caller.err = err
	c.caller.pendingCount--
	if c.caller.pendingCount == 0 || err != nil {
		sent.finishedCallers, c.caller.wakeups = append(sent.finishedCallers, c.caller), &sent.pendingWakeups
	}
}

func (sent *batch[K, Q, R]) wakeCallers() {
	sent.pendingWakeups.Add(len(sent.finishedCallers))
	for _, c := range sent.finishedCallers {
		close(c.done)
	}
}

// backOff keeps a locked key out of the queues for a while, so that other keys are sent.
func (b *Batcher[K, Q, R]) backOff(k *keyCalls[K, Q, R], failureCount int) {
	k.busy = true
	time.AfterFunc(time.Millisecond<<min(failureCount, 7), func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		k.busy = false
		b.enqueueKey(k)
		b.dispatchBatches()
	})
}

// hangTimeout is how long Send may run before its batch can be evicted.
const hangTimeout = 10 * time.Second

var errHung = errors.New("the call did not return when its context was cancelled")

func (b *Batcher[K, Q, R]) scheduleEviction() {
	if !b.evictionScheduled && len(b.sending) > 0 {
		b.evictionScheduled = true
		time.AfterFunc(hangTimeout/4, b.evictHungBatches)
	}
}

// evictHungBatches releases the slot and the keys of each batch whose Send is still running
// although its context is cancelled, so that it blocks no later call.
func (b *Batcher[K, Q, R]) evictHungBatches() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sending = slices.DeleteFunc(b.sending, func(hung *batch[K, Q, R]) bool {
		if time.Since(hung.sentAt) < hangTimeout || hung.ctx.Err() == nil {
			return false
		}
		b.deliverResponses(hung, nil, fmt.Errorf("%w: %w", errHung, hung.ctx.Err()), ServerError)
		hung.wakeCallers()
		b.releaseSlot(hung)
		return true
	})
	b.evictionScheduled = false
	b.dispatchBatches()
	b.scheduleEviction()
}
