package sqltx

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/internal/sqlconn"
	"github.com/idempotency/idempotency/internal/sqltx/pgxconn"
)

// Pool begins and joins the transactions of one repository.
type Pool struct {
	db     *sqlconn.DB
	handle *gorm.DB
	queue  *queue
	// pgxPoolLimit is the size of the pgxpool.Pool behind db, or 0 if there is none.
	pgxPoolLimit int
	// pipeliningResumesAt is nil unless a transaction has had to stop pipelining.
	pipeliningResumesAt atomic.Pointer[time.Time]
}

// NewPool returns the Pool for db, which was opened from handle. It registers the GORM plugin
// that rejects writes with ErrOutsideTx. GORM does not allow that beside running statements.
func NewPool(db *sqlconn.DB, handle *gorm.DB) (*Pool, error) {
	if err := registerPlugin(handle); err != nil {
		return nil, fmt.Errorf("register the GORM plugin: %w", err)
	}
	return &Pool{db: db, handle: handle, queue: findQueue(db.Pool), pgxPoolLimit: pgxconn.ReadPoolLimit(db.Pool)}, nil
}

// Size returns the pool's limit on connections, or 0 if it has none.
func (p *Pool) Size() int {
	size := p.db.Pool.Stats().MaxOpenConnections
	if size == 0 || p.pgxPoolLimit == 0 {
		return max(size, p.pgxPoolLimit)
	}
	return min(size, p.pgxPoolLimit)
}

// Admit is called before a use of the pool outside a transaction. It returns ErrUnavailable if
// that use could wait for a transaction that ctx is bound to. Otherwise a connection stays
// available until release is called.
func (p *Pool) Admit(ctx context.Context) (release func(), err error) {
	if outer := p.findEnclosingTx(ctx); outer != nil {
		return p.admitNested(outer, false)
	}
	return func() {}, nil
}

// findEnclosingTx returns the innermost open transaction that ctx is bound to and that a use of
// the pool could have to wait for, or nil.
func (p *Pool) findEnclosingTx(ctx context.Context) *Tx {
	for s := findScope(ctx); s != nil; s = s.outer {
		if s.tx != nil && p.isSameDatabase(s.tx.pool) && s.tx.holdsSlot.Load() {
			return s.tx
		}
	}
	return nil
}

// isSameDatabase reports whether p and other share their connections or an embedded database's file.
func (p *Pool) isSameDatabase(other *Pool) bool {
	file := p.db.Dialect.File
	return p.db.Pool == other.db.Pool || file != "" && file == other.db.Dialect.File
}

// admitNested admits a use of the pool from inside outer. isTx means that the use is a transaction.
func (p *Pool) admitNested(outer *Tx, isTx bool) (release func(), err error) {
	const advice = "use store.WithTx(tx), or make the call outside the transaction"
	if p.db.Dialect.Embedded {
		return nil, fmt.Errorf("%w: this call comes from inside a transaction, which locks the whole database: %s", ErrUnavailable, advice)
	}
	size := p.Size()
	release, ok := p.queue.acquireNested(size, isTx, outer.isNested)
	if !ok {
		return nil, fmt.Errorf("%w: this call comes from inside a transaction, and transactions hold all %d connections of the pool: %s",
			ErrUnavailable, size, advice)
	}
	return release, nil
}

// FindJoinable returns the handle of the transaction that ctx is bound to. It returns nil if
// there is none or AllowOutside applies, and ErrOutsideTx if a write on p cannot be part of it.
func (p *Pool) FindJoinable(ctx context.Context) (*gorm.DB, error) {
	s := findScope(ctx)
	switch {
	case s == nil || s.policy == allowAll || s.policy == allowOutsideTx:
		return nil, nil //nolint:nilnil // No transaction is not an error.
	case s.policy == allowNone:
		return nil, errWriteBetweenSteps
	case !p.isSameDatabase(s.tx.pool):
		return nil, fmt.Errorf("%w, which is on another connection pool than the store: "+
			"use store.WithTx(tx) if both reach the same database, or else AllowOutsideTx", ErrOutsideTx)
	}
	return s.handle, nil
}

// pipeliningSuspension is how long transactions start as a *sql.Tx after one has needed that.
// Changing to a *sql.Tx costs a round trip and a warning in the server's log.
const pipeliningSuspension = time.Minute

func (p *Pool) canPipeline() bool {
	resumesAt := p.pipeliningResumesAt.Load()
	return p.db.Dialect.CanPipeline && (resumesAt == nil || time.Now().After(*resumesAt))
}

// suspendPipelining logs a warning the first time that it is called.
func (p *Pool) suspendPipelining(ctx context.Context) {
	if p.pipeliningResumesAt.Swap(new(time.Now().Add(pipeliningSuspension))) == nil {
		p.handle.Logger.Warn(ctx, "idempotency: a transaction used SQLTx or a prepared statement, which need a *sql.Tx; "+
			"each such use turns pgx pipelining off for %v, which adds three round trips to a transaction", pipeliningSuspension)
	}
}

func (p *Pool) extendPipeliningSuspension() {
	if p.pipeliningResumesAt.Load() != nil {
		p.pipeliningResumesAt.Store(new(time.Now().Add(pipeliningSuspension)))
	}
}
