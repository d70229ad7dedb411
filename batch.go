package idempotency

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
)

// MaxBatchSize is the most requests that one call to DoBatchTx takes.
const MaxBatchSize = 1000

// BatchResult is what DoTx would have returned for one request of a batch.
type BatchResult[T any] struct {
	Result[T]
	Err error
}

// DoBatchTx is [DoTx] for up to MaxBatchSize requests in one transaction. It reserves their
// keys together, calls fn for each new key in the order of requests, and commits once. index
// is the request's index. Each call of fn has its own savepoint.
//
// It returns a result for each request. An error of fn, a mismatch or an invalid request affects
// only its own result. A repeat of a key within the batch gets the outcome of the first. A key
// that Do holds gets ErrInProgress at once, whatever its Wait.
//
// DoBatchTx's own error means that the batch as a whole failed, and there are no results: ctx
// was cancelled, or the transaction was lost, met a deadlock or did not commit. Retry all the
// requests. Options.MaxTxRetries reruns the whole batch.
func DoBatchTx[T any](ctx context.Context, s *Store, requests []Request,
	fn func(ctx context.Context, tx *gorm.DB, index int) (T, error),
) (_ []BatchResult[T], err error) {
	s = s.joinCurrentTx(ctx)
	ctx, call := s.observeCall(ctx, "DoBatchTx")
	defer call.end(&err)
	if s.err != nil {
		return nil, s.err
	}
	if _, err := s.engine.Transactor(); err != nil {
		return nil, err
	}
	if len(requests) > MaxBatchSize {
		return nil, fmt.Errorf("idempotency: DoBatchTx takes up to %d requests, got %d: split the batch", MaxBatchSize, len(requests))
	}
	b := newBatch[T](ctx, s, requests)
	retrier := s.engine.NewTxRetrier(ctx)
	for len(b.entries) > 0 {
		execution, err := s.engine.AcquireBatch(ctx, b.entries)
		if err != nil {
			return nil, err
		}
		err = b.runAttempt(ctx, execution, fn)
		if err == nil {
			break
		}
		if errors.Is(err, ErrUnavailable) || !retrier.WaitForRetry(execution.Transaction, err) {
			return nil, err
		}
	}
	call.outcome = OutcomeOK
	return b.results, nil
}

// batch is the state of one call to DoBatchTx.
type batch[T any] struct {
	store   *Store
	results []BatchResult[T]
	items   []batchItem[T]
	entries []*engine.BatchEntry // It has one for each distinct key.
}

// batchItem is a valid request of a batch. Repeats of a key share their key.
type batchItem[T any] struct {
	index   int
	request *engine.AcquireRequest
	key     *batchKey[T]
}

// batchKey is one distinct key of a batch.
type batchKey[T any] struct {
	engine.BatchEntry
	// returned is what fn returned, if the key was acquired.
	returned fnResult[T]
}

// newBatch checks requests, and gives each invalid one its result.
func newBatch[T any](ctx context.Context, s *Store, requests []Request) *batch[T] {
	b := &batch[T]{store: s, results: make([]BatchResult[T], len(requests))}
	keys := make(map[string]*batchKey[T], len(requests))
	for i, r := range requests {
		req, err := newAcquireRequest[T](ctx, s, r)
		if err != nil {
			b.results[i].Err = err
			continue
		}
		if keys[r.Key] == nil {
			keys[r.Key] = &batchKey[T]{Request: req}
			b.entries = append(b.entries, &keys[r.Key].BatchEntry)
		}
		b.items = append(b.items, batchItem[T]{index: i, request: req, key: keys[r.Key]})
	}
	return b
}

// runAttempt calls fn for each acquired key, fills in the results, and commits.
func (b *batch[T]) runAttempt(ctx context.Context, execution *engine.BatchExecution, fn func(context.Context, *gorm.DB, int) (T, error)) error {
	defer execution.Close()
	for _, item := range b.items {
		key := item.key
		if !key.Acquired() || item.isRepeat() {
			continue
		}
		if err := execution.Enter(&key.BatchEntry); err != nil {
			return err
		}
		value, fnErr := fn(execution.Context(), execution.DB(), item.index)
		key.returned = encodeResult(b.store, value, fnErr)
		entryErr, err := execution.Leave(&key.BatchEntry, key.returned.completion)
		if err != nil {
			return err
		}
		if entryErr != nil {
			key.returned = fnResult[T]{err: entryErr}
		}
		switch { // In the last two cases the request is not at fault.
		case key.returned.completion.Outcome != model.NoOutcome:
		case ctx.Err() != nil:
			return fmt.Errorf("idempotency: the batch was rolled back: %w", ctx.Err())
		case execution.HasConflict(fnErr):
			return abortedError{key.returned.err}
		}
	}
	// The results are decoded before the commit, so that a codec that panics commits nothing.
	for _, item := range b.items {
		r := &b.results[item.index]
		r.Result, r.Err = item.buildResult(b.store, execution)
		if final := classifyError(r.Err).final; final != nil && item.key.Acquired() {
			final.committed = !b.store.engine.InTx() // The caller gets it only after the commit.
		}
	}
	return execution.Commit()
}

func (item batchItem[T]) isRepeat() bool { return item.request != item.key.Request }

// buildResult returns item's result, as it is once the batch has committed.
func (item batchItem[T]) buildResult(s *Store, execution *engine.BatchExecution) (Result[T], error) {
	key, record := item.key, item.request.Record
	existing, err := key.Existing, key.Err
	completion := key.returned.completion
	switch {
	case !key.Acquired() && item.isRepeat():
		existing, err = execution.Examine(&key.BatchEntry, item.request)
	case !key.Acquired():
	case completion.Outcome == model.NoOutcome:
		return Result[T]{}, key.returned.err
	case !item.isRepeat():
		return Result[T]{Value: key.returned.value, Stored: completion.Outcome.HasValue()}, key.returned.err
	default:
		existing = engine.Existing{
			Status: StatusDone, Data: completion.Data, Mismatch: !bytes.Equal(record.PayloadHash, key.Request.Record.PayloadHash),
		}
		existing.Record = &model.Record{Outcome: completion.Outcome}
	}
	if err != nil {
		return Result[T]{}, err
	}
	return replayResult[T](&observedCall{store: s}, string(record.Key), existing)
}
