package main

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// retention is how long the stream keeps a message.
const retention = 7 * 24 * time.Hour

// startBroker runs a NATS server inside this process. A service would connect to its own.
func startBroker(dir string) (*server.Server, error) {
	broker, err := server.NewServer(&server.Options{
		Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: true, StoreDir: dir, NoSigs: true,
	})
	if err != nil {
		return nil, err
	}
	broker.Start()
	if !broker.ReadyForConnections(time.Minute) {
		broker.Shutdown()
		return nil, errors.New("the broker did not start")
	}
	return broker, nil
}

// bank is a connection to the stream that holds deposits and dead letters.
type bank struct {
	js     jetstream.JetStream
	stream jetstream.Stream
	queue  jetstream.Consumer
	// retryCounts is the bucket of retryCounter.
	retryCounts jetstream.KeyValue
}

// connect creates the stream, the bucket and the queue of deposits if they are missing. The broker
// delivers a message again if it hears nothing of it for ackWait.
func connect(ctx context.Context, conn *nats.Conn, ackWait time.Duration) (b bank, err error) {
	if b.js, err = jetstream.New(conn); err != nil {
		return b, err
	}
	b.stream, err = b.js.CreateOrUpdateStream(ctx, jetstream.StreamConfig{
		Name: "BANK", Subjects: []string{depositSubject, deadLetterSubject}, MaxAge: retention,
	})
	if err != nil {
		return b, err
	}
	b.retryCounts, err = b.js.CreateOrUpdateKeyValue(ctx, jetstream.KeyValueConfig{Bucket: "deposit-retries", TTL: retention})
	if err != nil {
		return b, err
	}
	b.queue, err = b.stream.CreateOrUpdateConsumer(ctx, jetstream.ConsumerConfig{
		Durable: "deposits", FilterSubject: depositSubject, AckWait: ackWait,
	})
	return b, err
}

func (b bank) publish(ctx context.Context, messages ...string) error {
	for _, message := range messages {
		if _, err := b.js.Publish(ctx, depositSubject, []byte(message)); err != nil {
			return err
		}
	}
	return nil
}

// waitUntilEmpty returns once every deposit has been acknowledged or dead-lettered.
func (b bank) waitUntilEmpty(ctx context.Context) error {
	// The queue's own count of waiting messages can lag behind a publisher, so the stream is asked.
	last, err := b.stream.GetLastMsgForSubject(ctx, depositSubject)
	if err != nil {
		return err
	}
	for {
		info, err := b.queue.Info(ctx)
		if err != nil || info.Delivered.Stream >= last.Sequence && info.NumAckPending == 0 {
			return err
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// listDeadLetters returns the messages on the dead-letter subject.
func (b bank) listDeadLetters(ctx context.Context) (letters []string, err error) {
	for next := uint64(1); ; {
		msg, err := b.stream.GetMsg(ctx, next, jetstream.WithGetMsgSubject(deadLetterSubject))
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return letters, nil
		} else if err != nil {
			return nil, err
		}
		letters, next = append(letters, string(msg.Data)), msg.Sequence+1
	}
}
