package idempotency

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// Status is the condition of a stored record.
type Status = model.Status

// The statuses. A flow that is going to be resumed is running. A released or expired record
// counts as absent, and stays only until it is purged.
const (
	StatusRunning   = model.StatusRunning
	StatusWaiting   = model.StatusWaiting
	StatusAbandoned = model.StatusAbandoned
	StatusDone      = model.StatusDone
	StatusReleased  = model.StatusReleased
	StatusExpired   = model.StatusExpired
)

// Record describes a key. A time that does not apply is zero.
type Record struct {
	Key     string
	Scopes  []string // The outermost scope comes first.
	Status  Status
	Attempt int
	// Replayable means that a value or a final error is stored.
	Replayable bool
	// Result is the value as the codec wrote it, and Err is the final error. Only Get sets them.
	Result Raw
	Err    *FinalError

	// Label and TraceID say what running or abandoned work is, and Cause is the error that
	// ended its last attempt. See Request.Label and WithTraceID.
	Label, TraceID, Cause string
	// Kind is "http" or "grpc" for a key of package idemhttp or idemgrpc, whose result must come
	// from that package's EncodeResponse. List sets it only for a key that is not finished.
	Kind string
	// Flow is set for an unfinished flow.
	Flow *FlowState
	// Encrypted means that List could not decrypt the fields above.
	Encrypted bool

	CreatedAt, LeaseUntil, ExpiresAt time.Time

	payloadHash string
}

// DeriveKey returns the key that the record's work passed to its provider: what the function
// DeriveKey returned for step or, in an unfinished flow, the key of the last Step with that name.
// It returns "" if the flow has not reached such a step, or if the record was released or redacted.
func (r Record) DeriveKey(step string) string {
	if r.Flow != nil {
		for _, state := range slices.Backward(r.Flow.Steps) {
			if state.Name == step {
				return state.Key
			}
		}
		return ""
	}
	if r.Status == StatusReleased || r.Status == StatusDone && r.payloadHash == "" {
		return ""
	}
	return engine.DeriveKey(&model.Record{ID: model.NewID(r.Scopes, r.Key), PayloadHash: model.Bytes(r.payloadHash)}, step)
}

// Get returns key's live record, or ErrNotFound. A flow's record is in the scope that is
// named after the flow.
func (s *Store) Get(ctx context.Context, key string) (r Record, err error) {
	s = s.joinCurrentTx(ctx)
	err = s.runObserved(ctx, "Get", func(ctx context.Context) error {
		found, err := s.readEntry(ctx, key)
		if err != nil {
			return err
		}
		if !found.Live() {
			return newKeyError(key, model.StatusAbsent)
		}
		existing, decodeErr := s.engine.Decode(found)
		r, err = s.describeRecord(ctx, existing, key, slices.Clone(s.scopes))
		err = cmp.Or(decodeErr, err)
		switch {
		case err != nil:
		case found.Outcome == model.Value:
			r.Result = bytes.Clone(existing.Data)
		case found.Outcome == model.FinalError:
			r.Err, err = decodeFinal(existing.Data)
		}
		return err
	})
	return r, err
}

func (s *Store) readEntry(ctx context.Context, key string) (repository.Entry, error) {
	if err := CheckKey(key); err != nil {
		return repository.Entry{}, err
	}
	return s.engine.Get(ctx, model.NewID(s.scopes, key))
}

// describeRecord returns what a record's columns and its note or journal say.
func (s *Store) describeRecord(ctx context.Context, existing engine.Existing, key string, scopes []string) (r Record, err error) {
	r = Record{
		Key: key, Scopes: scopes, Status: existing.Status, Attempt: int(existing.Attempt),
		Replayable: existing.Outcome.HasValue(), CreatedAt: time.UnixMicro(existing.CreatedAt).UTC(),
		Label: existing.Note.Label, TraceID: existing.Note.TraceID, Cause: existing.Note.Cause,
		payloadHash: string(existing.PayloadHash),
	}
	r.Kind, _ = findResultKind(existing)
	switch {
	case existing.State == model.Running:
		r.LeaseUntil = time.UnixMicro(existing.LeaseUntil).UTC()
	case existing.ExpiresAt < model.Unfinished:
		r.ExpiresAt = time.UnixMicro(existing.ExpiresAt).UTC()
	}
	if engine.IsResumable(existing.Record) {
		r.Flow, err = s.describeStoredFlow(ctx, existing)
	}
	return r, err
}
