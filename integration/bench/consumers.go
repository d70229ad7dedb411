package main

import (
	"context"
	"errors"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

// messageHandler inserts a message's row. It has no result, as in docs/consumers.md.
type messageHandler func(tx *gorm.DB) error

func newMessageHandler(r *rig) messageHandler {
	table := r.payments()
	return func(tx *gorm.DB) error { return tx.Table(table).Create(&payment{Cents: 500}).Error }
}

func consumeWithDoBatchTx(batchSize int) func(*rig) op {
	return func(r *rig) op {
		handle := newMessageHandler(r)
		return func(ctx context.Context) error {
			requests := make([]idempotency.Request, batchSize)
			for i := range requests {
				requests[i] = idempotency.Request{Key: newKey(), Payload: r.request}
			}
			results, err := idempotency.DoBatchTx(ctx, r.store, requests,
				func(_ context.Context, tx *gorm.DB, _ int) (struct{}, error) { return struct{}{}, handle(tx) })
			for _, result := range results {
				err = errors.Join(err, expect(result.Stored && !result.Replayed, result.Err))
			}
			return err
		}
	}
}

func consumeWithDoTx(batchSize int) func(*rig) op {
	return func(r *rig) op {
		handle := newMessageHandler(r)
		return func(ctx context.Context) error {
			for _, key := range newKeys(batchSize) {
				result, err := idempotency.DoTx(ctx, r.store, idempotency.Request{Key: key, Payload: r.request},
					func(_ context.Context, tx *gorm.DB) (struct{}, error) { return struct{}{}, handle(tx) })
				if err := expect(result.Stored && !result.Replayed, err); err != nil {
					return err
				}
			}
			return nil
		}
	}
}

// consumeWithInboxTable inserts each message's ID and row in one transaction for the batch. It
// has no savepoints, so one failure would roll back the whole batch.
func consumeWithInboxTable(batchSize int) func(*rig) op {
	return func(r *rig) op {
		handle := newMessageHandler(r)
		return func(ctx context.Context) error {
			return r.DB.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
				for _, key := range newKeys(batchSize) {
					if err := errors.Join(gormReserve(tx, r.rawTable, key), handle(tx)); err != nil {
						return err
					}
				}
				return nil
			})
		}
	}
}
