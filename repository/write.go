package repository

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/sqlconn"
	"github.com/idempotency/idempotency/model"
)

// pendingWrite is one record of a Put or a Swap. Only Swap uses its Expect.
type pendingWrite struct {
	Change
	// result receives the record that is stored afterwards.
	result *Entry
}

// Put implements Repository.
func (g *GORM) Put(ctx context.Context, records []*model.Record) ([]Entry, error) {
	writes := make([]pendingWrite, len(records))
	for i, r := range records {
		writes[i].Next = r
	}
	return g.writeInBatches(ctx, writes, g.table.MaxRows, g.putBatch)
}

// Swap implements Repository.
func (g *GORM) Swap(ctx context.Context, changes []Change) ([]Entry, error) {
	writes := make([]pendingWrite, len(changes))
	for i, c := range changes {
		writes[i].Change = c
	}
	return g.writeInBatches(ctx, writes, g.table.MaxChanges(), g.swapBatch)
}

// writeInBatches passes the writes to writeBatch in batches that fit one statement, and returns
// their results in the original order.
func (g *GORM) writeInBatches(
	ctx context.Context, writes []pendingWrite, maxRows int, writeBatch func(context.Context, []pendingWrite) error,
) ([]Entry, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	entries := make([]Entry, len(writes))
	for i := range writes {
		writes[i].result = &entries[i]
	}
	// Every writer locks in ID order, so that writers do not deadlock each other.
	slices.SortFunc(writes, func(a, b pendingWrite) int { return bytes.Compare(a.Next.ID[:], b.Next.ID[:]) })
	for len(writes) > 0 {
		rowCount, err := g.countFittingRows(writes[:min(len(writes), maxRows)])
		if err == nil {
			err = writeBatch(ctx, writes[:rowCount])
		}
		if err != nil && g.tx != nil {
			err = g.tx.Abort(ctx, err)
		}
		if err != nil && rowCount == 1 && g.table.IsTooLarge != nil && g.table.IsTooLarge(err) {
			err = fmt.Errorf("%w: %w", ErrInvalidRecord, err)
		}
		if err != nil {
			return nil, err
		}
		writes = writes[rowCount:]
	}
	return entries, nil
}

// countFittingRows returns how many of the first writes fit the server's largest packet.
func (g *GORM) countFittingRows(writes []pendingWrite) (int, error) {
	const statementOverhead, rowOverhead = 2048, 512
	size := statementOverhead
	for rowCount, w := range writes {
		r := w.Next
		size += rowOverhead + 2*(len(r.Key)+len(r.Scope)+len(r.Result)) // Values may be sent in hexadecimal.
		switch {
		case g.table.MaxPacket == 0 || size <= g.table.MaxPacket:
		case rowCount > 0:
			return rowCount, nil
		default: // The server would close the connection without an error message.
			return 0, sqlconn.NewPermanentError(fmt.Errorf(
				"%w: a result of %d bytes needs a statement of %d bytes, and the server's largest packet is %d",
				ErrInvalidRecord, len(r.Result), size, g.table.MaxPacket))
		}
	}
	return len(writes), nil
}

const (
	// maxPutAttempts limits how often putBatch writes a record that it then does not read back.
	maxPutAttempts = 100
	// On a distributed engine a record can be expired by the clock of the node that reads it, and
	// not yet by the clock of the node that writes. putBatch then waits skewRetryInterval between
	// attempts, which in total covers twice the documented limit on clock skew.
	skewRetryInterval = 25 * time.Millisecond
	// immediatePutAttempts is how many attempts putBatch makes before it suspects clock skew.
	immediatePutAttempts = 3
)

var errNotReadBack = sqlconn.NewPermanentError(errors.New(
	"written rows cannot be read back: check the table's triggers and row security, and the clocks of the database's nodes"))

// putBatch sets the result of each write of one batch.
func (g *GORM) putBatch(ctx context.Context, writes []pendingWrite) error {
	// Reservations usually find no record, so they first try the cheaper Add.
	replace := slices.ContainsFunc(writes, func(w pendingWrite) bool { return !w.Next.Reserves() })
	isSharedReservation := g.tx == nil && slices.ContainsFunc(writes, func(w pendingWrite) bool { return w.Next.Reserves() })
	sawDuplicate, sawReplaceable := false, false
	if isSharedReservation {
		defer func() { g.sawDuplicate.Store(sawDuplicate) }()
	}
	// readBack completes each write for which isFinal accepts the stored record, and keeps the others.
	readBack := func(isFinal func(stored Entry, r *model.Record) bool) error {
		entries, err := g.get(ctx, collectIDs(writes), true)
		remaining := writes[:0]
		sawReplaceable = false
		for i, w := range writes {
			stored := entries[i]
			sawDuplicate = sawDuplicate || stored.Record != nil && stored.Owner != w.Next.Owner
			if isFinal(stored, w.Next) {
				*w.result = stored
			} else {
				remaining = append(remaining, w)
				sawReplaceable = sawReplaceable || stored.Record != nil
			}
		}
		writes, replace = remaining, replace || sawReplaceable
		return err
	}

	// Duplicates tend to come in bursts, and a read resolves them without a lock or a commit.
	if isSharedReservation && g.sawDuplicate.Load() {
		err := readBack(func(stored Entry, r *model.Record) bool {
			return r.Reserves() && stored.Blocks(r) && stored.Owner != r.Owner
		})
		if err != nil {
			return err
		}
	}
	// A record that is absent, expired or released when it is read back is written again.
	for attempt := 0; len(writes) > 0; attempt++ {
		if attempt == maxPutAttempts {
			return errNotReadBack
		}
		if attempt >= immediatePutAttempts && sawReplaceable {
			time.Sleep(skewRetryInterval)
		}
		records, sentPut := collectRecords(writes), false
		wroteAll, err := g.write(ctx, func(s dialect.Session) dialect.Statement {
			// Only the first attempt may be an Add. Put locks a row that it finds, so its
			// commit waits for a synchronous standby even if an earlier attempt wrote the row.
			sentPut, replace = replace, true
			if sentPut {
				return g.table.Put(records, s)
			}
			return g.table.Add(records, s)
		})
		if err != nil {
			return err
		}
		if wroteAll {
			setWritten(writes)
			return nil
		}
		// After a Put, the writer's own record has won even if it has expired since.
		err = readBack(func(stored Entry, r *model.Record) bool { return stored.Blocks(r) || sentPut && stored.Is(r) })
		if err != nil {
			return err
		}
	}
	return nil
}

// swapBatch sets the result of each write of one batch.
func (g *GORM) swapBatch(ctx context.Context, writes []pendingWrite) error {
	changes := make([]Change, len(writes))
	for i, w := range writes {
		changes[i] = w.Change
	}
	wroteAll, err := g.write(ctx, func(s dialect.Session) dialect.Statement { return g.table.Swap(changes, s) })
	if err != nil {
		return err
	}
	if wroteAll {
		setWritten(writes)
		return nil
	}
	entries, err := g.get(ctx, collectIDs(writes), true)
	for i, w := range writes {
		*w.result = entries[i]
	}
	return err
}

func setWritten(writes []pendingWrite) {
	for _, w := range writes {
		*w.result = Written(w.Next)
	}
}

func collectIDs(writes []pendingWrite) []model.ID {
	ids := make([]model.ID, len(writes))
	for i, w := range writes {
		ids[i] = w.Next.ID
	}
	return ids
}

func collectRecords(writes []pendingWrite) []*model.Record {
	records := make([]*model.Record, len(writes))
	for i, w := range writes {
		records[i] = w.Next
	}
	return records
}
