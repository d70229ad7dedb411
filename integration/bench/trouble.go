package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
)

// manyLeases keeps 10,000 calls running for four leases, on a pool with no limit. They
// allow a rerun, so a call whose lease lapses is cancelled.
func manyLeases(r *rig) []string {
	const calls, lease = 10_000, 3 * time.Second
	ctx := context.Background()
	// A second store, on its own pool, sees the leases as another process would.
	other := must(idempotency.New(must(r.connect(r.url).Repository(ctx, r.table)), nil))
	stopAbandoned := watchPeak(time.Second, func() int64 { return must(other.Backlog(ctx)).Abandoned })
	stopConnections := watchPeak(10*time.Millisecond, r.unlimitedPool())

	store := r.open(idempotency.Options{TTL: ttl, Lease: lease, Logger: slog.New(slog.DiscardHandler)})
	var kept atomic.Int64
	var started, ended sync.WaitGroup
	started.Add(calls)
	finish := make(chan struct{})
	for range calls {
		ended.Go(func() {
			start := sync.OnceFunc(started.Done)
			defer start()
			err := expectNew(idempotency.Do(ctx, store, idempotency.Request{Key: newKey(), Rerun: true}, func(ctx context.Context) (string, error) {
				start()
				<-finish
				return "done", ctx.Err()
			}))
			if err == nil {
				kept.Add(1)
			}
		})
	}
	started.Wait()
	time.Sleep(4 * lease)
	close(finish)
	ended.Wait()
	check(store.Drain(ctx))
	return []string{fmt.Sprint(kept.Load(), " of ", calls), fmt.Sprint(stopAbandoned()), fmt.Sprint(stopConnections())}
}

// unlimitedPool lifts the pool's limit, and returns a function that counts its connections.
func (r *rig) unlimitedPool() (count func() int64) {
	if r.DB != nil {
		pool := must(r.DB.DB())
		pool.SetMaxOpenConns(0)
		return func() int64 { return int64(pool.Stats().OpenConnections) }
	}
	// The server counts them, because go-redis may keep a second pool for pipelines.
	observer := &rig{Backend: r.Backend}
	before := observer.redisFigure("Clients", "connected_clients")
	r.Backend = r.connect(r.url + "?pool_size=10000")
	return func() int64 { return observer.redisFigure("Clients", "connected_clients") - before }
}

// outage cuts the store off from its database while 1,000 callers keep calling Do, each
// with a second of work and a result of 4 KiB.
func outage(r *rig) []string {
	const callers, workTime = 1000, time.Second
	store, value := r.open(idempotency.Options{TTL: ttl, Logger: slog.New(slog.DiscardHandler)}), text(4<<10)
	var ran sync.Map
	call := func(ctx context.Context) error {
		key := newKey()
		_, err := idempotency.Do(ctx, store, idempotency.Request{Key: key}, func(context.Context) (string, error) {
			ran.Store(key, true)
			time.Sleep(workTime)
			return value, nil
		})
		if errors.Is(err, idempotency.ErrUnavailable) {
			time.Sleep(100 * time.Millisecond)
			return nil
		}
		return err
	}

	runtime.GC()
	stopMemory := watchPeak(100*time.Millisecond, func() int64 {
		var m runtime.MemStats
		runtime.ReadMemStats(&m)
		return int64(m.HeapInuse + m.StackInuse)
	})
	const before = workTime * 5 / 2 // The cut then finds most callers in their work.
	var callersEnded sync.WaitGroup
	callersEnded.Go(func() { loadFor(before+*outageTime, call, callers) })
	time.Sleep(before)
	r.proxy.Stop()
	time.Sleep(*outageTime)
	check(r.proxy.Start())
	drainTime := timeOf(1, func() {
		callersEnded.Wait()
		check(store.Drain(context.Background()))
	})
	peak := stopMemory()

	written, total := 0, 0
	for key := range ran.Range {
		total++
		if got, err := doValue(context.Background(), store, fmt.Sprint(key), "second run"); err == nil && got.Value == value {
			written++
		}
	}
	return []string{fmt.Sprint(written, " of ", total), fmt.Sprint(peak>>20, " MiB"), drainTime}
}

// besideALockedKey times 64 callers on new keys, while an open transaction holds a key
// that others keep asking for.
func besideALockedKey(r *rig) []string {
	const lockTime = 5 * time.Second
	tx := r.DB.Begin()
	check(expect(r.store.WithTx(tx).TryReserve(context.Background(), "locked")))

	var mu sync.Mutex
	var slowest time.Duration
	var wg sync.WaitGroup
	wg.Go(func() {
		loadFor(lockTime, func(ctx context.Context) error {
			began := time.Now()
			err := expect(r.store.TryReserve(ctx, newKey()))
			mu.Lock()
			defer mu.Unlock()
			slowest = max(slowest, time.Since(began))
			return err
		}, 64)
	})
	loadFor(lockTime, func(ctx context.Context) error { // Each new caller brings the key into a shared statement.
		time.Sleep(100 * time.Millisecond)
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		won, _ := r.store.TryReserve(ctx, "locked")
		return expect(!won, nil)
	}, 1)
	check(tx.Rollback().Error) // This comes first, so that a call that is still blocked ends and is counted.
	wg.Wait()
	check(r.store.Drain(context.Background()))
	check(expect(r.store.TryReserve(context.Background(), "locked"))) // No caller that left has kept it.
	return []string{formatTime(slowest)}
}
