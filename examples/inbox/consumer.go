package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

// Account is a row that messages change.
type Account struct {
	Name  string `gorm:"primaryKey;size:255"`
	Cents int64
}

// Deposit is a message. Its publisher chooses the ID, and keeps it when it sends again.
type Deposit struct {
	ID      string `json:"id"`
	Account string `json:"account"`
	Cents   int64  `json:"cents"`
}

const (
	depositSubject    = "bank.deposits"
	deadLetterSubject = "bank.dead"
)

// credit adds d to its account. It is not idempotent.
func credit(tx *gorm.DB, d Deposit) error {
	if d.Cents <= 0 {
		return idempotency.Final(errors.New("a deposit must be positive"))
	}
	result := tx.Model(&Account{}).Where("name = ?", d.Account).Update("cents", gorm.Expr("cents + ?", d.Cents))
	if result.Error == nil && result.RowsAffected == 0 {
		return errors.New("the account does not exist") // It may exist by the next delivery.
	}
	return result.Error
}

// isInterrupted reports whether a call failed because ctx was cancelled or the database
// aborted the transaction. Such an error says nothing about the message.
func isInterrupted(ctx context.Context, err error) bool {
	return err != nil && ctx.Err() != nil || errors.Is(err, idempotency.ErrTxAborted)
}

type consumer struct {
	store          *idempotency.Store // Each consumer of a message needs a scope of its own.
	js             jetstream.JetStream
	retryCounts    jetstream.KeyValue
	initialBackoff time.Duration // The delay before the first redelivery. It doubles up to 32 times this value.
}

// handle applies one delivery of a message, and tells the broker what to do with it.
func (c consumer) handle(ctx context.Context, msg jetstream.Msg) error {
	meta, err := msg.Metadata()
	if err != nil {
		return err
	}
	var d Deposit
	if err := json.Unmarshal(msg.Data(), &d); err != nil {
		return c.deadLetter(ctx, msg, meta, err)
	}
	retries := retryCounter{bucket: c.retryCounts, meta: meta}
	request := idempotency.Request{Key: d.ID, Payload: json.RawMessage(msg.Data())}
	_, err = idempotency.DoTx(ctx, c.store, request, func(ctx context.Context, tx *gorm.DB) (struct{}, error) {
		if err := retries.increment(ctx); err != nil {
			return struct{}{}, err
		}
		return struct{}{}, credit(tx, d)
	})
	if isInterrupted(ctx, err) {
		retries.undoIncrement(ctx)
	}
	switch action := idempotency.ActionFor(err); {
	case action == idempotency.Ack:
		return msg.Ack()
	case action == idempotency.DeadLetter, errors.Is(err, errRetryLimit):
		return c.deadLetter(ctx, msg, meta, err)
	}
	return errors.Join(err, msg.NakWithDelay(c.initialBackoff<<min(meta.NumDelivered-1, 5)))
}

// deadLetter publishes the message for a person to look at, and only then ends its delivery.
// If the process dies in between, the broker recognises the second copy by its ID.
func (c consumer) deadLetter(ctx context.Context, msg jetstream.Msg, meta *jetstream.MsgMetadata, reason error) error {
	letter := nats.NewMsg(deadLetterSubject)
	letter.Data = msg.Data()
	letter.Header.Set("Reason", reason.Error())
	if _, err := c.js.PublishMsg(ctx, letter, jetstream.WithMsgID(fmt.Sprint("dead-", meta.Sequence.Stream))); err != nil {
		return err
	}
	return msg.Term()
}

// consume passes the queue's messages to handle until ctx ends.
func consume(ctx context.Context, queue jetstream.Consumer, handle func(context.Context, jetstream.Msg) error) error {
	// It fetches one message at a time, because the broker counts a buffered one as delivered.
	subscription, err := queue.Consume(func(msg jetstream.Msg) {
		if err := handle(ctx, msg); err != nil {
			log.Printf("the broker will deliver the message again: %v", err)
		}
	}, jetstream.PullMaxMessages(1))
	if err != nil {
		return err
	}
	<-ctx.Done()
	subscription.Drain()
	<-subscription.Closed()
	return nil
}
