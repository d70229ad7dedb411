package repository

import (
	"context"
	"database/sql"
	"errors"
	"iter"
	"slices"
	"sync"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/sqlconn"
	"github.com/idempotency/idempotency/model"
)

const (
	// purgeBatchSize is the number of rows in one DELETE. At 1,000 MariaDB turns an IN list into a join.
	purgeBatchSize = 999
	// maxPurgeConcurrency is how many of those run at once. A single one cannot keep up with batched inserts.
	maxPurgeConcurrency = 4
)

// Purge implements Repository. It skips rows that others have locked, and writes nothing
// if no record has expired. It never runs inside a transaction of the caller's.
func (g *GORM) Purge(ctx context.Context) iter.Seq2[Purged, error] {
	return func(yield func(Purged, error) bool) {
		// Usually nothing has expired. With a limit of one row, a server always uses the index.
		if ids, err := g.findExpired(ctx, 1); err != nil || len(ids) == 0 {
			yield(Purged{}, err)
			return
		}
		for {
			limit := purgeBatchSize * g.purgeConcurrency()
			ids, err := g.findExpired(ctx, limit)
			if err != nil {
				yield(Purged{}, err)
				return
			}
			deletedCount, err := g.deleteConcurrently(ctx, ids)
			// If none could be deleted, another purger is deleting the same rows.
			if !yield(Purged{Deleted: deletedCount}, err) || err != nil || len(ids) < limit || deletedCount == 0 {
				return
			}
		}
	}
}

// purgeConcurrency returns how many connections Purge may use. It leaves three quarters of a
// limited pool to other calls.
func (s *shared) purgeConcurrency() int {
	size := s.txPool.Size()
	switch {
	case s.table.Embedded:
		return 1
	case size == 0:
		return maxPurgeConcurrency
	}
	return min(max(size/4, 1), maxPurgeConcurrency)
}

// findExpired returns the IDs of up to limit expired records.
func (s *shared) findExpired(ctx context.Context, limit int) (ids []model.ID, err error) {
	err = runWithLockRetry(ctx, func() error {
		return s.runWithRetry(ctx, func() error {
			return s.db.Read(ctx, func(conn sqlconn.Conn) (err error) {
				ids, err = queryIDs(ctx, conn, s.table.Expired(limit))
				return err
			})
		})
	})
	return ids, err
}

// deleteConcurrently deletes each batch of ids on a connection of its own.
func (s *shared) deleteConcurrently(ctx context.Context, ids []model.ID) (totalCount int64, failures error) {
	var mu sync.Mutex
	var workers sync.WaitGroup
	for batch := range slices.Chunk(ids, purgeBatchSize) {
		workers.Go(func() {
			deletedCount, err := s.deleteUnlocked(ctx, batch)
			mu.Lock()
			defer mu.Unlock()
			totalCount += deletedCount
			failures = errors.Join(failures, err)
		})
	}
	workers.Wait()
	return totalCount, failures
}

// deleteUnlocked deletes those of ids that are still expired and not locked.
func (s *shared) deleteUnlocked(ctx context.Context, ids []model.ID) (deletedCount int64, err error) {
	deleteOnce := func() error {
		return s.runWithRetry(ctx, func() (err error) {
			deletedCount, err = s.deleteExpired(ctx, ids)
			return err
		})
	}
	if !s.table.CannotSkipLocked {
		err = runWithLockRetry(ctx, deleteOnce)
		return deletedCount, err
	}
	// One locked row fails the whole statement, so a binary search isolates it.
	err = deleteOnce()
	if !errors.Is(err, ErrLocked) {
		return deletedCount, err
	}
	if len(ids) == 1 {
		return 0, nil
	}
	firstCount, err := s.deleteUnlocked(ctx, ids[:len(ids)/2])
	if err != nil {
		return firstCount, err
	}
	secondCount, err := s.deleteUnlocked(ctx, ids[len(ids)/2:])
	return firstCount + secondCount, err
}

// deleteExpired makes one attempt to delete those of ids that are still expired.
func (s *shared) deleteExpired(ctx context.Context, ids []model.ID) (int64, error) {
	if statement, ok := s.table.DeleteExpired(ids); ok {
		result, err := s.db.Write(ctx, statement)
		if err != nil {
			return 0, err
		}
		return result.RowsAffected()
	}
	var lockedIDs []model.ID
	err := s.db.Transaction(ctx, func(conn sqlconn.Conn) (err error) {
		lockedIDs, err = queryIDs(ctx, conn, s.table.LockExpired(ids))
		if err == nil && len(lockedIDs) > 0 {
			_, err = conn.Exec(ctx, s.table.Delete(lockedIDs))
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	return int64(len(lockedIDs)), nil
}

func queryIDs(ctx context.Context, conn sqlconn.Conn, s dialect.Statement) (ids []model.ID, err error) {
	err = conn.Query(ctx, s, func(rows *sql.Rows) error {
		ids = append(ids, model.ID{})
		return rows.Scan(&ids[len(ids)-1])
	})
	return ids, err
}
