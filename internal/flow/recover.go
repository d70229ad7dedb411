package flow

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

const (
	// The interval between polls is minPollInterval after a wakeup or a due flow, and then
	// doubles up to a third of the lease, within the two other limits.
	minPollInterval                  = 4 * time.Millisecond
	minIdleInterval, maxIdleInterval = 50 * time.Millisecond, time.Second
	// baseTimeout is the timeout of an attempt, and is added again for each earlier attempt that
	// timed out or lost its lease. So a slow flow gets enough time in the end.
	baseTimeout = time.Minute
	// shutdownGrace is how long attempts may continue after Recover's context is cancelled.
	shutdownGrace = 5 * time.Second
	// cancelGrace is how long Recover waits for an attempt whose own context is cancelled.
	cancelGrace = time.Second
	// abandonedInterval is how often an abandoned flow is examined again, since RerunWindow may change.
	abandonedInterval = time.Hour
)

var errAttemptTimeout = timeoutError{}

type timeoutError struct{}

func (timeoutError) Error() string { return "the attempt timed out" }
func (timeoutError) Unwrap() error { return context.DeadlineExceeded }

// Handler has the code for the flows of one name.
type Handler struct {
	Name string
	// Concurrency is the number of attempts that may run at once.
	Concurrency int
	TTL         time.Duration
	// Accepts reports whether a record that Scan returned is one of this handler's flows.
	Accepts func(*model.Record) bool
	// Run calls the flow's function, and returns the result of Finish.
	Run func(context.Context, *Run) Result
	// OnAbandoned is called for a flow that is due and is past its rerun window.
	OnAbandoned func(context.Context, *model.Record, *Journal)
}

// worker recovers the flows of one handler.
type worker struct {
	Handler
	engine       *engine.Engine
	queue        model.Queue
	idleInterval time.Duration
	// attemptCtx is the parent of each attempt's context.
	attemptCtx context.Context
	slots      chan struct{}
	// running counts the polling goroutines and the slots in use, of all workers.
	running *sync.WaitGroup
	// claimed has the IDs of the flows that are being run, or that have just given an error.
	claimed  sync.Map
	failures failureLog
	// legacyPolledAt is the time of the last poll for flows of format 2, which are in no queue.
	legacyPolledAt time.Time
}

// Recover runs the handlers' flows as they become due, until ctx is cancelled. It returns at
// most shutdownGrace and cancelGrace after that, even if a step or the repository hangs.
func Recover(ctx context.Context, e *engine.Engine, registry *Registry, handlers []Handler) {
	attemptCtx, cancelAttempts := context.WithCancel(context.WithoutCancel(ctx))
	defer cancelAttempts()
	var running sync.WaitGroup
	for _, handler := range handlers {
		w := &worker{
			Handler: handler, engine: e, queue: model.FlowQueue(handler.Name), idleInterval: min(max(e.Lease/3, minIdleInterval), maxIdleInterval),
			attemptCtx: attemptCtx, slots: make(chan struct{}, handler.Concurrency), running: &running,
			failures: failureLog{engine: e, flowName: handler.Name},
		}
		defer w.failures.flush(attemptCtx, 0)
		wakeup, unsubscribe := registry.subscribe(handler.Name)
		defer unsubscribe()
		running.Go(func() { w.runPollLoop(ctx, wakeup) })
	}

	<-ctx.Done()
	defer time.AfterFunc(shutdownGrace, cancelAttempts).Stop()
	stopped := make(chan struct{})
	go func() {
		running.Wait()
		close(stopped)
	}()
	select {
	case <-stopped:
	case <-time.After(shutdownGrace + cancelGrace):
	}
}

func (w *worker) runPollLoop(ctx context.Context, wakeup <-chan struct{}) {
	for interval := w.idleInterval; ctx.Err() == nil; interval = min(2*interval, w.idleInterval) {
		if w.poll(ctx) > 0 {
			interval = minPollInterval
		}
		w.failures.flush(ctx, logInterval)
		select {
		case <-wakeup:
			interval = minPollInterval / 2
		case <-time.After(interval):
		case <-ctx.Done():
		}
	}
}

// poll dispatches the flows that are due, oldest first, and returns their number.
func (w *worker) poll(ctx context.Context) (dueCount int) {
	defer w.failures.catchPanic()
	pollCtx, cancel := context.WithTimeout(ctx, baseTimeout)
	defer cancel()
	logError := func(err error) {
		if ctx.Err() == nil {
			w.failures.addError(err)
		}
	}
	repo := w.engine.Repository()
	now, err := repo.Now(pollCtx)
	if err != nil {
		logError(err)
		return 0
	}
	filters := []repository.Filter{{MinExpiry: w.queue.Expiry(0), MaxExpiry: w.queue.Expiry(now)}}
	if time.Since(w.legacyPolledAt) >= w.idleInterval {
		filters, w.legacyPolledAt = []repository.Filter{repository.Unfinished, filters[0]}, time.Now()
	}
	for _, filter := range filters {
		for listed, err := range repo.Scan(pollCtx, filter) {
			if err != nil {
				logError(err)
				return dueCount
			}
			if _, isClaimed := w.claimed.Load(listed.ID); isClaimed || !listed.Lapsed() || !w.Accepts(listed.Record) {
				continue
			}
			if !w.acquireSlot(pollCtx) {
				return dueCount
			}
			dueCount++
			w.claimed.Store(listed.ID, true)
			go w.runInSlot(listed.Record)
		}
	}
	return dueCount
}

func (w *worker) acquireSlot(ctx context.Context) bool {
	if ctx.Err() != nil {
		return false
	}
	select {
	case w.slots <- struct{}{}:
		w.running.Add(1)
		return true
	case <-ctx.Done():
		return false
	}
}

// runInSlot recovers one flow. If that hangs past its timeout, the slot is released, but the flow
// stays claimed, so that this process does not run it twice at once.
func (w *worker) runInSlot(listed *model.Record) {
	releaseSlot := sync.OnceFunc(func() {
		<-w.slots
		w.running.Done()
	})
	defer releaseSlot()
	slotTimer := time.AfterFunc(baseTimeout+cancelGrace, releaseSlot)
	defer slotTimer.Stop()

	retryDelay := w.idleInterval // This stays after a panic.
	defer func() {
		if retryDelay == 0 {
			w.claimed.Delete(listed.ID)
		} else {
			time.AfterFunc(retryDelay, func() { w.claimed.Delete(listed.ID) })
		}
	}()
	defer w.failures.catchPanic()

	err := w.recoverFlow(listed, slotTimer)
	if err == nil {
		retryDelay = 0
		return
	}
	if errors.Is(err, engine.ErrUndecryptable) {
		retryDelay = maxBackoff // Another process may have the cipher's key.
	}
	w.failures.addError(err)
}

// recoverFlow takes a listed flow over and runs it, unless its record has changed. It extends
// slotTimer to the attempt's timeout.
func (w *worker) recoverFlow(listed *model.Record, slotTimer *time.Timer) error {
	ctx, cancel := context.WithTimeout(w.attemptCtx, baseTimeout)
	defer cancel()
	existing, err := w.engine.Inspect(ctx, listed) // Scan returns no values.
	if err != nil || !existing.Is(listed) || !existing.Lapsed() || !engine.IsResumable(existing.Record) {
		return err
	}
	if existing.Status == model.StatusWaiting {
		return w.postpone(ctx, existing, time.Duration(existing.CreatedAt+existing.Note.WaitUntil-existing.Now)*time.Microsecond)
	}
	j, err := Load(ctx, w.engine, existing)
	if err != nil {
		return err
	}
	if existing.Status == model.StatusAbandoned {
		w.failures.addAbandoned()
		defer w.OnAbandoned(ctx, existing.Record, j)
		return w.postpone(ctx, existing, abandonedInterval)
	}

	timeout := baseTimeout * time.Duration(1+max(existing.Attempt-j.ReturnedCount, 0))
	slotTimer.Reset(timeout + cancelGrace)
	ctx, cancelAttempt := context.WithTimeoutCause(w.attemptCtx, timeout, errAttemptTimeout)
	defer cancelAttempt()
	record := *listed
	record.Owner = model.NewToken()
	request := &engine.AcquireRequest{Record: &record, Checkpoint: engine.Value{Resumable: true}, Queue: w.queue, Rerun: true, TTL: w.TTL}
	execution, _, err := w.engine.TakeOver(ctx, request, existing.Entry)
	if execution == nil {
		return err
	}
	run := newRun(execution, j)
	defer run.Close()
	if w.Run(ctx, run).Err != nil {
		w.failures.addInterrupted()
	}
	return nil
}

// postpone makes a flow due after delay, so that polls do not read it until then.
func (w *worker) postpone(ctx context.Context, existing engine.Existing, delay time.Duration) error {
	value := engine.Value{Data: existing.Data, Resumable: true, Format: existing.Version}
	_, err := w.engine.Reschedule(ctx, existing, value, w.queue, delay)
	return err
}
