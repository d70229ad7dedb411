package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

const failingFlowCount = 20_000

func listFlowMeasurements() []measurement {
	postgres, both := []string{"postgres"}, []string{"mysql", "postgres"}
	return []measurement{
		{rows: []string{"Started flows against DBOS's queue"}, on: postgres, measure: compareQueues(newDBOSQueue)},
		{rows: []string{"Started flows against river"}, on: postgres, measure: compareQueues(newRiverQueue)},
		{rows: []string{"Started flows"}, on: both, measure: measureStartRate},
		{rows: []string{"Commit to first step, `DoTx`", "Commit to first step, `WithTx`"}, on: both, measure: measureStartLatency},
		{rows: []string{"A step in a flow of 100 against one in a flow of 10"}, on: both, measure: compareStepCost},
		{
			rows: []string{fmt.Sprintf("A poll beside %d waiting flows", smallTable), fmt.Sprintf("A poll beside %d waiting flows", *largeTable)},
			on:   both, measure: measurePoll,
		},
		{rows: []string{fmt.Sprintf("Slowest start beside %d failing flows", failingFlowCount)}, on: both, measure: measureStartBesideFailures},
	}
}

// startRecover runs Recover on s until r is cleaned up.
func (r *rig) startRecover(s *idempotency.Store, flows ...idempotency.Recoverable) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { check(s.Recover(ctx, flows...)) })
	r.later(func() {
		cancel()
		running.Wait()
	})
}

// newOneStepFlow returns a flow whose only step calls fn.
func newOneStepFlow(name string, fn func() error) *idempotency.Flow[int, int] {
	return idempotency.NewFlow(name, func(ctx context.Context, _ int) (int, error) {
		return idempotency.Step(ctx, "publish", func(context.Context, string) (int, error) { return 0, fn() })
	})
}

// newSignallingFlow returns a flow that sends the time at which its step runs.
func newSignallingFlow() (*idempotency.Flow[int, int], <-chan time.Time) {
	stepTimes := make(chan time.Time, 1)
	return newOneStepFlow("publish", func() error {
		stepTimes <- time.Now()
		return nil
	}), stepTimes
}

// runConcurrently calls fn callCount times from workerCount goroutines.
func runConcurrently(callCount int, fn op) {
	var group errgroup.Group
	group.SetLimit(workerCount)
	for range callCount {
		group.Go(func() error { return fn(context.Background()) })
	}
	check(group.Wait())
}

func measureStartLatency(r *rig) (cells []string) {
	flow, stepTimes := newSignallingFlow()
	r.startRecover(r.store, flow)
	ctx := context.Background()
	for _, commit := range []func(){
		func() {
			must(idempotency.DoTx(ctx, r.store, idempotency.Request{Key: newKey()}, func(ctx context.Context, _ *gorm.DB) (bool, error) {
				return flow.Start(ctx, r.store, newKey(), 0)
			}))
		},
		func() {
			check(r.DB.Transaction(func(tx *gorm.DB) error { return expect(flow.Start(ctx, r.store.WithTx(tx), newKey(), 0)) }))
		},
	} {
		latencies := make([]time.Duration, 41)
		for i := range latencies {
			time.Sleep(15 * time.Millisecond)
			commit()
			committedAt := time.Now()
			latencies[i] = (<-stepTimes).Sub(committedAt)
		}
		cells = append(cells, formatTime(median(latencies)))
	}
	return cells
}

// compareStepCost returns the ratio of the times of one step with a result of 4 KiB.
func compareStepCost(r *rig) []string {
	value := text(4096)
	flow := idempotency.NewFlow("long", func(ctx context.Context, stepCount int) (got string, err error) {
		for range stepCount {
			got, err = idempotency.Step(ctx, "call", func(context.Context, string) (string, error) { return value, nil })
			check(err)
		}
		return got, nil
	})
	timeHundredSteps := func(stepCount int) time.Duration {
		startedAt := time.Now()
		for range 100 / stepCount {
			check(expectNew(flow.Do(context.Background(), r.store, newKey(), stepCount)))
		}
		return time.Since(startedAt)
	}
	var ratios []float64
	var stepTimes []time.Duration
	for range *rounds {
		long := timeHundredSteps(100)
		ratios, stepTimes = append(ratios, long.Seconds()/timeHundredSteps(10).Seconds()), append(stepTimes, long/100)
	}
	return []string{fmt.Sprintf("**%.2fx** %s", median(ratios), formatTime(median(stepTimes)))}
}

// measurePoll times the two reads of a poll of Recover, beside copies of a waiting flow's record.
func measurePoll(r *rig) (cells []string) {
	ctx, repo, queue := context.Background(), must(r.Repository(context.Background(), r.table)), model.FlowQueue("wait")
	flow := idempotency.NewFlow("wait", func(ctx context.Context, _ int) (int, error) {
		return idempotency.Await[int](ctx, "confirm", time.Hour)
	})
	_, err := flow.Do(ctx, r.store, "k", 0)
	check(expect(errors.Is(err, idempotency.ErrWaiting), nil))
	waiting := must(repo.Get(ctx, []model.ID{model.NewID([]string{"wait"}, "k")}))[0]

	for _, addedCount := range []int{smallTable, *largeTable - smallTable} {
		keys := inSweeps(newKeys(addedCount), func(key string) string { id := model.NewID(nil, key); return string(id[:]) })
		for chunk := range slices.Chunk(keys, 5000) {
			records := make([]*model.Record, len(chunk))
			for i, key := range chunk {
				records[i] = new(*waiting.Record)
				records[i].ID = model.NewID(nil, key)
				records[i].Stamp(model.Timing{Lease: -time.Second, Queue: queue, Due: time.Hour})
			}
			must(repo.Put(ctx, records))
		}
		cells = append(cells, timeOf(201, func() {
			for _, err := range repo.Scan(ctx, repository.Filter{MinExpiry: queue.Expiry(0), MaxExpiry: queue.Expiry(must(repo.Now(ctx)))}) {
				check(expect(false, err)) // No flow is due.
			}
		}))
	}
	return cells
}

// measureStartBesideFailures starts flows from a second store, so that only a poll finds them.
func measureStartBesideFailures(r *rig) []string {
	options := idempotency.Options{TTL: ttl, Logger: slog.New(slog.DiscardHandler)}
	producer := r.open(options)
	var failureCount atomic.Int64
	failing := newOneStepFlow("failing", func() error {
		failureCount.Add(1)
		return errors.New("the provider is down")
	})
	runConcurrently(failingFlowCount, func(ctx context.Context) error { return expect(failing.Start(ctx, producer, newKey(), 0)) })

	healthy, stepTimes := newSignallingFlow()
	r.startRecover(r.open(options), failing, healthy)
	var slowest time.Duration
	for range 3 {
		time.Sleep(1300 * time.Millisecond) // The poll interval grows to its maximum.
		must(healthy.Start(context.Background(), producer, newKey(), 0))
		committedAt := time.Now()
		slowest = max(slowest, (<-stepTimes).Sub(committedAt))
	}
	check(expect(failureCount.Load() > 0, nil))
	return []string{formatTime(slowest)}
}
