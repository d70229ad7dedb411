package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

// kafkaConsumer is the Kafka recipe of docs/consumers.md.
type kafkaConsumer struct {
	client  *kgo.Client // It needs kgo.DisableAutoCommit.
	store   *idempotency.Store
	backoff time.Duration
}

// consume applies batches until ctx is done, or a dead letter cannot be produced.
func (c kafkaConsumer) consume(ctx context.Context) error {
	for ctx.Err() == nil {
		fetches := c.client.PollRecords(ctx, 200)
		if fetches.IsClientClosed() {
			return kgo.ErrClientClosed
		}
		fetches.EachError(func(topic string, partition int32, err error) { log.Printf("fetch %s/%d: %v", topic, partition, err) })
		records := fetches.Records()
		if err := c.applyBatch(ctx, records); err != nil {
			return err
		}
		if err := c.client.CommitRecords(ctx, records...); err != nil {
			log.Printf("commit offsets: %v", err) // The next owner of the partition replays the records.
		}
	}
	return ctx.Err()
}

// applyBatch returns nil once each record is applied or dead-lettered. Only a batch that
// commits counts towards maxRetries, so an outage never dead-letters a record.
func (c kafkaConsumer) applyBatch(ctx context.Context, records []*kgo.Record) error {
	for retryCount := 0; len(records) > 0; {
		pending, dead, err := c.creditBatch(ctx, records, retryCount < maxRetries)
		if err != nil {
			log.Printf("apply %d records: %v", len(records), err)
		} else {
			if err := c.client.ProduceSync(ctx, dead...).FirstErr(); err != nil || len(pending) == 0 {
				return err
			}
			records = pending
			retryCount++
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(c.backoff << retryCount):
		}
	}
	return nil
}

// creditBatch returns the records to retry, and the dead letters to produce.
func (c kafkaConsumer) creditBatch(ctx context.Context, records []*kgo.Record, canRetry bool) (pending, dead []*kgo.Record, err error) {
	requests := make([]idempotency.Request, len(records))
	for i, record := range records {
		requests[i] = idempotency.Request{Key: readMessageID(record), Payload: record.Value}
	}
	results, err := idempotency.DoBatchTx(ctx, c.store, requests, func(_ context.Context, tx *gorm.DB, i int) (struct{}, error) {
		return struct{}{}, creditJSON(tx, records[i].Value)
	})
	if err != nil {
		return nil, nil, err // Retry the whole batch.
	}
	for i, result := range results {
		switch action := idempotency.ActionFor(result.Err); {
		case action == idempotency.Redeliver && canRetry:
			pending = append(pending, records[i])
		case action != idempotency.Ack:
			dead = append(dead, newDeadLetter(records[i], result.Err))
		}
	}
	return pending, dead, nil
}

// readMessageID returns the ID that the producer gave record, or "", which is an invalid key.
func readMessageID(record *kgo.Record) string {
	for _, header := range record.Headers {
		if header.Key == "id" {
			return string(header.Value)
		}
	}
	return ""
}

func newDeadLetter(record *kgo.Record, reason error) *kgo.Record {
	headers := append(slices.Clone(record.Headers), kgo.RecordHeader{Key: "reason", Value: []byte(reason.Error())})
	return &kgo.Record{Topic: "deposits.dead", Key: record.Key, Value: record.Value, Headers: headers}
}

const partitionCount = 4

// kafkaFixture is a kfake cluster with the topics deposits and deposits.dead.
type kafkaFixture struct {
	t           *testing.T
	ctx         context.Context
	cluster     *kfake.Cluster
	recordCount int64
}

func newKafkaFixture(t *testing.T) *kafkaFixture {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(partitionCount, "deposits"), kfake.SeedTopics(1, "deposits.dead"))
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	return &kafkaFixture{t: t, ctx: ctx, cluster: cluster}
}

func (f *kafkaFixture) newClient(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(f.cluster.ListenAddrs()...), kgo.FetchMaxWait(100*time.Millisecond))...)
	require.NoError(f.t, err)
	f.t.Cleanup(client.Close)
	return client
}

// produce writes deposits to the partitions in rotation.
func (f *kafkaFixture) produce(deposits ...Deposit) {
	var records []*kgo.Record
	for _, d := range deposits {
		records = append(records, &kgo.Record{
			Topic: "deposits", Partition: int32(f.recordCount % partitionCount),
			Value:   fmt.Appendf(nil, `{"account":%q,"cents":%d}`, d.Account, d.Cents),
			Headers: []kgo.RecordHeader{{Key: "id", Value: []byte(d.ID)}},
		})
		f.recordCount++
	}
	require.NoError(f.t, f.newClient(kgo.RecordPartitioner(kgo.ManualPartitioner())).ProduceSync(f.ctx, records...).FirstErr())
}

// startConsumer adds a member to the group. stop cancels it, and makes it leave the group.
func (f *kafkaFixture) startConsumer(store *idempotency.Store, options ...kgo.Opt) (stop func()) {
	client := f.newClient(append(options,
		kgo.ConsumerGroup("bank"), kgo.ConsumeTopics("deposits"), kgo.DisableAutoCommit(), kgo.HeartbeatInterval(100*time.Millisecond))...)
	ctx, cancel := context.WithCancel(f.ctx)
	var group sync.WaitGroup
	group.Go(func() {
		assert.ErrorIs(f.t, kafkaConsumer{client, store, time.Millisecond}.consume(ctx), context.Canceled)
	})
	stop = func() {
		cancel()
		group.Wait()
		client.Close()
	}
	f.t.Cleanup(stop)
	return stop
}

// waitForDeadLetters waits until every offset is committed, and returns the dead letters' distinct IDs.
func (f *kafkaFixture) waitForDeadLetters() []string {
	_, err := f.cluster.WaitGroupInfo(f.ctx, "bank", func(group *kfake.GroupInfo) bool {
		var committedCount int64
		for _, commit := range cmp.Or(group, &kfake.GroupInfo{}).Commits["deposits"] {
			committedCount += commit.Offset
		}
		return committedCount == f.recordCount
	})
	require.NoError(f.t, err)
	var ids []string
	client := f.newClient(kgo.ConsumeTopics("deposits.dead"))
	for int64(len(ids)) < f.cluster.PartitionInfo("deposits.dead", 0).HighWatermark {
		fetches := client.PollFetches(f.ctx)
		require.NoError(f.t, fetches.Err())
		fetches.EachRecord(func(record *kgo.Record) { ids = append(ids, readMessageID(record)) })
	}
	return slices.Compact(slices.Sorted(slices.Values(ids)))
}

// pollHook is called for each record that a client returns from a poll.
type pollHook func(*kgo.Record)

func (h pollHook) OnFetchRecordUnbuffered(record *kgo.Record, isPolled bool) {
	if isPolled {
		h(record)
	}
}

func TestKafka_RebalanceAppliesEachRecordOnce(t *testing.T) {
	t.Parallel()
	db, store, faults := openFaultyDatabase(t)
	f := newKafkaFixture(t)
	var deposits []Deposit
	for i := range 100 {
		deposits = append(deposits, Deposit{fmt.Sprint("m", i), "ann", 1})
	}
	f.produce(append(deposits, deposits[0], Deposit{"final", "ann", -1}, Deposit{"failing", "bob", 1}, Deposit{"", "ann", 1},
		Deposit{"m0", "ann", 7})...)

	// The first member blocks in its transaction until the second has polled one of its records.
	isBlocked, signalBlocked := context.WithCancel(f.ctx)
	hasOverlap, signalOverlap := context.WithCancel(f.ctx)
	faults.beforeCredit.Store(new(func(context.Context) {
		signalBlocked()
		<-hasOverlap.Done()
	}))
	var firstPolled sync.Map
	stopFirst := f.startConsumer(store, kgo.WithHooks(pollHook(func(r *kgo.Record) {
		firstPolled.Store([2]int64{int64(r.Partition), r.Offset}, nil)
	})))
	<-isBlocked.Done()
	f.startConsumer(store, kgo.WithHooks(pollHook(func(r *kgo.Record) {
		if _, ok := firstPolled.Load([2]int64{int64(r.Partition), r.Offset}); ok {
			signalOverlap()
		}
	})))
	assert.Equal(t, []string{"", "failing", "m0"}, f.waitForDeadLetters())
	assert.EqualValues(t, 100, readBalance(t, db))

	stopFirst()
	f.produce(slices.Repeat([]Deposit{{"late", "ann", 1000}}, partitionCount)...)
	assert.Len(t, f.waitForDeadLetters(), 3)
	assert.EqualValues(t, 1100, readBalance(t, db))
}

func TestKafka_OutageNeverDeadLetters(t *testing.T) {
	for _, outage := range outages {
		t.Run(outage.name, func(t *testing.T) {
			t.Parallel()
			db, store, faults := openFaultyDatabase(t)
			f := newKafkaFixture(t)
			f.produce(Deposit{"m1", "ann", 100}, Deposit{"m2", "ann", 20})
			outage.start(faults)
			f.startConsumer(store)
			assert.Empty(t, f.waitForDeadLetters())
			assert.EqualValues(t, 120, readBalance(t, db))
		})
	}
}

func TestKafka_CancellationNeverDeadLetters(t *testing.T) {
	t.Parallel()
	db, store, faults := openFaultyDatabase(t)
	f := newKafkaFixture(t)
	f.produce(Deposit{"m1", "ann", 100}, Deposit{"m2", "ann", 20})
	isBlocked, signalBlocked := context.WithCancel(f.ctx)
	faults.beforeCredit.Store(new(func(ctx context.Context) {
		signalBlocked()
		<-ctx.Done()
	}))
	stop := f.startConsumer(store)
	<-isBlocked.Done()
	stop()
	faults.beforeCredit.Store(nil)
	f.startConsumer(store)
	assert.Empty(t, f.waitForDeadLetters())
	assert.EqualValues(t, 120, readBalance(t, db))
}
