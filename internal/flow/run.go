package flow

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
)

// The backoff after a flow's second failure in a row is minBackoff, and doubles up to maxBackoff.
const minBackoff, maxBackoff = 250 * time.Millisecond, time.Minute

var (
	// ErrSuspended is the error of an Await that has no outcome yet, and of every step after it.
	ErrSuspended = errors.New("the flow is suspended")

	errFinished = errors.New("idempotency: the step was called after its flow had returned")
)

// Run is one attempt at a flow. It replays the steps in the journal, and then runs and records
// the others. Its caller defers Close, calls the flow's function, and then calls Finish.
type Run struct {
	execution *engine.Execution
	record    model.Record
	// haltErr is the error after which no step may run.
	haltErr atomic.Pointer[error]

	// mu is held during a step, and guards the fields below.
	mu      sync.Mutex
	journal *Journal
	// inDoubt is the journal of the last write that failed, which may have been committed.
	inDoubt *Journal
	// index is the index of the next step.
	index int
	// isReleasable means that the record has never had a step, and that no other call relies on it.
	isReleasable bool
	// patches has this attempt's results of Patched, and newPatches those for the next entry.
	patches    map[string]bool
	newPatches []string
}

// prepareRequest makes req a request for the flow with this name and first journal.
func prepareRequest(req *engine.AcquireRequest, name string, j *Journal) {
	j.Note, j.KeysIncludePayload = req.Note, true
	req.Checkpoint, req.Queue, req.Rerun = j.encode(), model.FlowQueue(name), true
}

// Acquire begins the flow with this name and content, or takes it over if it was interrupted.
// Otherwise it returns the record that has the key.
func Acquire(ctx context.Context, e *engine.Engine, req *engine.AcquireRequest, name string, content Content) (*Run, engine.Existing, error) {
	j := &Journal{Content: content}
	prepareRequest(req, name, j)
	execution, existing, err := e.Acquire(ctx, req)
	if execution == nil {
		return nil, existing, err
	}
	var run *Run
	defer func() {
		if run == nil {
			execution.Close()
		}
	}()
	if execution.Previous.Record != nil {
		j, err = Load(ctx, e, execution.Previous)
	}
	if err == nil {
		run = newRun(execution, j)
	}
	return run, engine.Existing{}, err
}

// Start records the flow with this name and content, without running it. If the key is taken,
// it returns that record. isProvisional then means that its owner may still release it.
func Start(ctx context.Context, e *engine.Engine, req *engine.AcquireRequest, name string, content Content) (isNew, isProvisional bool, existing engine.Existing, err error) {
	prepareRequest(req, name, &Journal{Content: content, IsStarted: true})
	isNew, existing, err = e.Enqueue(ctx, req)
	if isNew || err != nil || existing.Mismatch || existing.State != model.Running || existing.Attempt != 1 {
		return isNew, false, existing, err
	}
	existing, err = e.Decode(existing.Entry)
	if err != nil || !engine.IsResumable(existing.Record) {
		return false, false, existing, err
	}
	j, err := Decode(existing)
	return false, err == nil && !j.IsStarted && len(j.Steps) == 0, existing, err
}

func newRun(execution *engine.Execution, j *Journal) *Run {
	previous := execution.Previous.Record
	r := &Run{execution: execution, record: *execution.Record(), journal: j, isReleasable: previous == nil}
	if previous != nil {
		r.record.CreatedAt = previous.CreatedAt
		if previous.Attempt == 0 {
			j.WindowStart = execution.Age()
		}
	}
	return r
}

// Context returns the attempt's context. It is cancelled if the lease is lost.
func (r *Run) Context() context.Context { return r.execution.Context() }

// Record returns the flow's record as it was when the attempt began.
func (r *Run) Record() *model.Record { return &r.record }

// Journal returns the journal. It must not be used while another goroutine is in a step.
func (r *Run) Journal() *Journal { return r.journal }

// halt makes every later step fail, and returns the error that they get.
func (r *Run) halt(err error) error {
	r.haltErr.CompareAndSwap(nil, &err)
	return *r.haltErr.Load()
}

// Result is how an attempt ended.
type Result struct {
	engine.CallResult
	// IsWaiting means that the flow is suspended in Await.
	IsWaiting bool
	// Err is why the flow has failed, if it has.
	Err error
	// IsReleased means that the flow failed with Err, has had no effect, and will not be resumed.
	IsReleased bool
}

// Close ends an attempt whose function has panicked. After Finish it does nothing.
func (r *Run) Close() {
	if r.haltErr.Load() != &errFinished {
		r.Finish(engine.Completion{Err: engine.ErrPanic})
	}
}

// Finish ends the attempt, whose function has returned c. It ignores c if a step has failed, or
// if the function has omitted steps that the journal has.
func (r *Run) Finish(c engine.Completion) Result {
	if !r.mu.TryLock() {
		_ = r.halt(errors.New("idempotency: the flow returned while one of its steps was running"))
		r.execution.Cancel()
		r.mu.Lock()
	}
	defer r.mu.Unlock()
	if steps := r.journal.Steps; r.index < len(steps) && c.Outcome != model.NoOutcome {
		_ = r.halt(fmt.Errorf("idempotency: the flow returned before step %d, %q, which its journal has", r.index+1, steps[r.index].Name))
	}
	if haltErr := r.haltErr.Swap(&errFinished); haltErr != nil {
		c = engine.Completion{Err: *haltErr}
	}

	switch {
	case c.Outcome != model.NoOutcome:
		return Result{CallResult: r.execution.Complete(c)}
	case c.Err == ErrSuspended: //nolint:errorlint // A step's error must not match.
		return Result{CallResult: r.suspend(nil), IsWaiting: true}
	case r.isReleasable && len(r.journal.Steps) == 0 && !r.execution.InDoubt():
		// Unless the release is committed, a crash would leave the flow to be recovered.
		released := r.execution.Release()
		return Result{CallResult: released, Err: c.Err, IsReleased: released.Written && !released.LeaseLost}
	default:
		return Result{CallResult: r.suspend(c.Err), Err: c.Err}
	}
}

// suspend saves the journal and ends the lease. The flow is due after a backoff if it has
// failed with cause, and at its deadline if cause is nil.
func (r *Run) suspend(cause error) engine.CallResult {
	isWaiting := cause == nil
	hasTimedOut := errors.Is(context.Cause(r.Context()), errAttemptTimeout)
	encode := func(j *Journal) engine.Value {
		j.Cause = ""
		if !isWaiting {
			j.Cause = engine.DescribeError(cause)
			j.FailureCount++
		}
		if !hasTimedOut {
			j.ReturnedCount++
		}
		return j.encode()
	}
	suspension := engine.Suspension{Value: encode(r.journal)}
	suspension.Due = computeBackoff(r.journal.FailureCount)
	if r.inDoubt != nil {
		suspension.InDoubtValue = encode(r.inDoubt)
	}
	if isWaiting {
		suspension.Due = time.Duration(r.journal.WaitUntil-r.journal.WindowStart) * time.Microsecond
	}
	return r.execution.Suspend(suspension)
}

// computeBackoff returns the delay, with jitter, after failureCount failures in a row.
func computeBackoff(failureCount int) time.Duration {
	if failureCount < 2 {
		return 0
	}
	backoff := min(minBackoff<<min(failureCount-2, 20), maxBackoff)
	return backoff - rand.N(backoff/5)
}
