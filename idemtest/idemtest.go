// Package idemtest is the conformance suite. A store on any repository must pass all of
// it. Only the tests of transactions and flows depend on what the backend offers.
package idemtest

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/repository"
)

// Instance is one process's view of the storage.
type Instance struct {
	Repository repository.Repository
	// DB is the repository's database if it is a repository.Transactor. Otherwise it is nil.
	DB *gorm.DB
}

// Setup makes empty storage for one test, and returns two instances on it that
// share no connection. They use clock, or the backend's own if that is nil.
type Setup func(t *testing.T, clock func() time.Time) [2]Instance

// Clock is a clock that moves only when told to.
type Clock struct{ micros atomic.Int64 }

// NewClock returns a clock that stands at the start of 2030.
func NewClock() *Clock {
	c := &Clock{}
	c.micros.Store(time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC).UnixMicro())
	return c
}

// Now returns the clock's time.
func (c *Clock) Now() time.Time { return time.UnixMicro(c.micros.Load()).UTC() }

// Advance moves the clock forward by d.
func (c *Clock) Advance(d time.Duration) { c.micros.Add(d.Microseconds()) }

type tests map[string]func(*testing.T, *env)

// Run runs the suite as parallel subtests of t.
func Run(t *testing.T, setup Setup) {
	t.Helper()
	group := func(name string, realClock bool, all tests) {
		for title, test := range all {
			t.Run(name+"/"+title, func(t *testing.T) {
				t.Parallel()
				ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
				defer cancel()
				e := &env{t: t, ctx: ctx}
				if realClock {
					e.on = setup(t, nil)
				} else {
					e.clock = NewClock()
					e.on = setup(t, e.clock.Now)
				}
				e.configure(idempotency.Options{})
				test(t, e)
			})
		}
	}
	group("Keys", true, keyTests())
	group("Expiry", false, expiryTests())
	group("OwnClock", true, ownClockTests())
	group("Do", true, doTests())
	group("Lease", false, leaseTests())
	group("Writes", false, writeTests())
	group("Batches", false, batchTests())
	group("Operating", false, operatingTests())
	group("Cipher", false, cipherTests())
	group("Tx", true, onLedger(withTxTests(), doTxTests(), doBatchTxTests()))
	group("Flow", false, onLedger(flowTests(), stepTests(), recoverTests(), startTests(), awaitTests(), journalTests()))
	group("FlowOwnClock", true, onLedger(flowOwnClockTests()))
}

// env is one test's storage, with a store on each instance.
type env struct {
	t     *testing.T
	ctx   context.Context
	clock *Clock // It is nil if the test uses the backend's own clock.
	on    [2]Instance
	a, b  *idempotency.Store
}

func (e *env) configure(o idempotency.Options) { e.a, e.b = e.store(0, o), e.store(1, o) }

func (e *env) store(instance int, o idempotency.Options) *idempotency.Store {
	o.Logger = slog.New(slog.DiscardHandler)
	o.ManualPurge = true // Some tests count expired records.
	s, err := idempotency.New(e.on[instance].Repository, &o)
	require.NoError(e.t, err)
	e.t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		require.NoError(e.t, s.Drain(ctx))
	})
	return s
}

// race calls fn n times at once, on the two stores in turn.
func (e *env) race(n int, fn func(i int, s *idempotency.Store)) {
	var wg sync.WaitGroup
	start := make(chan struct{})
	for i := range n {
		s := [...]*idempotency.Store{e.a, e.b}[i%2]
		wg.Go(func() {
			<-start
			fn(i, s)
		})
	}
	close(start)
	wg.Wait()
}

func (e *env) reserve(s *idempotency.Store, key string) bool {
	e.t.Helper()
	won, err := s.TryReserve(e.ctx, key)
	require.NoError(e.t, err)
	return won
}

func (e *env) exists(s *idempotency.Store, key string) bool {
	e.t.Helper()
	found, err := s.Exists(e.ctx, key)
	require.NoError(e.t, err)
	return found
}

func (e *env) record(key string) idempotency.Record {
	e.t.Helper()
	r, err := e.b.Get(e.ctx, key)
	require.NoError(e.t, err)
	return r
}

type (
	request = idempotency.Request
	result  = idempotency.Result[string]
)

func ran(value string) result      { return result{Value: value, Stored: true} }
func replayed(value string) result { return result{Value: value, Stored: true, Replayed: true} }

// do runs work that returns value and err.
func (e *env) do(s *idempotency.Store, r request, value string, err error) (result, error) {
	return idempotency.Do(e.ctx, s, r, func(context.Context) (string, error) { return value, err })
}

// gets requires Do, with work that returns "again", to give want.
func (e *env) gets(s *idempotency.Store, r request, want result) {
	e.t.Helper()
	got, err := e.do(s, r, "again", nil)
	require.NoError(e.t, err)
	require.Equal(e.t, want, got)
}

// refused requires Do to give want without running the work.
func (e *env) refused(s *idempotency.Store, r request, want error) {
	e.t.Helper()
	got, err := idempotency.Do(e.ctx, s, r, func(context.Context) (string, error) {
		e.t.Error("the work ran")
		return "", nil
	})
	require.ErrorIs(e.t, err, want)
	require.Zero(e.t, got)
}

// ending makes paused work return the given values, and returns the result of its call.
type ending func(value string, err error) (result, error)

// start begins a call, and returns once its work has called pause.
func (e *env) start(call func(pause func() (string, error)) (result, error)) ending {
	e.t.Helper()
	var value string
	var workErr, err error
	var got result
	began, proceed, returned := make(chan struct{}), make(chan struct{}), make(chan struct{})
	go func() {
		defer close(returned)
		got, err = call(func() (string, error) {
			close(began)
			select {
			case <-proceed:
				return value, workErr
			case <-e.ctx.Done():
				return "", e.ctx.Err()
			}
		})
	}()
	e.t.Cleanup(func() { <-returned })
	select {
	case <-began:
	case <-returned:
		require.Fail(e.t, "the work did not run", "got %v, %v", got, err)
	}
	return func(v string, failure error) (result, error) {
		value, workErr = v, failure
		close(proceed)
		<-returned
		return got, err
	}
}

// hold starts a Do that runs until its ending is called.
func (e *env) hold(s *idempotency.Store, r request) ending {
	e.t.Helper()
	return e.start(func(pause func() (string, error)) (result, error) {
		return idempotency.Do(e.ctx, s, r, func(context.Context) (string, error) { return pause() })
	})
}

func (e *env) abandon(key string) {
	e.t.Helper()
	_, err := e.do(e.a, request{Key: key}, "", context.DeadlineExceeded)
	require.ErrorIs(e.t, err, context.DeadlineExceeded)
}

// succeeds requires held work that returns value to have it stored.
func (e *env) succeeds(end ending, value string) {
	e.t.Helper()
	got, err := end(value, nil)
	require.NoError(e.t, err)
	require.Equal(e.t, ran(value), got)
}
