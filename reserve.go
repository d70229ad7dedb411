package idempotency

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
)

// MaxKeys is the most keys that one call to ReserveAll or Import takes.
const MaxKeys = 1_000_000

// TryReserve takes key, and reports false if it has a live record. Of all callers in all
// processes, one gets true. After an error the key is not left taken: if the write may have
// committed, it is released, in the background if need be.
func (s *Store) TryReserve(ctx context.Context, key string) (bool, error) {
	result, err := s.reserveKey(ctx, "TryReserve", key)
	return result.Applied, err
}

// Store records key as used. If it already is, nothing changes, not even its expiry.
func (s *Store) Store(ctx context.Context, key string) error {
	_, err := s.reserveKey(ctx, "Store", key)
	return err
}

// Exists reports whether key has a live record. Another caller can take the key a moment
// later, so use TryReserve to decide whether to run.
func (s *Store) Exists(ctx context.Context, key string) (exists bool, err error) {
	s = s.joinCurrentTx(ctx)
	err = s.runObserved(ctx, "Exists", func(ctx context.Context) error {
		found, err := s.readEntry(ctx, key)
		exists = found.Live()
		return err
	})
	return exists, err
}

// Command is a command that carries its own key.
type Command interface{ IdempotencyKey() string }

// Intercept returns a handler that reserves the command's key and then calls next, at most
// once: the key stays taken even if next fails. A duplicate gets a *KeyError that is
// ErrConflict, or ErrInProgress or ErrAbandoned if Do has the key.
func Intercept[C Command, R any](s *Store, next func(context.Context, C) (R, error)) func(context.Context, C) (R, error) {
	return func(ctx context.Context, command C) (result R, err error) {
		key := command.IdempotencyKey()
		reservation, err := s.reserveKey(ctx, "Intercept", key)
		if err := checkApplied(key, reservation, err); err != nil {
			return result, err
		}
		result, err = next(ctx, command)
		return result, isolateError(err)
	}
}

func (s *Store) reserveKey(ctx context.Context, callName, key string) (_ engine.WriteResult, err error) {
	s = s.joinCurrentTx(ctx)
	ctx, call := s.observeCall(ctx, callName)
	defer call.end(&err)
	if err := call.admit(ctx); err != nil {
		return engine.WriteResult{}, err
	}
	record, err := s.newRecord(key)
	if err != nil {
		return engine.WriteResult{}, err
	}
	results, err := s.engine.Reserve(ctx, s.opts.TTL, record)
	if err != nil {
		return engine.WriteResult{}, err
	}
	call.outcome = outcomeOfReservation(results[0])
	return results[0], nil
}

func outcomeOfReservation(result engine.WriteResult) Outcome {
	if result.Applied {
		return OutcomeNew
	}
	outcome, _ := describeStatus(result.Status)
	return outcome
}

// ReserveAll is TryReserve for a list of up to MaxKeys keys. It gives each key OutcomeNew or
// OutcomeConflict, or OutcomeInProgress or OutcomeAbandoned if Do has it. A repeat within
// the list is never new. One invalid key refuses the list, and after any error none of the
// keys is left taken.
func (s *Store) ReserveAll(ctx context.Context, keys []string) (outcomes []Outcome, err error) {
	s = s.joinCurrentTx(ctx)
	err = s.runObserved(ctx, "ReserveAll", func(ctx context.Context) error {
		list, err := s.newKeyList(len(keys), func(i int) string { return keys[i] })
		if err != nil {
			return err
		}
		results, err := s.engine.Reserve(ctx, s.opts.TTL, list.records...)
		if err == nil {
			outcomes = list.buildOutcomes(results)
		}
		return err
	})
	return outcomes, err
}

// UsedKey is a key that another system has seen.
type UsedKey struct {
	Key string
	At  time.Time
}

// Import records keys as used at their own times, so that each lives for what is left of
// the store's TTL. It never changes a live record, and may be repeated. Its outcomes are
// those of ReserveAll, or OutcomeExpired. Package importer feeds it from a table.
func (s *Store) Import(ctx context.Context, keys []UsedKey) (outcomes []Outcome, err error) {
	s = s.joinCurrentTx(ctx)
	err = s.runObserved(ctx, "Import", func(ctx context.Context) error {
		list, err := s.newKeyList(len(keys), func(i int) string { return keys[i].Key })
		if err != nil {
			return err
		}
		for _, r := range list.records {
			r.CreatedAt = math.MinInt64
		}
		for i, k := range keys { // If a key is repeated, its latest time counts.
			r := list.records[list.index[i]]
			r.CreatedAt = max(r.CreatedAt, k.At.UnixMicro())
		}
		results, err := s.engine.Import(ctx, s.opts.TTL, list.records)
		if err == nil {
			outcomes = list.buildOutcomes(results)
		}
		return err
	})
	return outcomes, err
}

// keyList is a list of keys with one record for each distinct key.
type keyList struct {
	records []*model.Record
	index   []int // It has the index of each key's record.
}

func (s *Store) newKeyList(n int, key func(int) string) (keyList, error) {
	if n > MaxKeys {
		return keyList{}, fmt.Errorf("idempotency: the list has %d keys, and may have %d: split it", n, MaxKeys)
	}
	list := keyList{records: make([]*model.Record, 0, n), index: make([]int, n)}
	seen := make(map[string]int, n)
	for i := range n {
		recordIndex, ok := seen[key(i)]
		if !ok {
			r, err := s.newRecord(key(i))
			if err != nil {
				return list, fmt.Errorf("%w (at index %d)", err, i)
			}
			recordIndex, list.records = len(list.records), append(list.records, r)
			seen[key(i)] = recordIndex
		}
		list.index[i] = recordIndex
	}
	return list, nil
}

// buildOutcomes gives each key the outcome of its record. Only a key's first occurrence is new.
func (l keyList) buildOutcomes(results []engine.WriteResult) []Outcome {
	outcomes, nextUnseen := make([]Outcome, len(l.index)), 0
	for i, recordIndex := range l.index {
		outcomes[i] = outcomeOfReservation(results[recordIndex])
		if recordIndex == nextUnseen {
			nextUnseen++
		} else if outcomes[i] == OutcomeNew {
			outcomes[i] = OutcomeConflict
		}
	}
	return outcomes
}
