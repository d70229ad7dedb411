package engine

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// Attachments identifies the immutable rows that continue a resumable record's value, so that
// the record itself stays small. A row is written in the transaction that adds it to the
// record's Note, and erased in the one that completes the record. So no row outlives its
// record's value. The rows have no key or scope.
type Attachments struct {
	// Token is the rows' owner, and determines their IDs.
	Token model.Token `json:"token"`
	Count int         `json:"count"`
}

// ErrAttachmentMissing means that a record has been completed since it was read, or that one
// of its rows was deleted.
var ErrAttachmentMissing = errors.New("a row of the record's journal is missing")

// Next returns a with one more row.
func (a Attachments) Next() Attachments {
	if a.Count == 0 {
		a.Token = model.NewToken()
	}
	a.Count++
	return a
}

func (a Attachments) newRow(index int) model.Record {
	return model.Record{ID: sha256.Sum256(fmt.Appendf(nil, "attachment %x %d", a.Token[:], index)), Owner: a.Token}
}

// isAttachment reports whether r, which Scan returned, is an attachment or the tombstone of one.
func isAttachment(r *model.Record) bool { return r.Version == model.Format3 && r.Key == "" }

// ReadAttachments returns the data of a's rows, in order.
func (e *Engine) ReadAttachments(ctx context.Context, a Attachments) ([][]byte, error) {
	if a.Count == 0 {
		return nil, nil
	}
	ids := make([]model.ID, a.Count)
	for i := range ids {
		ids[i] = a.newRow(i).ID
	}
	rows, err := e.GetAll(ctx, ids...)
	if err != nil {
		return nil, err
	}
	data := make([][]byte, len(rows))
	for i, row := range rows {
		if !row.Live() {
			return nil, wrapError("read", ErrAttachmentMissing)
		}
		data[i], err = e.OpenValue(row.Record)
		if err != nil {
			return nil, err
		}
	}
	return data, nil
}

// putAttachment writes v.NewAttachment, if v has one, in e's transaction.
func (e *Engine) putAttachment(ctx context.Context, v Value) error {
	if v.NewAttachment == nil {
		return nil
	}
	row := v.Attachments.newRow(v.Attachments.Count - 1)
	markDone(&row, model.Value, model.Timing{Queue: model.InternalQueue})
	if err := e.SealValue(&row, Value{Data: v.NewAttachment, Format: model.Format3}); err != nil {
		return wrapError("save progress", err)
	}
	_, err := e.put(ctx, &row)
	return wrapError("save progress", err)
}

// writeAndErase calls write, which replaces a record by next. If the record has attachments, it
// does so in a transaction, in which it erases them if the record was replaced.
func (e *Engine) writeAndErase(ctx context.Context, next *model.Record, a Attachments, write func(*Engine) (repository.Entry, error)) (stored repository.Entry, err error) {
	if a.Count == 0 {
		return write(e)
	}
	tombstones := make([]*model.Record, a.Count)
	for i := range tombstones {
		tombstones[i] = toReleased(a.newRow(i))
		tombstones[i].Version = model.Format3
		tombstones[i].Stamp(model.Timing{TTL: -time.Second}) // The next purge deletes it.
	}
	e.countWrites(a.Count)
	err = e.transact(ctx, func(e *Engine) (err error) {
		stored, err = write(e)
		if err == nil && stored.Is(next) {
			_, _, err = e.putAll(ctx, tombstones...)
		}
		return err
	})
	return stored, err
}
