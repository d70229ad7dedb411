package main

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// op is one call. An error, which includes a wrong answer, ends the run.
type op func(ctx context.Context) error

// load calls fn from each caller, at least once and then until ctx ends. It returns the
// number of calls a second.
func load(ctx context.Context, fn op, callers int) float64 {
	var calls atomic.Int64
	var wg sync.WaitGroup
	began := time.Now()
	for range callers {
		wg.Go(func() {
			callCtx, cancel := context.WithCancel(context.Background()) // A request's context can be cancelled too.
			defer cancel()
			for first := true; first || ctx.Err() == nil; first = false {
				check(fn(callCtx))
				calls.Add(1)
			}
		})
	}
	wg.Wait()
	return float64(calls.Load()) / time.Since(began).Seconds()
}

func loadFor(d time.Duration, fn op, callers int) float64 {
	runtime.GC()
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	return load(ctx, fn, callers)
}

// compare runs both sides in alternating rounds. It returns a cell with the median ratio of
// their rates, and the store's median rate. An extra first round opens the connections and
// lets the server cache its plans, and is not counted.
func compare(ours, baseline op, callers int) string {
	var ratios, rates []float64
	for range *rounds + 1 {
		rate := loadFor(*roundTime, ours, callers)
		ratios, rates = append(ratios, rate/loadFor(*roundTime, baseline, callers)), append(rates, rate)
	}
	return fmt.Sprintf("**%.2fx** %s", median(ratios[1:]), formatRate(median(rates[1:])))
}

// timeOf returns a cell with the median time of n calls to fn.
func timeOf(n int, fn func()) string {
	times := make([]time.Duration, n)
	for i := range times {
		began := time.Now()
		fn()
		times[i] = time.Since(began)
	}
	return formatTime(median(times))
}

// watchPeak calls read at each interval until stop, which returns the highest reading.
func watchPeak(interval time.Duration, read func() int64) (stop func() int64) {
	stopped, result := make(chan struct{}), make(chan int64)
	go func() {
		for peak := read(); ; peak = max(peak, read()) {
			select {
			case <-stopped:
				result <- peak
				return
			case <-time.After(interval):
			}
		}
	}()
	return func() int64 {
		close(stopped)
		return <-result
	}
}

func median[T cmp.Ordered](values []T) T {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

// newKey returns 36 random characters, the length of a UUID.
func newKey() string {
	raw := make([]byte, 0, 24)
	for range 3 {
		raw = binary.LittleEndian.AppendUint64(raw, rand.Uint64())
	}
	return hex.EncodeToString(raw[:18])
}

func newKeys(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = newKey()
	}
	return keys
}

func oneOf(keys []string) func() string { return func() string { return keys[rand.N(len(keys))] } }

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// expect turns a wrong answer into an error.
func expect(right bool, err error) error {
	if err == nil && !right {
		return errors.New("wrong answer")
	}
	return err
}
