package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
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
	"github.com/idempotency/idempotency/repository/memrepo"
)

var errFn = errors.New("the work failed")

// spy is a memory repository that counts reads and can fail writes.
type spy struct {
	*memrepo.Repository
	readCount atomic.Int32
	fail      func(*model.Record) (before, after error)
}

func (s *spy) injectFaults(r *model.Record) (before, after error) {
	if s.fail == nil {
		return nil, nil
	}
	return s.fail(r)
}

func (s *spy) Get(ctx context.Context, ids []model.ID) ([]repository.Entry, error) {
	s.readCount.Add(1)
	return s.Repository.Get(ctx, ids)
}

func (s *spy) Put(ctx context.Context, records []*model.Record) ([]repository.Entry, error) {
	before, after := s.injectFaults(records[0])
	if before != nil {
		return nil, before
	}
	entries, err := s.Repository.Put(ctx, records)
	return entries, errors.Join(err, after)
}

func (s *spy) Swap(ctx context.Context, changes []repository.Change) ([]repository.Entry, error) {
	if before, _ := s.injectFaults(changes[0].Next); before != nil {
		return nil, before
	}
	return s.Repository.Swap(ctx, changes)
}

func newSpy() *spy { return &spy{Repository: memrepo.New(nil)} }

func newStore(t *testing.T, repo repository.Repository, o idempotency.Options) *idempotency.Store {
	if o.Logger == nil {
		o.Logger = slog.New(slog.DiscardHandler)
	}
	s, err := idempotency.New(repo, &o)
	require.NoError(t, err)
	return s
}

func doReturning[T any](t *testing.T, s *idempotency.Store, key string, value T, err error) (idempotency.Result[T], error) {
	return idempotency.Do(t.Context(), s, idempotency.Request{Key: key}, func(context.Context) (T, error) { return value, err })
}

// getStatus returns key's status, or "" if it is free.
func getStatus(t *testing.T, s *idempotency.Store, key string) idempotency.Status {
	t.Helper()
	r, err := s.Get(t.Context(), key)
	if !errors.Is(err, idempotency.ErrNotFound) {
		require.NoError(t, err)
	}
	return r.Status
}

// logBuffer collects what a store logs from any goroutine.
type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (l *logBuffer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

func TestCheckKey_RejectsInvalidKeyAndScopeBeforeIO(t *testing.T) {
	s := newStore(t, struct{ repository.Repository }{}, idempotency.Options{}) // Any I/O would panic.
	for text, reason := range map[string]string{
		strings.Repeat("é", 501): "longer than", strings.Repeat("x", 1<<20): "longer than", "": "empty",
		"\t \n\u00a0\u3000": "white space", "a\x00b": "NUL", "a\xffb": "UTF-8", "\xed\xa0\x80": "UTF-8",
	} {
		for what, call := range map[string]struct {
			s   *idempotency.Store
			key string
		}{"key": {s, text}, "scope": {s.Scope(text).Scope("inner"), "k"}} {
			_, exists := call.s.Exists(t.Context(), call.key)
			_, reserve := call.s.TryReserve(t.Context(), call.key)
			_, all := call.s.ReserveAll(t.Context(), []string{"fine", call.key})
			_, get := call.s.Get(t.Context(), call.key)
			_, run := doReturning(t, call.s, call.key, 0, nil)
			for _, err := range []error{exists, reserve, all, get, run, call.s.Store(t.Context(), call.key), call.s.Free(t.Context(), call.key)} {
				require.ErrorIs(t, err, idempotency.ErrInvalidKey)
				require.ErrorContains(t, err, "the "+what)
				require.ErrorContains(t, err, reason)
			}
		}
	}
	tooDeep := s.Scope(strings.Repeat("a", 200)).Scope(strings.Repeat("b", 56))
	require.ErrorContains(t, tooDeep.Store(t.Context(), "k"), "longer than 255")
}

func TestNew_RejectsNegativeOptions(t *testing.T) {
	for _, o := range []idempotency.Options{{TTL: -1}, {Lease: -1}, {Wait: -1}, {RerunWindow: -1}, {MaxResult: -1}} {
		_, err := idempotency.New(newSpy(), &o)
		require.ErrorContains(t, err, "negative")
	}
	s := newStore(t, newSpy(), idempotency.Options{})
	_, err := idempotency.Do[int](t.Context(), s, idempotency.Request{Key: "k", TTL: -1}, nil)
	require.ErrorContains(t, err, "negative")
	require.ErrorContains(t, s.Sweep(t.Context(), 0), "positive")
}

func TestErrConflict_MatchesOnlyErrNoResult(t *testing.T) {
	require.ErrorIs(t, idempotency.ErrNoResult, idempotency.ErrConflict)
	for _, err := range []error{idempotency.ErrInProgress, idempotency.ErrAbandoned, idempotency.ErrMismatch, idempotency.ErrLeaseLost} {
		require.NotErrorIs(t, err, idempotency.ErrConflict)
	}
}

// interleavedRepo lets another call in between a write and its reading back.
type interleavedRepo struct {
	repository.Repository
	between func(*model.Record)
}

func (o interleavedRepo) Put(ctx context.Context, records []*model.Record) ([]repository.Entry, error) {
	if _, err := o.Repository.Put(ctx, records); err != nil {
		return nil, err
	}
	o.between(records[0])
	return o.Repository.Put(ctx, records)
}

func TestDo_ReleaseFollowedByNextOwnerIsNotLeaseLost(t *testing.T) {
	repo := newSpy()
	s := newStore(t, interleavedRepo{repo, func(r *model.Record) {
		for range 2 { // These are the next holder and one that takes over from it.
			if r.State == model.Released {
				_, err := idempotency.Do(t.Context(), newStore(t, repo, idempotency.Options{}), idempotency.Request{Key: "k", Rerun: true},
					func(context.Context) (int, error) { return 0, context.Canceled })
				assert.Equal(t, context.Canceled, err)
			}
		}
	}}, idempotency.Options{})
	_, err := doReturning(t, s, "k", 0, idempotency.Retryable(errFn))
	assert.EqualError(t, err, errFn.Error())
}

func TestDo_ReservationFreedBeforeReplyIsNotConflict(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		repo, freed := newSpy(), map[model.Text]bool{}
		s := newStore(t, interleavedRepo{repo, func(r *model.Record) {
			if !freed[r.Key] {
				freed[r.Key] = true
				time.Sleep(time.Minute)
				assert.NoError(t, newStore(t, repo, idempotency.Options{}).Free(t.Context(), string(r.Key)))
			}
		}}, idempotency.Options{})
		won, err := s.TryReserve(t.Context(), "reserved")
		require.NoError(t, err)
		assert.True(t, won)
		got, err := doReturning(t, s, "k", 7, nil)
		require.NoError(t, err)
		assert.Equal(t, idempotency.Result[int]{Value: 7, Stored: true}, got)
	})
}

func TestDo_WaitersShareOnePoller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		repo := newSpy()
		owner, waiter := newStore(t, repo, idempotency.Options{}), newStore(t, repo, idempotency.Options{Wait: time.Minute})
		var wg sync.WaitGroup
		wg.Go(func() {
			_, _ = idempotency.Do(t.Context(), owner, idempotency.Request{Key: "k"}, func(context.Context) (int, error) {
				time.Sleep(10 * time.Second)
				return 1, nil
			})
		})
		for range 1000 {
			time.Sleep(time.Millisecond) // They start apart, so that their polls could not share a statement.
			wg.Go(func() {
				got, err := doReturning(t, waiter, "k", 2, nil)
				assert.NoError(t, err)
				assert.Equal(t, 1, got.Value)
			})
		}
		wg.Wait()
		assert.Less(t, repo.readCount.Load(), int32(120))
	})
}

func TestSweep_PurgesUntilCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStore(t, newSpy(), idempotency.Options{TTL: 90 * time.Second})
		require.NoError(t, s.Store(t.Context(), "k"))
		ctx, cancel := context.WithTimeout(t.Context(), 150*time.Second)
		defer cancel()
		require.NoError(t, s.Sweep(ctx, time.Minute))
		for r, err := range s.List(t.Context()) {
			require.NoError(t, err)
			t.Errorf("%v was not purged", r)
		}
	})
}

func TestObserver_GetsEachOutcome(t *testing.T) {
	var seen []string
	s := newStore(t, newSpy(), idempotency.Options{Observer: func(ctx context.Context, call string) (context.Context, func(idempotency.Outcome)) {
		return ctx, func(o idempotency.Outcome) { seen = append(seen, fmt.Sprint(call, " ", o)) }
	}})
	_, _ = idempotency.Do(t.Context(), s, idempotency.Request{Key: "k"}, func(context.Context) (int, error) {
		_, err := doReturning(t, s, "k", 0, nil)
		return 0, idempotency.Retryable(err) // The inner refusal is this work's failure, not its outcome.
	})
	_, _ = doReturning(t, s, "k", 1, nil)
	_, _ = doReturning(t, s, "k", 1, nil)
	_, _ = idempotency.Do[int](t.Context(), s, idempotency.Request{Key: "k", Payload: 1}, nil)
	_, _ = s.TryReserve(t.Context(), "k")
	assert.Panics(t, func() { _, _ = idempotency.Do[int](t.Context(), s, idempotency.Request{Key: "p"}, nil) })
	_, _ = doReturning(t, s, "p", 1, nil)
	_, _ = doReturning(t, s, "unknown", 1, errFn)
	_, _ = s.Exists(t.Context(), "k")
	assert.Equal(t, []string{
		"Do in_progress", "Do error", "Do new", "Do replayed", "Do mismatch", "TryReserve conflict",
		"Do abandoned", "Do abandoned", "Do abandoned", "Exists ok",
	}, seen)
}
