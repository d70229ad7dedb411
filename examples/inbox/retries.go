package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"strconv"

	"github.com/nats-io/nats.go/jetstream"
)

// maxRetries is how often the handler may run for a message after its first delivery.
const maxRetries = 4

var errRetryLimit = fmt.Errorf("the handler failed in %d retries", maxRetries)

// retryCounter counts the runs of the handler for one redelivered message. The broker's
// NumDelivered cannot be the limit, because it also grows during a database outage.
type retryCounter struct {
	bucket jetstream.KeyValue
	meta   *jetstream.MsgMetadata

	previousCount int
	revision      uint64 // The revision that increment wrote, or 0.
}

func (r *retryCounter) key() string { return strconv.FormatUint(r.meta.Sequence.Stream, 10) }

// increment counts a run, or returns errRetryLimit. Call it first in DoTx's fn: the key's
// lock then serializes it, a crash in the handler is counted, and a replay is not.
func (r *retryCounter) increment(ctx context.Context) error {
	if r.meta.NumDelivered == 1 {
		return nil
	}
	ctx = context.WithoutCancel(ctx) // A cancelled Put would leave the revision unknown.
	entry, err := r.bucket.Get(ctx, r.key())
	if err == nil {
		r.previousCount, err = strconv.Atoi(string(entry.Value()))
	}
	if err != nil && !errors.Is(err, jetstream.ErrKeyNotFound) {
		return err
	}
	if r.previousCount >= maxRetries {
		return errRetryLimit
	}
	r.revision, err = r.bucket.PutString(ctx, r.key(), strconv.Itoa(r.previousCount+1))
	return err
}

// undoIncrement restores the count after an interrupted run.
func (r *retryCounter) undoIncrement(ctx context.Context) {
	if r.revision == 0 {
		return
	}
	_, err := r.bucket.Update(context.WithoutCancel(ctx), r.key(), []byte(strconv.Itoa(r.previousCount)), r.revision)
	if err != nil {
		log.Printf("restore the retry count of message %s: %v", r.key(), err)
	}
}
