package batch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var errLocked = errors.New("locked")

// fixture is a batcher that echoes its requests after a millisecond, on synctest's clock. A
// request's key is its text up to any dot. The suffix ? lets it reuse a response, ! makes it
// urgent, and + makes it fill a batch.
type fixture struct {
	*Batcher[string, string, string]
	sync.WaitGroup
	t          *testing.T
	batchesMu  sync.Mutex
	batches    []string
	beforeSend func(ctx context.Context, requests []string) error
}

func runWithFixture(t *testing.T, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t, beforeSend: func(context.Context, []string) error { return nil }}
		f.Batcher = New(Config[string, string, string]{
			Send: func(ctx context.Context, requests []string) ([]string, error) {
				f.batchesMu.Lock()
				f.batches = append(f.batches, strings.Join(requests, " "))
				f.batchesMu.Unlock()
				time.Sleep(time.Millisecond)
				return requests, f.beforeSend(ctx, requests)
			},
			Key: func(request string) string { return strings.Split(request, ".")[0] },
			ClassifyError: func(err error) ErrorKind {
				if errors.Is(err, errLocked) {
					return LockError
				}
				return RequestError
			},
			Size:     func(request string) int { return strings.Count(request, "+") * (maxBytes + 1) },
			CanReuse: func(_, request string) bool { return strings.HasSuffix(request, "?") },
			IsUrgent: func(request string) bool { return strings.HasSuffix(request, "!") },
		})
		test(t, f)
		f.Wait()
		time.Sleep(time.Minute)
		f.mu.Lock()
		defer f.mu.Unlock()
		assert.Empty(t, f.keys)
		assert.Empty(t, f.sending)
		assert.Zero(t, f.shared.inFlight+f.isolated.inFlight)
	})
}

// submit starts a call that must return the expected error, and returns once it is queued.
func (f *fixture) submit(ctx context.Context, request string, expected error) {
	f.Go(func() {
		_, err := f.Do(ctx, request)
		assert.ErrorIs(f.t, err, expected, request)
	})
	synctest.Wait()
}

// fillSlots starts enough unbatched calls that the next calls share a batch.
func (f *fixture) fillSlots() {
	for i := range maxConcurrency {
		f.submit(f.t.Context(), fmt.Sprint("unbatched", i), nil)
	}
}

func TestDo_SharesBatchesAndKeepsOrderOnKey(t *testing.T) {
	runWithFixture(t, func(t *testing.T, f *fixture) {
		start := time.Now()
		for _, request := range []string{"w", "x", "y", "z", "c.1", "d", "c.2?", "c.3", "c.4?", "e"} {
			f.submit(t.Context(), request, nil)
		}
		f.Wait()
		assert.Equal(t, []string{"w", "x", "y", "z", "c.1 d e", "c.3"}, f.batches, "c.2 reuses c.1, and c.4 reuses c.3")
		assert.Equal(t, 3*time.Millisecond, time.Since(start), "no call waits for a timer")
	})
}

func TestDo_DividesLoadWithinBounds(t *testing.T) {
	for _, c := range []struct {
		name         string
		serial       bool
		sizes        []int
		requestCount int
		largeIndex   int // Unless it is 0, this request fills a batch.
		expected     []int
	}{
		{name: "few", requestCount: 4, expected: []int{4}},
		{name: "even", requestCount: 60, expected: []int{30, 30}},
		{name: "more concurrency", requestCount: 300, expected: []int{75, 75, 75, 75}},
		{name: "preferred sizes", sizes: []int{1, 4, 16}, requestCount: 36, expected: []int{16, 16, 4}},
		{name: "above preferred sizes", sizes: []int{1}, requestCount: 60, expected: []int{30, 30}},
		{name: "request limit", serial: true, requestCount: 300, expected: []int{256, 44}},
		{name: "byte limit", serial: true, requestCount: 10, largeIndex: 8, expected: []int{8, 1, 1}},
	} {
		t.Run(c.name, func(t *testing.T) {
			runWithFixture(t, func(t *testing.T, f *fixture) {
				f.config.Serial, f.config.Sizes = c.serial, c.sizes
				var requests []string
				for i := range c.requestCount {
					requests = append(requests, fmt.Sprint(i))
				}
				if c.largeIndex > 0 {
					requests[c.largeIndex] += "+"
				}
				result, err := f.Do(t.Context(), requests...)
				require.NoError(t, err)
				assert.Equal(t, requests, result.Responses)
				var sizes []int
				for _, batch := range f.batches {
					sizes = append(sizes, len(strings.Fields(batch)))
				}
				assert.ElementsMatch(t, c.expected, sizes)
			})
		})
	}
}

func TestDo_IsolatesErrorPanicLockAndCancellation(t *testing.T) {
	runWithFixture(t, func(t *testing.T, f *fixture) {
		errInvalid, unlockedAt := errors.New("invalid"), time.Now().Add(10*time.Second)
		f.beforeSend = func(ctx context.Context, requests []string) error {
			switch {
			case slices.Contains(requests, "panics"):
				panic("from Send")
			case slices.Contains(requests, "invalid"):
				return errInvalid
			case slices.Contains(requests, "locked") && time.Now().Before(unlockedAt):
				return errLocked
			}
			return ctx.Err()
		}
		shortCtx, cancel := context.WithTimeout(t.Context(), 1500*time.Microsecond)
		defer cancel()
		f.fillSlots()
		f.submit(shortCtx, "cancelled", context.DeadlineExceeded)
		f.submit(t.Context(), "invalid", errInvalid)
		f.submit(t.Context(), "locked", nil)
		_, err := f.Do(t.Context(), "valid")
		require.NoError(t, err)
		f.batchesMu.Lock()
		assert.Contains(t, f.batches, "cancelled invalid locked valid")
		f.batchesMu.Unlock()
		assert.Greater(t, time.Until(unlockedAt), 9900*time.Millisecond)

		_, err = f.Do(t.Context(), "panics")
		require.ErrorContains(t, err, "panic: from Send")
	})
}

func TestDo_BoundsBatchesOnStalledServer(t *testing.T) {
	runWithFixture(t, func(t *testing.T, f *fixture) {
		recovered := make(chan struct{})
		f.beforeSend = func(context.Context, []string) error {
			<-recovered
			return nil
		}
		f.fillSlots()
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		inDoubtCounts := make([]int, 2000)
		var callers sync.WaitGroup
		for i := range inDoubtCounts {
			callers.Go(func() {
				result, err := f.Do(ctx, fmt.Sprint(i))
				assert.ErrorIs(t, err, context.DeadlineExceeded)
				inDoubtCounts[i] = len(result.InDoubt)
			})
		}
		callers.Wait()
		f.mu.Lock()
		f.batchesMu.Lock()
		assert.Len(t, f.batches, maxShared)
		sentCount := len(strings.Fields(strings.Join(f.batches, " ")))
		assert.Len(t, f.keys, sentCount)
		assert.Len(t, slices.DeleteFunc(inDoubtCounts, func(n int) bool { return n == 0 }), sentCount-maxConcurrency)
		f.batchesMu.Unlock()
		f.mu.Unlock()
		close(recovered)
	})
}

func TestDo_EvictsHungBatch(t *testing.T) {
	runWithFixture(t, func(t *testing.T, f *fixture) {
		unblock := make(chan struct{})
		defer close(unblock)
		f.beforeSend = func(_ context.Context, requests []string) error {
			if slices.Contains(requests, "k.hangs") {
				<-unblock
			}
			return nil
		}
		shortCtx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		f.submit(shortCtx, "k.hangs", context.DeadlineExceeded)
		start := time.Now()
		_, err := f.Do(t.Context(), "k.retry")
		require.NoError(t, err)
		assert.Less(t, time.Since(start), 2*hangTimeout)
	})
}

func TestDo_SendsUrgentKeysFirst(t *testing.T) {
	runWithFixture(t, func(t *testing.T, f *fixture) {
		f.config.Serial = true
		for _, request := range []string{"first", "a", "b.1", "c!", "b.2!"} {
			f.submit(t.Context(), request, nil)
		}
		f.Wait()
		assert.Equal(t, []string{"first", "c! b.1 a", "b.2!"}, f.batches)
	})
}

// delayedContext delays its caller where that waits for its response.
type delayedContext struct {
	context.Context
	delay time.Duration
}

func (c delayedContext) Done() <-chan struct{} {
	time.Sleep(c.delay)
	return nil
}

func TestDo_StartsNextBatchAfterCallersWake(t *testing.T) {
	for _, c := range []struct {
		delay    time.Duration
		expected []string
	}{
		{5 * time.Millisecond, []string{"first", "quick slow", "again late"}},
		{time.Second, []string{"first", "quick slow", "again late", "after the stall"}},
	} {
		runWithFixture(t, func(t *testing.T, f *fixture) {
			f.config.Serial = true
			f.submit(t.Context(), "first", nil)
			f.submit(t.Context(), "quick", nil)
			f.submit(delayedContext{t.Context(), c.delay}, "slow", nil)
			time.Sleep(3 * time.Millisecond) // Both have their responses.
			f.submit(t.Context(), "again", nil)
			time.Sleep(time.Millisecond)
			f.submit(t.Context(), "late", nil)
			if c.delay > stallTimeout {
				time.Sleep(2 * stallTimeout)
				start := time.Now()
				_, err := f.Do(t.Context(), "after the stall")
				require.NoError(t, err)
				assert.Equal(t, time.Millisecond, time.Since(start))
			}
			f.Wait()
			assert.Equal(t, c.expected, f.batches)
		})
	}
}

func TestDo_DeadlineAtResponseLeaksNoSlot(t *testing.T) {
	runWithFixture(t, func(t *testing.T, f *fixture) {
		for caller := range 64 {
			f.Go(func() {
				for i := range 50 {
					// A batch takes a millisecond, so the deadline often coincides with the response.
					ctx, cancel := context.WithTimeout(t.Context(), time.Duration(1+i%3)*time.Millisecond)
					request := fmt.Sprint(caller, "-", i)
					if result, err := f.Do(ctx, request); err == nil {
						assert.Equal(t, []string{request}, result.Responses)
					} else {
						assert.ErrorIs(t, err, context.DeadlineExceeded)
					}
					cancel()
				}
			})
		}
	})
}
