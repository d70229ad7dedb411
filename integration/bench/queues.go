package main

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/dbos-inc/dbos-transact-golang/dbos"
	"github.com/jackc/pgx/v5"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
)

const (
	// workerCount is the number of producers, and also of workers, on each side.
	workerCount = 64
	// jobsPerRound is the number of jobs that one round enqueues.
	jobsPerRound = 2000
	// peerPollInterval replaces the peers' default intervals, which would limit their throughput.
	peerPollInterval = 5 * time.Millisecond
)

// jobQueue is a queue with running workers.
type jobQueue struct {
	// enqueue commits one job in a transaction of its own.
	enqueue op
	// unfinishedQuery counts the jobs whose completion has not been committed.
	unfinishedQuery string
	// pendingJobs is decremented by each job.
	pendingJobs sync.WaitGroup
}

// measureRate returns the jobs a second, from the first enqueue to the last committed completion.
func (q *jobQueue) measureRate(r *rig) float64 {
	startedAt := time.Now()
	q.pendingJobs.Add(jobsPerRound)
	runConcurrently(jobsPerRound, q.enqueue)
	q.pendingJobs.Wait()
	for unfinishedCount := 1; unfinishedCount > 0; time.Sleep(time.Millisecond) {
		check(r.DB.Raw(q.unfinishedQuery).Scan(&unfinishedCount).Error)
	}
	return jobsPerRound / time.Since(startedAt).Seconds()
}

func compareQueues(newPeer func(*rig) *jobQueue) func(*rig) []string {
	return func(r *rig) []string {
		ours, peer := newFlowQueue(r), newPeer(r)
		var ratios, rates []float64
		for range *rounds + 1 {
			rate := ours.measureRate(r)
			ratios, rates = append(ratios, rate/peer.measureRate(r)), append(rates, rate)
		}
		return []string{fmt.Sprintf("**%.2fx** %s", median(ratios[1:]), formatRate(median(rates[1:])))}
	}
}

func measureStartRate(r *rig) []string {
	queue, rates := newFlowQueue(r), make([]float64, *rounds+1)
	for i := range rates {
		rates[i] = queue.measureRate(r)
	}
	return []string{formatRate(median(rates[1:]))}
}

func newFlowQueue(r *rig) *jobQueue {
	q := &jobQueue{unfinishedQuery: fmt.Sprintf("SELECT count(*) FROM %s WHERE expires_at >= %d", r.table, model.KeyQueue.Expiry(0))}
	flow := newOneStepFlow("publish", func() error {
		q.pendingJobs.Done()
		return nil
	}).WithOptions(idempotency.FlowOptions{Concurrency: workerCount})
	r.startRecover(r.store, flow)
	q.enqueue = func(ctx context.Context) error {
		return r.DB.Transaction(func(tx *gorm.DB) error { return expect(flow.Start(ctx, r.store.WithTx(tx), newKey(), 0)) })
	}
	return q
}

func newDBOSQueue(r *rig) *jobQueue {
	pool, schema := r.peerPool()
	q := &jobQueue{unfinishedQuery: "SELECT count(*) FROM " + schema + ".workflow_status WHERE status IN ('ENQUEUED', 'PENDING')"}
	app := must(dbos.NewContext(context.Background(), dbos.Config{
		AppName: "bench", ApplicationVersion: "1", SystemDBPool: pool, DatabaseSchema: schema, Logger: slog.New(slog.DiscardHandler),
	}))
	workflow := func(ctx dbos.Context, _ int) (int, error) {
		return dbos.RunAsStep(ctx, func(context.Context) (int, error) {
			q.pendingJobs.Done()
			return 0, nil
		})
	}
	dbos.RegisterWorkflow(app, workflow)
	queue := must(dbos.RegisterQueue(app, "publish", dbos.WithWorkerConcurrency(workerCount), dbos.WithQueueBasePollingInterval(peerPollInterval)))
	check(dbos.Launch(app))
	r.later(func() { check(dbos.Shutdown(app, 10*time.Second)) })
	q.enqueue = func(context.Context) error {
		_, err := dbos.RunWorkflow(app, workflow, 0, dbos.WithWorkflowID(newKey()), dbos.WithQueue(queue))
		return err
	}
	return q
}

func newRiverQueue(r *rig) *jobQueue {
	pool, schema := r.peerPool()
	q := &jobQueue{unfinishedQuery: "SELECT count(*) FROM " + schema + ".river_job WHERE state IN ('available', 'running')"}
	driver, workers := riverpgxv5.New(pool), river.NewWorkers()
	must(must(rivermigrate.New(driver, &rivermigrate.Config{Schema: schema})).Migrate(context.Background(), rivermigrate.DirectionUp, nil))
	river.AddWorker(workers, river.WorkFunc(func(context.Context, *river.Job[riverJob]) error {
		q.pendingJobs.Done()
		return nil
	}))
	client := must(river.NewClient(driver, &river.Config{
		Schema: schema, Workers: workers, Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: workerCount}},
		FetchCooldown: peerPollInterval, FetchPollInterval: 4 * peerPollInterval, Logger: slog.New(slog.DiscardHandler),
	}))
	check(client.Start(context.Background()))
	r.later(func() { check(client.Stop(context.Background())) })
	q.enqueue = func(ctx context.Context) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			_, err := client.InsertTx(ctx, tx, riverJob{newKey()}, nil)
			return err
		})
	}
	return q
}
