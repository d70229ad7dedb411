package idempotency_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// faultInjector makes one invocation of one hook panic, fail or block.
type faultInjector struct {
	hook, fault string
	// remaining counts down the hook's invocations. The one that reaches 0 gets the fault.
	remaining atomic.Int32
	unblock   chan struct{}
}

func (f *faultInjector) enterHook(hook string) error {
	if hook != f.hook || f.remaining.Add(-1) != 0 {
		return nil
	}
	switch f.fault {
	case "panic":
		panic("injected panic")
	case "block":
		<-f.unblock
	}
	return errors.New("injected failure")
}

func (f *faultInjector) Marshal(v any) ([]byte, error) {
	data, err := json.Marshal(v)
	return data, errors.Join(err, f.enterHook("Marshal"))
}

func (f *faultInjector) Unmarshal(data []byte, v any) error {
	return errors.Join(json.Unmarshal(data, v), f.enterHook("Unmarshal"))
}

func (f *faultInjector) Encrypt(data, _ []byte) ([]byte, error) {
	return data, f.enterHook("Encrypt")
}

func (f *faultInjector) Decrypt(data, _ []byte) ([]byte, error) {
	return data, f.enterHook("Decrypt")
}

func (f *faultInjector) observeCall(ctx context.Context, _ string) (context.Context, func(idempotency.Outcome)) {
	_ = f.enterHook("observer start")
	return ctx, func(idempotency.Outcome) { _ = f.enterHook("observer end") }
}

// faultyHandler is a slog.Handler that enters the hook "logger".
type faultyHandler struct {
	slog.Handler
	*faultInjector
}

func (faultyHandler) Enabled(context.Context, slog.Level) bool    { return true }
func (h faultyHandler) Handle(context.Context, slog.Record) error { return h.enterHook("logger") }

// faultyDecorator enters a hook in each method, and counts the writes.
type faultyDecorator struct {
	repository.Transactor
	*faultInjector
	writeCount atomic.Int32
}

func (d *faultyDecorator) Put(ctx context.Context, records []*model.Record) ([]repository.Entry, error) {
	d.writeCount.Add(1)
	if err := d.enterHook("Put"); err != nil {
		return nil, err
	}
	entries, err := d.Transactor.Put(ctx, records)
	return entries, errors.Join(err, d.enterHook("after Put"))
}

func (d *faultyDecorator) Swap(ctx context.Context, changes []repository.Change) ([]repository.Entry, error) {
	d.writeCount.Add(1)
	if err := d.enterHook("Swap"); err != nil {
		return nil, err
	}
	return d.Transactor.Swap(ctx, changes)
}

func (d *faultyDecorator) Get(ctx context.Context, ids []model.ID) ([]repository.Entry, error) {
	if err := d.enterHook("Get"); err != nil {
		return nil, err
	}
	return d.Transactor.Get(ctx, ids)
}

// storeCall makes one kind of call on the key "k". It calls fn where the call runs user code.
type storeCall struct {
	name string
	run  func(ctx context.Context, s *idempotency.Store, fn func() (int, error))
}

var faultRequest = idempotency.Request{Key: "k", Label: "charge"}

func newFaultyFlow(fn func() (int, error)) *idempotency.Flow[int, int] {
	return idempotency.NewFlow("flow", func(ctx context.Context, _ int) (int, error) {
		_, _ = idempotency.StepTx(ctx, "order", func(context.Context, *gorm.DB) (int, error) { return fn() })
		return idempotency.Step(ctx, "charge", func(context.Context, string) (int, error) { return fn() })
	})
}

var storeCalls = []storeCall{
	{"Do", func(ctx context.Context, s *idempotency.Store, fn func() (int, error)) {
		_, _ = idempotency.Do(ctx, s, faultRequest, func(context.Context) (int, error) {
			time.Sleep(15 * time.Second) // The lease is renewed once.
			return fn()
		})
	}},
	{"Do that fails", func(ctx context.Context, s *idempotency.Store, _ func() (int, error)) {
		_, _ = idempotency.Do(ctx, s, faultRequest, func(context.Context) (int, error) { return 0, errFn })
	}},
	{"DoTx", func(ctx context.Context, s *idempotency.Store, fn func() (int, error)) {
		_, _ = idempotency.DoTx(ctx, s, faultRequest, func(context.Context, *gorm.DB) (int, error) { return fn() })
	}},
	{"Flow", func(ctx context.Context, s *idempotency.Store, fn func() (int, error)) {
		_, _ = newFaultyFlow(fn).Do(ctx, s, "k", 0)
	}},
	{"TryReserve", func(ctx context.Context, s *idempotency.Store, _ func() (int, error)) {
		_, _ = s.TryReserve(ctx, "k")
	}},
	{"ReplaceResult", func(ctx context.Context, s *idempotency.Store, _ func() (int, error)) {
		_ = errors.Join(s.Store(ctx, "k"), s.ReplaceResult(ctx, "k", idempotency.Raw("1")))
	}},
}

func TestUserCode_FaultAffectsOnlyItsOwnCall(t *testing.T) {
	t.Parallel()
	for _, hook := range []string{
		"fn", "Marshal", "Unmarshal", "Encrypt", "Decrypt", "observer start", "observer end", "logger", "Put", "after Put", "Swap", "Get",
	} {
		t.Run(hook, func(t *testing.T) {
			injectedCount := 0
			for _, call := range storeCalls {
				// Each invocation of the hook gets each fault, until the call makes no more.
				for invocation, injected := int32(1), true; injected; invocation++ {
					for _, fault := range []string{"panic", "fail", "block"} {
						t.Run(fmt.Sprint(call.name, " ", fault, " ", invocation), func(t *testing.T) {
							synctest.Test(t, func(t *testing.T) {
								f := &faultInjector{hook: hook, fault: fault, unblock: make(chan struct{})}
								f.remaining.Store(invocation)
								injected = checkFaultIsolation(t, f, call)
							})
						})
						if !injected {
							break
						}
						injectedCount++
					}
					require.Less(t, invocation, int32(20))
				}
			}
			assert.Positive(t, injectedCount)
		})
	}
}

// checkFaultIsolation makes a call and its retry, and reports whether they reached f's fault.
// The end of the synctest bubble fails the test if a goroutine is left.
func checkFaultIsolation(t *testing.T, f *faultInjector, call storeCall) (injected bool) {
	db, err := gorm.Open(sqlite.Open(filepath.Join(t.TempDir(), "keys.db?_sync=OFF&_journal=MEMORY")), &gorm.Config{Logger: logger.Discard})
	require.NoError(t, err)
	pool, err := db.DB()
	require.NoError(t, err)
	defer pool.Close()
	repo, err := repository.New(t.Context(), db, &repository.Options{Migrate: true, Clock: time.Now})
	require.NoError(t, err)
	decorator := &faultyDecorator{Transactor: repo, faultInjector: f}
	s := newStore(t, decorator, idempotency.Options{
		Codec: f, Cipher: f, Observer: f.observeCall, Logger: slog.New(faultyHandler{slog.DiscardHandler, f}), ManualPurge: true,
	})
	defer time.Sleep(time.Minute) // The call that was blocked finishes before the pool is closed.
	defer close(f.unblock)

	var fnCount atomic.Int32
	for range 2 {
		go func() {
			defer func() { _ = recover() }()
			ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
			defer cancel()
			call.run(ctx, s, func() (int, error) {
				fnCount.Add(1)
				return 1, f.enterHook("fn")
			})
		}()
		time.Sleep(2 * time.Minute)
	}
	injected = f.remaining.Swap(-1) <= 0

	writeCount := decorator.writeCount.Load()
	time.Sleep(time.Minute)
	assert.Equal(t, writeCount, decorator.writeCount.Load(), "a lease is still renewed")
	assert.Zero(t, pool.Stats().InUse, "a connection is still held")
	if call.name == "Do" {
		assert.LessOrEqual(t, fnCount.Load(), int32(1), "fn ran twice")
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	for _, key := range []string{"k", "another"} {
		_, err := s.TryReserve(ctx, key)
		assert.NoError(t, err, "a batch slot or a lock is still held")
		_, err = s.Exists(ctx, key)
		assert.NoError(t, err)
	}
	return injected
}

type nilPointerError struct{ message string }

func (e *nilPointerError) Error() string { return e.message }

func TestDo_TypedNilErrorAbandonsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStore(t, newSpy(), idempotency.Options{})
		_, err := doReturning(t, s, "k", 0, (*nilPointerError)(nil))
		require.ErrorAs(t, err, new(*nilPointerError))
		assert.Equal(t, idempotency.StatusAbandoned, getStatus(t, s, "k"))
		require.NoError(t, s.Free(t.Context(), "k"))
	})
}

func TestDo_RetriesFailedEncrypt(t *testing.T) {
	for _, fault := range []string{"fail", "panic"} {
		synctest.Test(t, func(t *testing.T) {
			cipher := &faultInjector{hook: "Encrypt", fault: fault}
			cipher.remaining.Store(1)
			s := newStore(t, newSpy(), idempotency.Options{Cipher: cipher})
			for _, replayed := range []bool{false, true} {
				result, err := doReturning(t, s, "k", 7, nil)
				require.NoError(t, err)
				assert.Equal(t, idempotency.Result[int]{Value: 7, Stored: true, Replayed: replayed}, result)
			}
		})
	}
}

func TestDo_BlockedLoggerStopsNoRenewal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := &faultInjector{hook: "logger", fault: "block", unblock: make(chan struct{})}
		f.remaining.Store(1)
		defer close(f.unblock)
		repo := newOutage(9*time.Second, 11*time.Second, matchAllWrites) // The first renewal fails, and is logged.
		s := newStore(t, repo, idempotency.Options{Logger: slog.New(faultyHandler{slog.DiscardHandler, f})})
		_, err := doSleeping(t.Context(), s, idempotency.Request{Key: "k", Rerun: true}, 2*time.Minute)
		require.NoError(t, err)
		assert.Zero(t, f.remaining.Load())
	})
}
