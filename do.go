package idempotency

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/idempotency/idempotency/internal/canon"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/sqltx"
	"github.com/idempotency/idempotency/model"
)

// Request names a piece of work.
type Request struct {
	Key string
	// Payload is what the key stands for. Only its hash is stored: of the bytes if it is a
	// []byte, and otherwise of its JSON, with members in any order. A value that JSON would
	// not hold whole, such as one with unexported fields, gets ErrInvalidPayload.
	Payload any
	// Rerun lets a retry run abandoned work again, within the store's RerunWindow. Set it if
	// the work is safe to repeat, as it is when a provider is given DeriveKey. All callers of
	// a key should agree on it.
	Rerun bool
	// TTL replaces the store's TTL, unless it is 0.
	TTL time.Duration
	// Wait replaces the store's Wait, unless it is 0. A negative Wait means not at all.
	Wait time.Duration
	// Label tells an operator what the work is, such as "refund". It is kept while the key
	// is running or abandoned.
	Label string
	// Isolation replaces the store's Isolation for DoTx, unless it is 0. If the call joins a
	// transaction, it fails unless that is known to have at least this level.
	Isolation sql.IsolationLevel
}

// Do runs fn at most once for r's key, and stores what it returns for later calls to
// replay. The first caller gets the value as a replay does, through the codec.
//
// What fn returns decides what a retry gets:
//   - After a value or an error marked [Final], it gets the same again.
//   - After an error marked [Retryable], it runs fn.
//   - After any other error, a panic or a crash, nobody knows whether the work happened. The
//     retry gets ErrAbandoned, or runs fn again if it sets Rerun.
//
// While fn runs, a duplicate waits for up to Wait and then gets ErrInProgress. If another
// call may have taken the key, fn's context is cancelled and Do returns ErrLeaseLost, unless
// fn's result still reaches the record first.
//
// The result is written even if ctx has ended. If that takes over five seconds, Do returns
// it with Stored false and goes on writing in the background; see [Store.Drain]. A result
// that cannot be stored is also returned with Stored false, and its key stays taken.
func Do[T any](ctx context.Context, s *Store, r Request, fn func(context.Context) (T, error)) (_ Result[T], err error) {
	s = s.joinCurrentTx(ctx)
	ctx, call := s.observeCall(ctx, "Do")
	defer call.end(&err)
	if err := call.admit(ctx); err != nil {
		return Result[T]{}, err
	}
	req, err := newAcquireRequest[T](ctx, s, r)
	if err != nil {
		return Result[T]{}, err
	}
	execution, existing, err := s.engine.Acquire(ctx, req)
	if err != nil {
		return Result[T]{}, err
	}
	if execution == nil {
		return replayResult[T](call, r.Key, existing)
	}
	defer execution.Close()

	call.watchExecution(execution)
	value, fnErr := fn(sqltx.LeaveTx(execution.Context()))
	if execution.Deferred() {
		return Result[T]{}, nil
	}
	returned := encodeResult(s, value, fnErr)
	result := execution.Finish(returned.completion)
	if result.Abandoned && !result.LeaseLost && returned.certainty == unmarked {
		s.engine.Log(ctx, slog.LevelWarn, unmarkedWarning, "label", r.Label)
	}
	return buildResult(ctx, call, r.Key, returned, result)
}

const unmarkedWarning = "idempotency: the work returned an error with no mark, so its key is now abandoned: " +
	"mark the error Retryable if nothing happened, or Final if it is the lasting answer, " +
	"or set Rerun if the work is safe to repeat"

// newAcquireRequest checks a request whose result is a T.
func newAcquireRequest[T any](ctx context.Context, s *Store, r Request) (*engine.AcquireRequest, error) {
	record, err := s.newRecord(r.Key)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(checkNotNegative("Request.TTL", r.TTL), checkType[T](s)); err != nil {
		return nil, err
	}
	hash, err := canon.Value(r.Payload)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalidPayload, err)
	}
	record.PayloadHash = hash[:]
	traceID, _ := ctx.Value(traceIDKey{}).(string)
	return &engine.AcquireRequest{
		Record: record,
		Note:   engine.Note{Label: engine.Sanitize(r.Label), TraceID: engine.Sanitize(traceID), Kind: selectNoteKind(ctx, r.Label)},
		Rerun:  r.Rerun,
		TTL:    cmp.Or(r.TTL, s.opts.TTL),
		Wait:   cmp.Or(r.Wait, s.opts.Wait),

		Isolation: r.Isolation,
	}, nil
}

// replayResult answers a call that found another call's record.
func replayResult[T any](call *observedCall, key string, existing engine.Existing) (Result[T], error) {
	var err error
	switch {
	case existing.Mismatch:
		call.outcome, err = OutcomeMismatch, ErrMismatch
	case existing.Status != StatusDone:
		call.outcome, err = describeStatus(existing.Status)
	default:
		var replay fnResult[T]
		replay, err = decodeResult[T](call.store, existing.Outcome, existing.Data)
		if err != nil {
			call.outcome = OutcomeConflict
			break
		}
		if replay.final != nil {
			replay.final.committed = true
		}
		call.outcome = OutcomeReplayed
		return Result[T]{Value: replay.value, Replayed: true, Stored: true}, replay.err
	}
	return Result[T]{}, &KeyError{Key: key, Err: err}
}

// buildResult answers a call whose own fn has run.
func buildResult[T any](ctx context.Context, call *observedCall, key string, returned fnResult[T], result engine.CallResult) (Result[T], error) {
	s := call.store
	call.outcome = outcomeOfExecution(returned.completion, result)
	switch {
	case result.LeaseLost:
		return Result[T]{Value: returned.value}, errors.Join(&KeyError{Key: key, Err: ErrLeaseLost}, isolateUnstoredError(returned.err))
	case returned.completion.Outcome == model.NoOutcome:
		return Result[T]{}, returned.err
	case returned.completion.Err != nil:
		s.warnNotStored(ctx, returned.completion.Err)
	case returned.final != nil:
		returned.final.committed = result.Stored && !s.engine.InTx()
	}
	return Result[T]{Value: returned.value, Stored: result.Stored}, returned.err
}

func (s *Store) warnNotStored(ctx context.Context, cause error) {
	if _, isJSON := s.opts.Codec.(jsonCodec); !isJSON && !errors.Is(cause, ErrResultTooLarge) {
		cause = fmt.Errorf("the codec failed with a %T", cause) // Its message may quote the result.
	}
	s.engine.Log(ctx, slog.LevelWarn, "idempotency: a result cannot be stored, so retries get ErrNoResult", "error", cause)
}
