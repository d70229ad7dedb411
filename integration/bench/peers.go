package main

import (
	"context"
	"log/slog"
	"time"

	"github.com/dbos-inc/dbos-transact-golang/dbos"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

// peerPool returns a native pgx pool as large as the store's, and a schema for a peer's tables.
func (r *rig) peerPool() (pool *pgxpool.Pool, schema string) {
	schema = testdb.Unique()
	check(r.DB.Exec("CREATE SCHEMA " + schema).Error)
	r.later(func() { check(r.DB.Exec("DROP SCHEMA " + schema + " CASCADE").Error) })
	config := must(pgxpool.ParseConfig(r.url))
	config.MaxConns = poolSize + 1 // DBOS keeps one for LISTEN.
	pool = must(pgxpool.NewWithConfig(context.Background(), config))
	r.later(pool.Close)
	return pool, schema
}

// dbosWorkflow launches DBOS, and returns a call that runs workflow under a new ID. The
// data source shares DBOS's own pool, which lets it commit a step and its record together.
func (r *rig) dbosWorkflow(value string, workflow func(dbos.Context, *dbos.DataSource) (string, error)) op {
	pool, schema := r.peerPool()
	app := must(dbos.NewContext(context.Background(), dbos.Config{
		AppName: "bench", ApplicationVersion: "1", SystemDBPool: pool, DatabaseSchema: schema, Logger: slog.New(slog.DiscardHandler),
	}))
	source := must(dbos.NewDataSource(app, pool, dbos.WithDataSourceSchema(schema)))
	registered := func(ctx dbos.Context, _ int) (string, error) { return workflow(ctx, source) }
	dbos.RegisterWorkflow(app, registered)
	check(dbos.Launch(app))
	r.later(func() { check(dbos.Shutdown(app, 10*time.Second)) })
	return func(context.Context) error {
		got, err := must(dbos.RunWorkflow(app, registered, 500, dbos.WithWorkflowID(newKey()))).GetResult()
		return expect(got == value, err)
	}
}

func doAgainstDBOS(r *rig) (op, op) {
	value := text(200)
	return doNew(r.store, value), r.dbosWorkflow(value, func(dbos.Context, *dbos.DataSource) (string, error) { return value, nil })
}

// step is a step of a flow. If inTx, it inserts a row in the transaction that records it.
type step struct {
	name string
	inTx bool
}

// flowAgainstDBOS runs the same steps on both sides. Each returns size bytes.
func flowAgainstDBOS(size int, steps ...step) pair {
	return func(r *rig) (op, op) {
		value, insert := text(size), "INSERT INTO "+r.payments()+" (cents) VALUES (500)"

		flow := idempotency.NewFlow("checkout", func(ctx context.Context, _ int) (got string, err error) {
			for _, step := range steps {
				if step.inTx {
					got, err = idempotency.StepTx(ctx, step.name, func(_ context.Context, tx *gorm.DB) (string, error) {
						return value, tx.Exec(insert).Error
					})
				} else {
					got, err = idempotency.Step(ctx, step.name, func(context.Context, string) (string, error) { return value, nil })
				}
				check(err)
			}
			return got, nil
		})
		ours := func(ctx context.Context) error { return expectNew(flow.Do(ctx, r.store, newKey(), 500)) }

		return ours, r.dbosWorkflow(value, func(ctx dbos.Context, source *dbos.DataSource) (got string, err error) {
			for _, step := range steps {
				if step.inTx {
					got, err = dbos.RunAsTransaction(ctx, source, func(ctx context.Context, tx dbos.Tx) (string, error) {
						_, err := tx.Exec(ctx, insert)
						return value, err
					})
				} else {
					got, err = dbos.RunAsStep(ctx, func(context.Context) (string, error) { return value, nil })
				}
				check(err)
			}
			return got, nil
		})
	}
}

type riverJob struct{ Key string }

func (riverJob) Kind() string { return "payment" }

// againstRiver uses a client that only inserts, so that no worker competes for the server.
func againstRiver(r *rig) (op, op) {
	pool, schema := r.peerPool()
	driver := riverpgxv5.New(pool)
	migrator := must(rivermigrate.New(driver, &rivermigrate.Config{Schema: schema}))
	must(migrator.Migrate(context.Background(), rivermigrate.DirectionUp, nil))
	client := must(river.NewClient(driver, &river.Config{Schema: schema}))

	ours, _ := reserveNew(newKey)(r)
	return ours, func(ctx context.Context) error {
		inserted := must(client.Insert(ctx, riverJob{newKey()}, &river.InsertOpts{UniqueOpts: river.UniqueOpts{ByArgs: true}}))
		return expect(!inserted.UniqueSkippedAsDuplicate, nil)
	}
}
