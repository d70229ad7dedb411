package idempotency

import (
	"context"
	"errors"
	"fmt"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/flow"
	"github.com/idempotency/idempotency/internal/response"
	"github.com/idempotency/idempotency/model"
)

// Resolution says what becomes of an abandoned key. The zero Resolution leaves it as it is.
type Resolution struct {
	// apply changes existing, whose scopes are given, by compare-and-swap.
	apply func(ctx context.Context, s *Store, existing engine.Existing, scopes []string) (engine.WriteResult, error)
}

// ResolveDone says that the key's work happened. Retries replay value for the store's TTL, so it
// must have the type that the work returns. For a key of package idemhttp or idemgrpc, value is
// the Raw from that package's EncodeResponse, and any other is rejected. With a nil Raw, retries
// get ErrNoResult.
func ResolveDone[T any](value T) Resolution {
	return Resolution{func(ctx context.Context, s *Store, existing engine.Existing, _ []string) (engine.WriteResult, error) {
		if err := checkType[T](s); err != nil {
			return engine.WriteResult{}, err
		}
		_, completion := encodeValue(s, value)
		return s.storeResult(ctx, existing, completion, response.KindOf(completion.Data))
	}}
}

// ResolveFinal says that the key's work ended with a lasting error, such as a declined card.
// Retries replay it as if the work had returned Final(err). An adapter's key takes ResolveDone
// with an error response instead.
func ResolveFinal(err error) Resolution {
	return Resolution{func(ctx context.Context, s *Store, existing engine.Existing, _ []string) (engine.WriteResult, error) {
		if err == nil {
			return engine.WriteResult{}, errors.New("idempotency: ResolveFinal: err is nil")
		}
		finalErr := err
		if classifyError(err).final == nil {
			finalErr = Final(err)
		}
		result := encodeResult(s, Raw(nil), finalErr)
		return s.storeResult(ctx, existing, result.completion, response.KindOf(result.final.Detail))
	}}
}

// ResolveFree says that the key's work did not happen, so that a retry runs it. It is rejected for a flow.
func ResolveFree() Resolution {
	return Resolution{func(ctx context.Context, s *Store, existing engine.Existing, _ []string) (engine.WriteResult, error) {
		if engine.IsResumable(existing.Record) {
			return engine.WriteResult{}, errors.New("idempotency: the key is an unfinished flow, whose steps would run again if it were freed: resume it or mark it done")
		}
		return s.engine.Free(ctx, existing)
	}}
}

// ResolveResume lets a flow go on, as Store.Resume does. It is rejected for any other key.
func ResolveResume() Resolution {
	return Resolution{func(ctx context.Context, s *Store, existing engine.Existing, scopes []string) (engine.WriteResult, error) {
		if !engine.IsResumable(existing.Record) || len(scopes) == 0 {
			return engine.WriteResult{}, errors.New("idempotency: the key is not a flow's, so it has nothing to resume: free it or mark it done")
		}
		return flow.Resume(ctx, s.engine, existing, scopes[len(scopes)-1])
	}}
}

// storeResult completes existing, unless its caller could not replay a result of this kind.
func (s *Store) storeResult(ctx context.Context, existing engine.Existing, c engine.Completion, kind string) (engine.WriteResult, error) {
	if c.Err != nil {
		return engine.WriteResult{}, fmt.Errorf("idempotency: the result cannot be stored: %w", c.Err)
	}
	expectedKind, isKnown := findResultKind(existing)
	if isKnown && c.Outcome.HasValue() && kind != expectedKind {
		return engine.WriteResult{}, fmt.Errorf("idempotency: the key's caller could not replay the result: expected %s, got %s", describeKind(expectedKind), describeKind(kind))
	}
	return s.engine.SetResult(ctx, existing, c, s.opts.TTL)
}

// valueKind is the note's kind for a call of Do whose label starts like an adapter's.
const valueKind = "value"

// selectNoteKind returns the Note.Kind from which findResultKind gets the kind of a call under ctx.
func selectNoteKind(ctx context.Context, label string) string {
	kind := engine.ResultKind(ctx)
	if kind == "" && response.KindOfLabel(label) != "" {
		return valueKind
	}
	return kind
}

// findResultKind returns the kind of result that the caller of a decoded record can replay. It
// is unknown for a record with neither a note nor a result.
func findResultKind(existing engine.Existing) (kind string, isKnown bool) {
	switch {
	case existing.Outcome == model.FinalError:
		final, err := decodeFinal(existing.Data)
		if err != nil {
			return "", false
		}
		return response.KindOf(final.Detail), true
	case existing.Outcome == model.Value:
		return response.KindOf(existing.Data), true
	case existing.Note.Kind == valueKind:
		return "", true
	case existing.Note.Kind != "":
		return existing.Note.Kind, true
	default: // Earlier releases stored no kind, but their adapters' labels have a prefix.
		return response.KindOfLabel(existing.Note.Label), len(existing.Data) > 0
	}
}

func describeKind(kind string) string {
	if kind == "" {
		return "a value or a final error"
	}
	return "a response from idem" + kind + ".EncodeResponse"
}
