package main

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

const validDeposit = `{"id":"m1","account":"ann","cents":100}`

// recordingPublisher is a Watermill publisher that keeps the IDs of its messages.
type recordingPublisher struct {
	mu  sync.Mutex
	ids []string
}

func (p *recordingPublisher) Close() error { return nil }

func (p *recordingPublisher) Publish(_ string, messages ...*message.Message) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, msg := range messages {
		p.ids = append(p.ids, msg.UUID)
	}
	return nil
}

// startRouter runs the Watermill recipe, and publishes validDeposit to it.
func startRouter(t *testing.T, store *idempotency.Store, deadLetters message.Publisher) *message.Router {
	channel := gochannel.NewGoChannel(gochannel.Config{}, watermill.NopLogger{})
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	require.NoError(t, err)
	require.NoError(t, addDeposits(router, channel, deadLetters, store))
	go func() { assert.NoError(t, router.Run(t.Context())) }()
	<-router.Running()
	require.NoError(t, channel.Publish("deposits", message.NewMessage("m1", []byte(validDeposit))))
	return router
}

// drainRouter advances the fake clock past every backoff, and closes the router.
func drainRouter(t *testing.T, router *message.Router) {
	time.Sleep(time.Hour)
	require.NoError(t, router.Close())
}

func TestWatermill_CloseNeverDeadLetters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db, store, faults := openFaultyDatabase(t)
		var deadLetters recordingPublisher
		faults.beforeCredit.Store(new(func(ctx context.Context) { <-ctx.Done() }))
		router := startRouter(t, store, &deadLetters)
		synctest.Wait()
		require.NoError(t, router.Close())
		synctest.Wait()
		assert.Empty(t, deadLetters.ids)
		assert.Zero(t, readBalance(t, db))

		faults.beforeCredit.Store(nil)
		drainRouter(t, startRouter(t, store, &deadLetters))
		assert.EqualValues(t, 100, readBalance(t, db))
	})
}

func TestWatermill_OutageNeverDeadLetters(t *testing.T) {
	for _, outage := range outages {
		t.Run(outage.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				db, store, faults := openFaultyDatabase(t)
				var deadLetters recordingPublisher
				outage.start(faults)
				drainRouter(t, startRouter(t, store, &deadLetters))
				assert.Empty(t, deadLetters.ids)
				assert.EqualValues(t, 100, readBalance(t, db))
			})
		})
	}
}

// consumeValidDeposit passes each delivery of validDeposit to the JetStream consumer, under
// a context from newContext, until it is acknowledged or dead-lettered. It returns the dead letters.
func consumeValidDeposit(t *testing.T, store *idempotency.Store, newContext func() context.Context) []string {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	broker, err := startBroker(t.TempDir())
	require.NoError(t, err)
	defer broker.Shutdown()
	conn, err := nats.Connect(broker.ClientURL())
	require.NoError(t, err)
	defer conn.Close()
	b, err := connect(ctx, conn, time.Minute)
	require.NoError(t, err)
	require.NoError(t, b.publish(ctx, validDeposit))

	c := consumer{store: store, js: b.js, retryCounts: b.retryCounts, initialBackoff: time.Microsecond}
	var group sync.WaitGroup
	defer group.Wait()
	defer cancel()
	group.Go(func() {
		handle := func(_ context.Context, msg jetstream.Msg) error { return c.handle(newContext(), msg) }
		assert.NoError(t, consume(ctx, b.queue, handle))
	})
	require.NoError(t, b.waitUntilEmpty(ctx))
	deadLetters, err := b.listDeadLetters(ctx)
	require.NoError(t, err)
	return deadLetters
}

func TestJetStream_OutageNeverDeadLetters(t *testing.T) {
	for _, outage := range outages {
		t.Run(outage.name, func(t *testing.T) {
			t.Parallel()
			db, store, faults := openFaultyDatabase(t)
			outage.start(faults)
			assert.Empty(t, consumeValidDeposit(t, store, t.Context))
			assert.EqualValues(t, 100, readBalance(t, db))
		})
	}
}

func TestJetStream_CancellationNeverDeadLetters(t *testing.T) {
	t.Parallel()
	db, store, faults := openFaultyDatabase(t)
	deliveryCount := 0
	deadLetters := consumeValidDeposit(t, store, func() context.Context {
		deliveryCount++
		if deliveryCount > interruptionCount {
			faults.beforeCredit.Store(nil)
			return t.Context()
		}
		ctx, cancel := context.WithCancel(t.Context())
		faults.beforeCredit.Store(new(func(statementCtx context.Context) {
			cancel()
			<-statementCtx.Done()
		}))
		return ctx
	})
	assert.Empty(t, deadLetters)
	assert.EqualValues(t, 100, readBalance(t, db))
}
