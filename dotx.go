package idempotency

import (
	"context"
	"errors"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
)

// DoTx runs fn exactly once for r's key: the key, the rows that fn writes through tx, and
// its result commit together or not at all. DoTx ends tx itself.
//
// A duplicate waits for the first call's transaction for as long as ctx allows. It then
// replays the result, or runs if that transaction was rolled back. An error marked [Final]
// is stored without fn's rows. Any other error, a panic, a crash or a result that cannot be
// stored rolls everything back, so that a retry runs.
//
// A GORM write that carries fn's context and is not in tx gets [ErrOutsideTx].
//
// If ctx is cancelled while fn runs, DoTx still commits if fn succeeds within one lease. It
// allows five seconds for the commit. On a WithTx store it works within a savepoint.
func DoTx[T any](ctx context.Context, s *Store, r Request, fn func(ctx context.Context, tx *gorm.DB) (T, error)) (_ Result[T], err error) {
	s = s.joinCurrentTx(ctx)
	ctx, call := s.observeCall(ctx, "DoTx")
	defer call.end(&err)
	if s.err != nil {
		return Result[T]{}, s.err
	}
	req, err := newAcquireRequest[T](ctx, s, r)
	if err != nil {
		return Result[T]{}, err
	}
	retrier := s.engine.NewTxRetrier(ctx)
	for {
		execution, existing, err := s.engine.AcquireTx(ctx, req)
		if err != nil {
			return Result[T]{}, err
		}
		if execution == nil {
			return replayResult[T](call, r.Key, existing)
		}
		attempt := runTxAttempt(s, execution, fn)
		switch {
		case attempt.winner.Record != nil:
			return replayResult[T](call, r.Key, attempt.winner)
		case attempt.result.Written:
			return buildResult(ctx, call, r.Key, attempt.returned, attempt.result)
		case errors.Is(attempt.finishErr, ErrUnavailable) || !retrier.WaitForRetry(execution.Transaction, attempt.fnErr):
			return Result[T]{}, attempt.buildError(execution)
		}
	}
}

// txAttempt is one run of fn in a transaction that has ended.
type txAttempt[T any] struct {
	returned fnResult[T]
	fnErr    error
	// result, winner and finishErr are the results of TxExecution.Finish.
	result    engine.CallResult
	winner    engine.Existing
	finishErr error
}

func runTxAttempt[T any](s *Store, execution *engine.TxExecution, fn func(context.Context, *gorm.DB) (T, error)) (a txAttempt[T]) {
	defer execution.Close()
	value, fnErr := fn(execution.Context(), execution.DB())
	a.returned, a.fnErr = encodeResult(s, value, fnErr), fnErr
	a.result, a.winner, a.finishErr = execution.Finish(a.returned.completion)
	return a
}

// buildError returns the error of an attempt that has not committed. If fn has failed, its error
// says more than a failure to roll its rows back.
func (a txAttempt[T]) buildError(execution *engine.TxExecution) error {
	if a.returned.completion.Outcome != model.NoOutcome {
		return a.finishErr
	}
	isAborted := errors.Is(a.finishErr, ErrTxAborted) || execution.HasConflict(a.fnErr)
	if isAborted && !errors.Is(a.returned.err, ErrTxAborted) {
		return abortedError{a.returned.err}
	}
	return a.returned.err
}
