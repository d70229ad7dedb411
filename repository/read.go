package repository

import (
	"context"
	"database/sql"
	"iter"
	"slices"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/sqlconn"
	"github.com/idempotency/idempotency/model"
)

// Get implements Repository.
func (g *GORM) Get(ctx context.Context, ids []model.ID) ([]Entry, error) {
	entries := make([]Entry, 0, len(ids))
	for chunk := range slices.Chunk(ids, g.table.MaxRows) {
		found, err := g.get(ctx, chunk, false)
		if err != nil {
			return nil, err
		}
		entries = append(entries, found...)
	}
	return entries, nil
}

// get reads ids with one statement. afterWrite means that they have just been sent in a write.
func (g *GORM) get(ctx context.Context, ids []model.ID, afterWrite bool) ([]Entry, error) {
	found := make(map[model.ID]Entry, len(ids))
	err := g.read(ctx, func(conn sqlconn.Conn) error {
		clear(found)
		s := g.table.Get(ids, conn.Session, afterWrite)
		return conn.Query(ctx, s, func(rows *sql.Rows) error {
			r := new(model.Record)
			e, err := scanEntry(rows, r, (*[]byte)(&r.Result))
			found[r.ID] = e
			return err
		})
	})
	entries := make([]Entry, len(ids))
	for i, id := range ids {
		entries[i] = found[id]
	}
	return entries, err
}

// scanEntry reads the columns that every read returns into r, and the others into rest.
func scanEntry(rows *sql.Rows, r *model.Record, rest ...any) (Entry, error) {
	var n struct{ state, outcome, version, now int64 } // database/sql reads other integer types through a string.
	err := rows.Scan(append(append(make([]any, 0, 13), &r.ID, &n.state, &r.Owner, &r.Attempt, (*[]byte)(&r.PayloadHash),
		&n.outcome, &n.version, &r.CreatedAt, &r.LeaseUntil, &r.ExpiresAt, &n.now), rest...)...)
	r.State, r.Outcome, r.Version = model.State(n.state), model.Outcome(n.outcome), int16(n.version)
	return Entry{Record: r, Now: n.now}, err
}

const (
	// pageSize is the number of records in one page of Scan.
	pageSize = 2000
	// maxUnorderedCount is the most records that Scan reads with one sequential scan of the table.
	maxUnorderedCount = 100_000
)

// Scan implements Repository. It holds no connection while the caller has an entry.
func (g *GORM) Scan(ctx context.Context, filter Filter) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		for page, err := range g.scanPages(ctx, filter) {
			if err != nil {
				yield(Entry{}, err)
				return
			}
			for _, e := range page {
				if filter.Matches(e.Record) && !yield(e, nil) {
					return
				}
			}
		}
	}
}

// scanPages yields the records that the database selects for filter, which may be more than it matches.
func (g *GORM) scanPages(ctx context.Context, filter Filter) iter.Seq2[[]Entry, error] {
	where := dialect.Selection{OnlyRunning: filter.OnlyRunning, MinExpiry: filter.MinExpiry, MaxExpiry: filter.MaxExpiry}
	if filter.Scopes != nil {
		where.ScopePrefix, where.ScopeNames = filter.Scopes.Prefix(), filter.Scopes.Names()
	}
	return func(yield func([]Entry, error) bool) {
		// No index serves these filters. Paging in ID order reads the table in random order, which
		// is many times slower than a sequential scan, so it is kept for results that are too large.
		if filter.MaxExpiry == 0 && filter != All {
			page, err := g.queryPage(ctx, func(s dialect.Session) dialect.Statement { return g.table.Unordered(where, maxUnorderedCount, s) })
			if err != nil || len(page) < maxUnorderedCount {
				yield(page, err)
				return
			}
		}
		var after *model.Record
		for {
			page, err := g.queryPage(ctx, func(s dialect.Session) dialect.Statement { return g.table.Page(where, after, pageSize, s) })
			if !yield(page, err) || err != nil || len(page) < pageSize {
				return
			}
			after = page[pageSize-1].Record
		}
	}
}

// queryPage returns the records that the statement from build selects.
func (g *GORM) queryPage(ctx context.Context, build func(dialect.Session) dialect.Statement) (page []Entry, err error) {
	err = runWithLockRetry(ctx, func() error {
		return g.read(ctx, func(conn sqlconn.Conn) error {
			page = nil
			return conn.Query(ctx, build(conn.Session), func(rows *sql.Rows) error {
				r := new(model.Record)
				e, err := scanEntry(rows, r, (*string)(&r.Key), (*string)(&r.Scope))
				page = append(page, e)
				return err
			})
		})
	})
	return page, err
}

// Now implements Repository.
func (g *GORM) Now(ctx context.Context) (now int64, err error) {
	err = runWithLockRetry(ctx, func() error {
		return g.read(ctx, func(conn sqlconn.Conn) error {
			return conn.Query(ctx, g.table.Now(), func(rows *sql.Rows) error { return rows.Scan(&now) })
		})
	})
	return now, err
}
