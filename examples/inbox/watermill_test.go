package main

import (
	"context"
	"encoding/json"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

// This file holds the Watermill recipe that docs/consumers.md shows.

var errPoison = errors.New("the message cannot be applied")

func addDeposits(router *message.Router, sub message.Subscriber, pub message.Publisher, store *idempotency.Store) error {
	poison, err := middleware.PoisonQueueWithFilter(pub, "deposits.dead", func(err error) bool { return errors.Is(err, errPoison) })
	if err != nil {
		return err
	}
	retry := middleware.Retry{MaxRetries: 4, InitialInterval: time.Second, MaxInterval: time.Minute, Multiplier: 2}
	retry.ShouldRetry = func(p middleware.RetryParams) bool { return idempotency.ActionFor(p.Err) == idempotency.Redeliver }
	router.AddConsumerHandler("deposits", "deposits", sub, func(msg *message.Message) error {
		var fnErr error
		request := idempotency.Request{Key: msg.UUID, Payload: []byte(msg.Payload)}
		_, err := idempotency.DoTx(msg.Context(), store, request, func(_ context.Context, tx *gorm.DB) (struct{}, error) {
			fnErr = creditJSON(tx, msg.Payload)
			return struct{}{}, fnErr
		})
		switch action := idempotency.ActionFor(err); {
		case action == idempotency.Ack:
			return nil
		case action == idempotency.DeadLetter, fnErr != nil && !isInterrupted(msg.Context(), err):
			return errors.Join(errPoison, err)
		}
		return err
	}).AddMiddleware(poison, retry.Middleware)
	return nil
}

func creditJSON(tx *gorm.DB, data []byte) error {
	var d Deposit
	if err := json.Unmarshal(data, &d); err != nil {
		return err
	}
	return credit(tx, d)
}

func TestWatermill_AppliesOnceOrDeadLetters(t *testing.T) { synctest.Test(t, testWatermillOutcomes) }

func testWatermillOutcomes(t *testing.T) {
	db, store, _ := openFaultyDatabase(t)
	_, err := idempotency.Do(t.Context(), store, idempotency.Request{Key: "abandoned"}, func(context.Context) (int, error) {
		return 0, errors.New("unknown")
	})
	require.Error(t, err)

	channel := gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, watermill.NopLogger{})
	deadChannel := gochannel.NewGoChannel(gochannel.Config{Persistent: true}, watermill.NopLogger{})
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	require.NoError(t, err)
	var deliveries atomic.Int32
	router.AddMiddleware(func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			deliveries.Add(1)
			return next(msg)
		}
	})
	require.NoError(t, addDeposits(router, channel, deadChannel, store))
	go func() { assert.NoError(t, router.Run(t.Context())) }()
	<-router.Running()
	defer router.Close()

	messages := [][2]string{
		{"twice", `{"account":"ann","cents":100}`},
		{"twice", `{"account":"ann","cents":100}`},
		{"final", `{"account":"ann","cents":-1}`},
		{"final", `{"account":"ann","cents":-1}`},
		{"twice", `{"account":"ann","cents":7}`},
		{"abandoned", `{"account":"ann","cents":7}`},
		{"failing", `{"account":"bob","cents":7}`},
	}
	for _, m := range messages { // Publish returns once the message is acknowledged.
		require.NoError(t, channel.Publish("deposits", message.NewMessage(m[0], []byte(m[1]))))
	}
	assert.EqualValues(t, len(messages), deliveries.Load())
	var ann Account
	require.NoError(t, db.Take(&ann).Error)
	assert.EqualValues(t, 100, ann.Cents)

	dead, err := deadChannel.Subscribe(t.Context(), "deposits.dead")
	require.NoError(t, err)
	var ids []string
	for len(ids) < 3 {
		select {
		case letter := <-dead:
			ids = append(ids, letter.UUID)
			letter.Ack()
		case <-time.After(time.Minute):
			require.FailNow(t, "a dead letter is missing", ids)
		}
	}
	assert.ElementsMatch(t, []string{"twice", "abandoned", "failing"}, ids)
}
