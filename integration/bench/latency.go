package main

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"
)

// latencyDuration is how long calls arrive in one measurement of latency.
const latencyDuration = 3 * time.Second

// latencies measures the store's call and its baseline, each at half of its own peak rate.
func latencies(label string, on []string, setup pair) []measurement {
	return []measurement{{rows: []string{label, "its baseline"}, on: on, measure: func(r *rig) []string {
		ours, baseline := setup(r)
		return []string{measureLatency(ours), measureLatency(baseline)}
	}}}
}

// measureLatency returns a cell with p50 and p99 at half the rate that 64 callers reach. The
// load is open-loop: calls start on a fixed schedule, whether or not earlier ones have returned,
// and each is timed from when it was scheduled.
func measureLatency(fn op) string {
	loadFor(*roundTime, fn, 64) // This is the warm-up.
	rate := loadFor(*roundTime, fn, 64) / 2
	interval := time.Duration(float64(time.Second) / rate)
	times := make([]time.Duration, latencyDuration/interval)

	// sleepUntil keeps one of the scheduler's processors, which the calls would otherwise lack.
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 1)
	defer runtime.SetDefaultGOMAXPROCS()
	runtime.GC()
	var calls sync.WaitGroup
	start := time.Now()
	for i := range times {
		scheduledAt := start.Add(time.Duration(i) * interval)
		sleepUntil(scheduledAt)
		calls.Go(func() {
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			check(fn(ctx))
			times[i] = time.Since(scheduledAt)
		})
	}
	calls.Wait()
	slices.Sort(times)
	return fmt.Sprintf("%.2f/%.1f at %s", times[len(times)/2].Seconds()*1000, times[len(times)*99/100].Seconds()*1000, formatRate(rate))
}

// sleepUntil does not use time.Sleep, which on an idle process rounds up to a millisecond.
func sleepUntil(deadline time.Time) {
	for remaining := time.Until(deadline); remaining > 0; remaining = time.Until(deadline) {
		_ = syscall.Nanosleep(new(syscall.NsecToTimespec(remaining.Nanoseconds())), nil) // If a signal interrupts it, the loop continues.
	}
}
