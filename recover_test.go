package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"regexp"
	"strconv"
	"strings"
	"sync"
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
	"github.com/idempotency/idempotency/repository"
)

var errStepFailed = errors.New("the step failed")

// flowFixture is a store on an in-memory database that follows the clock of a synctest bubble.
type flowFixture struct {
	repository.Transactor
	t     *testing.T
	db    *gorm.DB
	store *idempotency.Store
	// scannedCount counts the records that Scan has yielded.
	scannedCount atomic.Int64

	mu  sync.Mutex
	log strings.Builder
}

func runFlowTest(t *testing.T, o idempotency.Options, test func(*testing.T, *flowFixture)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		db, err := gorm.Open(sqlite.Open(":memory:"), &gorm.Config{Logger: logger.Discard})
		require.NoError(t, err)
		pool, err := db.DB()
		require.NoError(t, err)
		pool.SetMaxOpenConns(1)
		t.Cleanup(func() { assert.NoError(t, pool.Close()) })
		f := &flowFixture{t: t, db: db}
		f.Transactor, err = repository.New(t.Context(), db, &repository.Options{Migrate: true, Clock: time.Now})
		require.NoError(t, err)
		o.Logger, o.ManualPurge = slog.New(slog.NewTextHandler(f, nil)), true
		f.store, err = idempotency.New(f, &o)
		require.NoError(t, err)
		test(t, f)
		time.Sleep(time.Hour) // The store's idle goroutines exit.
	})
}

func (f *flowFixture) Scan(ctx context.Context, filter repository.Filter) iter.Seq2[repository.Entry, error] {
	return func(yield func(repository.Entry, error) bool) {
		for entry, err := range f.Transactor.Scan(ctx, filter) {
			f.scannedCount.Add(1)
			if !yield(entry, err) {
				return
			}
		}
	}
}

func (f *flowFixture) Write(p []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.log.Write(p)
}

// findInLog returns the matches of pattern in the log, each with its submatches.
func (f *flowFixture) findInLog(pattern string) [][]string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return regexp.MustCompile(pattern).FindAllStringSubmatch(f.log.String(), -1)
}

// startRecover runs Recover until stop is called.
func (f *flowFixture) startRecover(flows ...idempotency.Recoverable) (stop func()) {
	ctx, cancel := context.WithCancel(f.t.Context())
	returned := make(chan error)
	go func() { returned <- f.store.Recover(ctx, flows...) }()
	synctest.Wait()
	return func() {
		cancel()
		require.NoError(f.t, <-returned)
	}
}

// startFlows starts runs of flow, each with its index as its key and input.
func (f *flowFixture) startFlows(flow *idempotency.Flow[int, int], count int) {
	for i := range count {
		_, err := flow.Start(f.t.Context(), f.store, strconv.Itoa(i), i)
		require.NoError(f.t, err)
	}
}

// newStepFlow returns a flow whose only step calls fn.
func newStepFlow(name string, fn func(context.Context) error) *idempotency.Flow[int, int] {
	return idempotency.NewFlow(name, func(ctx context.Context, _ int) (int, error) {
		return idempotency.Step(ctx, "call", func(ctx context.Context, _ string) (int, error) { return 0, fn(ctx) })
	})
}

func TestRecover_LimitsConcurrencyForEachName(t *testing.T) {
	runFlowTest(t, idempotency.Options{}, func(t *testing.T, f *flowFixture) {
		var slowCount, healthyCount atomic.Int32
		slow := newStepFlow("slow", func(ctx context.Context) error {
			slowCount.Add(1)
			<-ctx.Done()
			return ctx.Err()
		}).WithOptions(idempotency.FlowOptions{Concurrency: 3})
		healthy := newStepFlow("healthy", func(context.Context) error {
			healthyCount.Add(1)
			return nil
		})
		defer f.startRecover(slow, healthy)()
		f.startFlows(slow, 20)
		f.startFlows(healthy, 1)
		time.Sleep(20 * time.Millisecond)
		assert.EqualValues(t, 3, slowCount.Load())
		assert.EqualValues(t, 1, healthyCount.Load())
		require.ErrorContains(t, f.store.Recover(t.Context(), slow.WithOptions(idempotency.FlowOptions{Concurrency: -1})), "FlowOptions.Concurrency")
	})
}

func TestRecover_RunsStartedFlowRightAfterCommit(t *testing.T) {
	runFlowTest(t, idempotency.Options{}, func(t *testing.T, f *flowFixture) {
		ranAt := make(chan time.Time, 1)
		flow := newStepFlow("publish", func(context.Context) error {
			ranAt <- time.Now()
			return nil
		})
		defer f.startRecover(flow)()
		_, err := idempotency.DoTx(t.Context(), f.store, idempotency.Request{Key: "order"}, func(ctx context.Context, _ *gorm.DB) (bool, error) {
			defer time.Sleep(3300 * time.Millisecond)
			return flow.Start(ctx, f.store, "k", 0)
		})
		require.NoError(t, err)
		assert.WithinDuration(t, time.Now(), <-ranAt, 20*time.Millisecond)
		assert.Empty(t, f.findInLog("no call of Recover"))
	})
}

func TestStart_WarnsOnceWithoutRecover(t *testing.T) {
	runFlowTest(t, idempotency.Options{}, func(t *testing.T, f *flowFixture) {
		f.startFlows(newStepFlow("publish", nil), 3)
		assert.Len(t, f.findInLog("no call of Recover.*flow=publish"), 1)
	})
}

func TestRecover_HungStepReleasesSlotAndNeverRunsTwice(t *testing.T) {
	runFlowTest(t, idempotency.Options{}, func(t *testing.T, f *flowFixture) {
		var callCount atomic.Int32
		unblock := make(chan struct{})
		defer close(unblock)
		flow := newStepFlow("hung", func(context.Context) error {
			callCount.Add(1)
			<-unblock
			return nil
		}).WithOptions(idempotency.FlowOptions{Concurrency: 1})
		f.startFlows(flow, 2)
		stop := f.startRecover(flow)
		time.Sleep(4 * time.Minute)
		assert.EqualValues(t, 2, callCount.Load())

		f.startFlows(flow, 3)
		time.Sleep(time.Second)
		assert.EqualValues(t, 3, callCount.Load())
		stoppedAt := time.Now()
		stop()
		assert.LessOrEqual(t, time.Since(stoppedAt), 6*time.Second)
	})
}

func TestRecover_TimeoutGrowsOnlyAfterTimeout(t *testing.T) {
	runFlowTest(t, idempotency.Options{}, func(t *testing.T, f *flowFixture) {
		const failureCount = 6
		var timeouts []time.Duration
		finished := make(chan struct{})
		flow := newStepFlow("charge", func(ctx context.Context) error {
			deadline, _ := ctx.Deadline()
			timeouts = append(timeouts, time.Until(deadline))
			switch len(timeouts) {
			case failureCount + 1:
				<-ctx.Done()
			case failureCount + 2:
				close(finished)
				return nil
			}
			return errStepFailed
		})
		f.startFlows(flow, 1)
		defer f.startRecover(flow)()
		<-finished
		assert.Equal(t, []time.Duration{time.Minute, time.Minute, 2 * time.Minute}, timeouts[failureCount-1:])
	})
}

func TestRecover_LogsOneLineForEachNameAndMinute(t *testing.T) {
	runFlowTest(t, idempotency.Options{}, func(t *testing.T, f *flowFixture) {
		var failureCount atomic.Int64
		flow := newStepFlow("charge", func(context.Context) error {
			failureCount.Add(1)
			return errStepFailed
		})
		f.startFlows(flow, 10)
		stop := f.startRecover(flow)
		time.Sleep(90 * time.Second)
		// With jitter, every attempt may precede the second line. This flow fails after it.
		_, err := flow.Start(t.Context(), f.store, "late", 0)
		require.NoError(t, err)
		time.Sleep(100 * time.Millisecond)
		stop()

		lines, loggedCount := f.findInLog(`flow=charge interrupted=(\d+)`), int64(0)
		for _, line := range lines {
			loggedCount += must(strconv.ParseInt(line[1], 10, 64))
		}
		assert.Len(t, lines, 3, "the first failure, the first minute, and the shutdown")
		assert.Equal(t, failureCount.Load(), loggedCount)
		assert.InDelta(t, 10*10, loggedCount, 10, "the backoff allows about ten attempts")
	})
}

func TestRecover_DoesNotPollWaitingOrAbandonedFlows(t *testing.T) {
	runFlowTest(t, idempotency.Options{RerunWindow: 2 * time.Second}, func(t *testing.T, f *flowFixture) {
		waiting := idempotency.NewFlow("waiting", func(ctx context.Context, _ int) (int, error) {
			return idempotency.Await[int](ctx, "confirm", time.Minute)
		})
		failing := newStepFlow("failing", func(context.Context) error { return errStepFailed })
		f.startFlows(waiting, 3)
		f.startFlows(failing, 3)
		defer f.startRecover(waiting, failing)()
		time.Sleep(10 * time.Second)
		_, err := failing.Get(t.Context(), f.store, "0")
		require.ErrorIs(t, err, idempotency.ErrAbandoned)

		f.scannedCount.Store(0)
		time.Sleep(45 * time.Second)
		assert.Zero(t, f.scannedCount.Load())
		time.Sleep(7 * time.Second)
		_, err = waiting.Get(t.Context(), f.store, "0")
		require.ErrorIs(t, err, idempotency.ErrAwaitTimeout)
	})
}

func TestFlow_EveryAttemptHasOnlyPropagatedValues(t *testing.T) {
	type userKey struct{}
	runFlowTest(t, idempotency.Options{Propagators: []idempotency.Propagator{tenantPropagator{}}}, func(t *testing.T, f *flowFixture) {
		var seen []string
		flow := idempotency.NewFlow("invoice", func(ctx context.Context, _ int) (int, error) {
			_, _ = idempotency.Step(ctx, "first", func(context.Context, string) (int, error) { return 0, nil })
			return idempotency.StepTx(ctx, "write", func(_ context.Context, tx *gorm.DB) (int, error) {
				seen = append(seen, fmt.Sprint(tx.Statement.Context.Value(tenantKey{}), " ", tx.Statement.Context.Value(userKey{})))
				if len(seen) < 3 {
					return 0, errStepFailed
				}
				return 0, nil
			})
		})
		for _, tenant := range []string{"acme", "other"} {
			ctx := context.WithValue(context.WithValue(t.Context(), tenantKey{}, tenant), userKey{}, "ann")
			_, err := flow.Do(ctx, f.store, "k", 0)
			require.ErrorIs(t, err, idempotency.ErrInProgress)
		}
		stop := f.startRecover(flow)
		time.Sleep(2 * time.Second)
		stop()
		assert.Equal(t, []string{"acme <nil>", "acme <nil>", "acme <nil>"}, seen)
		assert.Equal(t, [][]string{{"key_type=idempotency_test.userKey"}}, f.findInLog(`key_type=\S+`))

		_, err := flow.Start(context.WithValue(t.Context(), tenantKey{}, "\xff"), f.store, "invalid", 0)
		require.ErrorContains(t, err, "UTF-8")
	})
}

func TestFlow_ContextHasCallersDeadlineAndCause(t *testing.T) {
	runFlowTest(t, idempotency.Options{}, func(t *testing.T, f *flowFixture) {
		ctx, cancel := context.WithTimeoutCause(t.Context(), time.Second, errStepFailed)
		defer cancel()
		_, err := newStepFlow("charge", func(ctx context.Context) error {
			deadline, _ := ctx.Deadline()
			assert.Equal(t, time.Second, time.Until(deadline))
			<-ctx.Done()
			return context.Cause(ctx)
		}).Do(ctx, f.store, "k", 0)
		require.ErrorContains(t, err, errStepFailed.Error())
	})
}
