package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// newOutage returns a repository that refuses the writes for which only is true, from one
// moment after now until another.
func newOutage(from, until time.Duration, only func(*model.Record) bool) *spy {
	repo, start := newSpy(), time.Now()
	repo.fail = func(r *model.Record) (before, after error) {
		if since := time.Since(start); from <= since && since < until && only(r) {
			before = repository.ErrUnavailable
		}
		return before, nil
	}
	return repo
}

func matchAllWrites(*model.Record) bool { return true }

// doSleeping runs work that takes d, unless it is cancelled.
func doSleeping(ctx context.Context, s *idempotency.Store, r idempotency.Request, d time.Duration) (idempotency.Result[int], error) {
	return idempotency.Do(ctx, s, r, func(ctx context.Context) (int, error) {
		select {
		case <-time.After(d):
			return 7, nil
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	})
}

func TestDo_WritesResultAfterOutageAndKeepsLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		repo, start := newOutage(0, time.Hour, func(r *model.Record) bool { return r.State == model.Done }), time.Now()
		s := newStore(t, repo, idempotency.Options{})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		got, err := doSleeping(ctx, s, idempotency.Request{Key: "k"}, 0)
		require.NoError(t, err)
		assert.Equal(t, idempotency.Result[int]{Value: 7}, got)
		assert.Equal(t, 5*time.Second, time.Since(start))

		time.Sleep(50 * time.Minute)
		assert.Equal(t, idempotency.StatusRunning, getStatus(t, s, "k"))
		require.ErrorIs(t, s.Drain(ctx), context.DeadlineExceeded)
		require.NoError(t, s.Drain(t.Context()))
		got, err = doReturning(t, s, "k", 8, nil)
		require.NoError(t, err)
		assert.Equal(t, idempotency.Result[int]{Value: 7, Replayed: true, Stored: true}, got)
	})
}

func TestDo_EveryCompletionOutlastsOutage(t *testing.T) {
	for failure, expected := range map[error]idempotency.Status{
		idempotency.Retryable(errFn): "", idempotency.Final(errFn): idempotency.StatusDone, errFn: idempotency.StatusAbandoned,
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newStore(t, newOutage(time.Second, time.Hour, matchAllWrites), idempotency.Options{})
			_, err := idempotency.Do(t.Context(), s, idempotency.Request{Key: "k"}, func(context.Context) (int, error) {
				time.Sleep(2 * time.Second)
				return 0, failure
			})
			require.ErrorIs(t, err, errFn)
			require.NoError(t, s.Drain(t.Context()))
			assert.Equal(t, expected, getStatus(t, s, "k"))
		})
	}
}

func TestDrain_ReportsDroppedResultAndKeyStaysTaken(t *testing.T) {
	for expected, rejects := range map[error]func(*model.Record) bool{
		idempotency.ErrNoResult:  func(r *model.Record) bool { return r.Outcome == model.Value },
		idempotency.ErrAbandoned: func(r *model.Record) bool { return r.State == model.Done },
	} {
		synctest.Test(t, func(t *testing.T) {
			repo := newSpy()
			repo.fail = func(r *model.Record) (before, after error) {
				if rejects(r) {
					before = errors.New("permission denied")
				}
				return before, nil
			}
			s := newStore(t, repo, idempotency.Options{})
			got, err := doReturning(t, s, "k", 7, nil)
			require.NoError(t, err)
			assert.Equal(t, idempotency.Result[int]{Value: 7}, got)
			require.ErrorContains(t, s.Drain(t.Context()), "1 results or releases could not be written")
			require.NoError(t, s.Drain(t.Context()), "a dropped result is reported once")
			time.Sleep(time.Minute)
			_, err = doReturning(t, s, "k", 8, nil)
			require.ErrorIs(t, err, expected)
		})
	}
}

func TestDo_RetriesUnclassifiedErrorOnCompletion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		repo, recoveredAt := newSpy(), time.Now().Add(10*time.Minute)
		repo.fail = func(r *model.Record) (before, after error) {
			if r.State == model.Done && time.Now().Before(recoveredAt) {
				before = errors.New("an error that no classifier lists")
			}
			return before, nil
		}
		s := newStore(t, repo, idempotency.Options{})
		_, err := doReturning(t, s, "k", 7, nil)
		require.NoError(t, err)
		require.NoError(t, s.Drain(t.Context()))
		got, err := doReturning(t, s, "k", 8, nil)
		require.NoError(t, err)
		assert.Equal(t, 7, got.Value)
	})
}

func TestReserveAll_FailureReleasesKeys(t *testing.T) {
	for _, n := range []int{1, 4200} {
		synctest.Test(t, func(t *testing.T) {
			repo, recoveredAt := newSpy(), time.Now().Add(70*time.Second)
			repo.fail = func(r *model.Record) (before, after error) {
				switch {
				case time.Now().After(recoveredAt):
				case r.State == model.Released:
					before = repository.ErrUnavailable
				case n == 1 || len(r.Key) == 4 && r.Key >= "4096": // Past the first chunk, replies are lost.
					after = repository.ErrUnavailable
				}
				return before, after
			}
			s, keys := newStore(t, repo, idempotency.Options{}), generateKeys(n)
			_, err := s.ReserveAll(t.Context(), keys)
			require.ErrorIs(t, err, idempotency.ErrUnavailable)
			require.NoError(t, s.Drain(t.Context()))
			outcomes, err := s.ReserveAll(t.Context(), keys)
			require.NoError(t, err)
			assert.NotContains(t, outcomes, idempotency.OutcomeConflict)
		})
	}
}

func generateKeys(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprint(i)
	}
	return keys
}

func TestDo_ReplaysOnReadOnlyServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStore(t, newOutage(time.Second, time.Hour, matchAllWrites), idempotency.Options{})
		_, err := doReturning(t, s, "k", 7, nil)
		require.NoError(t, err)
		time.Sleep(time.Minute)
		got, err := doReturning(t, s, "k", 8, nil)
		require.NoError(t, err)
		assert.Equal(t, 7, got.Value)
		_, err = doReturning(t, s, "new", 8, nil)
		require.ErrorIs(t, err, idempotency.ErrUnavailable)
		require.NoError(t, s.Drain(t.Context()))
	})
}

func TestReserveAll_RejectsListOverLimit(t *testing.T) {
	_, err := newStore(t, newSpy(), idempotency.Options{}).ReserveAll(t.Context(), make([]string, idempotency.MaxKeys+1))
	require.ErrorContains(t, err, "may have 1000000")
}

func TestDo_RejectsNewKeysWhileTooManyWritesArePending(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStore(t, newOutage(0, 6*time.Minute, func(r *model.Record) bool { return r.State == model.Done }), idempotency.Options{})
		result, accepted := make(idempotency.Raw, 1<<20), 0
		for _, key := range generateKeys(70) {
			if _, err := doReturning(t, s, key, result, nil); err != nil {
				require.ErrorIs(t, err, idempotency.ErrUnavailable)
				require.ErrorContains(t, err, "64 MiB")
				break
			}
			accepted++
		}
		assert.Equal(t, 64, accepted)
		require.NoError(t, s.Drain(t.Context()))
		for i, key := range generateKeys(70) {
			got, err := doReturning(t, s, key, idempotency.Raw{}, nil)
			require.NoError(t, err)
			assert.Equal(t, i < accepted, got.Replayed)
		}
	})
}

func TestDo_CancelsFnOnlyIfTakeoverIsAllowed(t *testing.T) {
	for _, c := range []struct {
		request  idempotency.Request
		expected time.Duration // The last renewal is at 10 s.
	}{
		{idempotency.Request{Key: "secret", Rerun: true}, 40 * time.Second},
		{idempotency.Request{Key: "secret", TTL: time.Minute}, 0},
		{idempotency.Request{Key: "secret"}, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			var log logBuffer
			start := time.Now()
			s := newStore(t, newOutage(15*time.Second, 5*time.Minute, matchAllWrites), idempotency.Options{Logger: log.logger()})
			got, err := doSleeping(t.Context(), s, c.request, 10*time.Minute)
			if c.expected == 0 {
				require.NoError(t, err)
				assert.True(t, got.Stored)
			} else {
				require.ErrorIs(t, err, idempotency.ErrLeaseLost)
				assert.Equal(t, c.expected+5*time.Second, time.Since(start), "it then waits for its completion")
			}
			require.NoError(t, s.Drain(t.Context()))
			assert.Equal(t, 1, strings.Count(log.String(), "could not renew"))
			assert.NotContains(t, log.String(), "secret")
		})
	}
}

func TestDo_StopsRenewalsWhenFnIgnoresCancellation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStore(t, newSpy(), idempotency.Options{})
		ctx, cancel := context.WithTimeout(t.Context(), 65*time.Second)
		defer cancel()
		got, err := idempotency.Do(ctx, s, idempotency.Request{Key: "k"}, func(context.Context) (int, error) {
			time.Sleep(95 * time.Second)
			assert.Equal(t, idempotency.StatusRunning, getStatus(t, s, "k"))
			time.Sleep(31 * time.Second)
			assert.Equal(t, idempotency.StatusAbandoned, getStatus(t, s, "k"))
			return 7, nil
		})
		require.NoError(t, err)
		assert.True(t, got.Stored, "a late result still stands")
	})
}

func TestDo_NestedCallDoesNotWaitForOwnKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, r, start := newStore(t, newSpy(), idempotency.Options{Wait: time.Hour}), idempotency.Request{Key: "k"}, time.Now()
		_, err := idempotency.Do(t.Context(), s, r, func(ctx context.Context) (int, error) {
			_, err := idempotency.Do[int](ctx, s, r, nil)
			require.ErrorIs(t, err, idempotency.ErrInProgress)
			return 0, nil
		})
		require.NoError(t, err)
		assert.Zero(t, time.Since(start))
	})
}

// slowRepo is a repository whose writes take a millisecond, and that counts those in flight.
type slowRepo struct {
	repository.Repository
	mu                              sync.Mutex
	inFlight, maxInFlight, putCount int
}

func (s *slowRepo) write(records int) {
	s.mu.Lock()
	s.inFlight++
	s.maxInFlight, s.putCount = max(s.maxInFlight, s.inFlight), s.putCount+records
	s.mu.Unlock()
	time.Sleep(time.Millisecond)
	s.mu.Lock()
	s.inFlight--
	s.mu.Unlock()
}

func (s *slowRepo) Put(ctx context.Context, records []*model.Record) ([]repository.Entry, error) {
	s.write(len(records))
	return s.Repository.Put(ctx, records)
}

func (s *slowRepo) Swap(ctx context.Context, changes []repository.Change) ([]repository.Entry, error) {
	s.write(0)
	return s.Repository.Swap(ctx, changes)
}

func TestDo_BatchesRenewalsAndCompletions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		repo := &slowRepo{Repository: newSpy()}
		s := newStore(t, repo, idempotency.Options{Lease: 3 * time.Second})
		var wg sync.WaitGroup
		for _, key := range generateKeys(2000) {
			wg.Go(func() {
				got, err := doSleeping(t.Context(), s, idempotency.Request{Key: key, Rerun: true}, 7*time.Second)
				assert.NoError(t, err)
				assert.True(t, got.Stored)
			})
		}
		wg.Wait()
		time.Sleep(time.Minute) // This lets the last renewals end.
		assert.LessOrEqual(t, repo.maxInFlight, 8)
	})
}

// rateLimitedRepo is a repository that swaps 4,000 records a second, one statement at a time.
type rateLimitedRepo struct {
	repository.Repository
	lock chan struct{}
}

func (l rateLimitedRepo) Swap(ctx context.Context, changes []repository.Change) ([]repository.Entry, error) {
	l.lock <- struct{}{}
	defer func() { <-l.lock }()
	time.Sleep(time.Duration(len(changes)) * time.Second / 4000)
	return l.Repository.Swap(ctx, changes)
}

func (rateLimitedRepo) Batching() repository.Batching { return repository.Batching{Serial: true} }

func TestDo_KeepsLeasesWhileRenewalsQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStore(t, rateLimitedRepo{newSpy(), make(chan struct{}, 1)}, idempotency.Options{Lease: 3 * time.Second})
		var wg sync.WaitGroup
		for _, key := range generateKeys(7000) { // Each waits for over half its lease.
			wg.Go(func() {
				_, err := doSleeping(t.Context(), s, idempotency.Request{Key: key, Rerun: true}, 8*time.Second)
				assert.NoError(t, err)
			})
		}
		wg.Wait()
		time.Sleep(time.Minute) // This lets the last renewals end.
	})
}

func TestStore_DecoratorSeesEveryReservation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		repo := &slowRepo{Repository: newSpy()}
		s := newStore(t, repo, idempotency.Options{TTL: time.Hour})
		for _, key := range generateKeys(100) {
			require.NoError(t, s.Store(t.Context(), key))
		}
		assert.Equal(t, 100, repo.putCount)
	})
}

func TestPurge_RunsInBackgroundAndKeepsAbandonedKeys(t *testing.T) {
	for _, manual := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			var log logBuffer
			s := newStore(t, newSpy(), idempotency.Options{TTL: time.Minute, ManualPurge: manual, Logger: log.logger()})
			_, _ = doReturning(t, s, "abandoned", 0, idempotency.Unknown(errFn))
			for _, key := range generateKeys(600) {
				require.NoError(t, s.Store(t.Context(), key))
				time.Sleep(time.Second)
			}
			counts, err := s.Stats(t.Context())
			require.NoError(t, err)
			assert.Equal(t, manual, counts[idempotency.StatusExpired] > 10, counts)
			assert.EqualValues(t, 1, counts[idempotency.StatusAbandoned])
			assert.Empty(t, log.String())
		})
	}
}

type noDeleteRepo struct {
	repository.Repository
	purgeCount atomic.Int32
}

func (r *noDeleteRepo) Purge(context.Context) iter.Seq2[repository.Purged, error] {
	r.purgeCount.Add(1)
	return func(yield func(repository.Purged, error) bool) {
		yield(repository.Purged{}, errors.New("DELETE denied"))
	}
}

func TestPurge_PausesWithoutDeletePrivilege(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log logBuffer
		repo := &noDeleteRepo{Repository: newSpy()}
		s := newStore(t, repo, idempotency.Options{Logger: log.logger()})
		for _, key := range generateKeys(10) {
			time.Sleep(time.Minute)
			require.NoError(t, s.Store(t.Context(), key))
		}
		assert.EqualValues(t, 1, repo.purgeCount.Load())
		assert.Regexp(t, "ManualPurge.*DELETE denied", log.String())
	})
}
