// Package repository defines the storage that a Store wraps, and implements it
// for GORM. A repository holds no policy: it does not check keys or choose lifetimes.
package repository

import (
	"context"
	"database/sql"
	"errors"
	"iter"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/internal/sqltx"
	"github.com/idempotency/idempotency/model"
)

// Repository keeps records. It is safe for concurrent use, every operation on a
// record is atomic across processes, and nothing is acknowledged before it is
// committed. Package idemtest checks an implementation.
//
// Put and Swap move a record's times from its writer's clock to the repository's, with
// model.Record.At or model.Record.Offsets. A repository does not change or keep the records
// given to it, and callers do not change those that it returns. Only Scan has to return Key
// and Scope.
//
// A write may be sent again after any failure, because its owner token tells whether it took
// effect. A transient error must wrap ErrUnavailable or ErrLocked.
type Repository interface {
	// Put writes each record if its ID has none or if it Replaces the stored one.
	// It keeps the stored CreatedAt if the owner is the same. It returns the records
	// that are stored afterwards, in the order given. The IDs are distinct. After an
	// error, any of the records may have been written.
	Put(ctx context.Context, records []*model.Record) ([]Entry, error)

	// Swap replaces each stored record that matches its change's Expect with Next,
	// keeping only the stored CreatedAt. It never inserts. It returns the records that
	// are stored afterwards, in the order given. The IDs are distinct. After an error,
	// any of the changes may have been made.
	Swap(ctx context.Context, changes []Change) ([]Entry, error)

	// Get returns the stored records, live or not, in the order of ids.
	Get(ctx context.Context, ids []model.ID) ([]Entry, error)

	// Scan yields the stored records that match the filter, without their results. It is
	// not a snapshot, so a record that changes meanwhile may be yielded twice.
	Scan(ctx context.Context, filter Filter) iter.Seq2[Entry, error]

	// Purge deletes the records for which model.Record.Expired is true. It works in short
	// batches, and reports each.
	Purge(ctx context.Context) iter.Seq2[Purged, error]

	// Now reads the repository's clock, in Unix microseconds.
	Now(ctx context.Context) (int64, error)
}

// BatchSizer is an optional interface of a Repository. Without it the store uses the
// zero Batching.
type BatchSizer interface {
	// Batching says how the store should group the records that it writes.
	Batching() Batching
}

// Transactor is an optional interface of a Repository that can work inside a GORM
// transaction. It includes every other interface, so a decorator that embeds a
// Transactor keeps them all. Transactor and Tx are unstable: any release may change their
// methods, so embed them and do not implement them.
//
// Inside a transaction no statement is sent again, and a statement that fails rolls
// the transaction back. Some databases have already done that, and would commit each
// later statement by itself.
type Transactor interface {
	Repository
	BatchSizer

	// WithTx returns the repository inside the caller's transaction.
	WithTx(tx *gorm.DB) (Transactor, error)

	// WithContextTx returns the repository inside the transaction that ctx is bound to, or nil
	// if there is none. It fails if that transaction is on another connection pool.
	WithContextTx(ctx context.Context) (Transactor, error)

	// AfterCommit registers fn to be called after the transaction has committed. It reports
	// false, and fn is never called, unless the repository is inside a transaction from Begin.
	AfterCommit(fn func()) bool

	// Begin starts a transaction that is rolled back when ctx is done, subject to o, or a
	// savepoint if the repository is inside a transaction. Like Admit, it returns ErrUnavailable
	// at once if it could have to wait for a transaction that ctx is bound to.
	Begin(ctx context.Context, o TxOptions) (Tx, error)

	// CheckIsolation returns an error if the database cannot run an atomic transaction at level.
	CheckIsolation(level sql.IsolationLevel) error

	// Admit is called before the store uses the repository outside a transaction. If
	// ctx is bound to an open transaction that such a use could wait for, because it
	// holds the last connection or the whole database, Admit returns ErrUnavailable at
	// once. Otherwise a connection stays available until release is called.
	Admit(ctx context.Context) (release func(), err error)
}

// TxOptions configure a transaction. For a savepoint, Isolation is the least level that the
// enclosing transaction must have.
type TxOptions = sqltx.Options

// Tx is a repository inside a transaction or savepoint, which its caller must end.
type Tx interface {
	Transactor

	// Context returns the context for the store's statements after fn. It outlasts the context
	// of Begin as its TxOptions say.
	Context() context.Context

	// Bind returns the context and the handle for fn. The context is ctx, marked so that Admit,
	// Begin and the GORM plugin recognise the transaction.
	Bind(ctx context.Context) (context.Context, *gorm.DB)

	// CloseQueries is called when fn has returned. It closes the rows that fn has left open,
	// which would block the connection.
	CloseQueries()

	// Commit makes the changes as Swap does, and commits. If one of them does not apply, it
	// returns ErrTxAborted. It returns ErrUnavailable if the transaction may have committed
	// all the same. Any other error means that it was rolled back.
	Commit(ctx context.Context, changes ...Change) error

	// Rollback undoes the transaction or savepoint. After Commit it does nothing.
	Rollback(ctx context.Context) error

	// HasConflict reports whether err, or the error of a statement in the transaction, is a
	// deadlock or a serialization failure. err may be nil.
	HasConflict(err error) bool
}

type (
	// Entry is a record as it was stored at one moment.
	Entry = model.Entry
	// Change is one conditional update for Swap.
	Change = model.Change
	// Expect is the condition of a Change.
	Expect = model.Expect
)

// Written returns the entry for a write of r that is known to have succeeded, which saves
// reading it back.
func Written(r *model.Record) Entry { return Entry{Record: r, Now: r.StampedAt} }

// Purged describes one batch of Purge.
type Purged struct {
	// Deleted is the number of records that were deleted.
	Deleted int64
}

// Batching says how a store should group the records that it writes.
type Batching struct {
	// Serial means that the database runs one write at a time, so that one large batch
	// is faster than two small ones.
	Serial bool
	// Sizes, in ascending order, are the batch sizes that Put writes most cheaply.
	Sizes []int
	// SwapNeedsTx means that Swap reads each record back in a second statement. Outside a
	// transaction it may then return a later writer's record for a change that was applied.
	SwapNeedsTx bool
}

var (
	// ErrLocked means that a call gave up waiting for an open transaction that holds one
	// of its records. The store then tries each record again, apart from the others.
	ErrLocked = errors.New("a key is locked by an open transaction")
	// ErrUnavailable means that the server cannot serve the call now and may later: it is
	// out of reach, read-only, full or failing over.
	ErrUnavailable = sqltx.ErrUnavailable
	// ErrInvalidRecord means that a record can never be written, for example because it is
	// larger than the server's largest packet. The store does not send it again.
	ErrInvalidRecord = errors.New("the database cannot store the record")
	// ErrClosed means that the application has closed the pool or the client, so that no
	// later call can succeed.
	ErrClosed = errors.New("the connection pool is closed")
	// ErrTxAborted means that the database ended the transaction because of a deadlock, a
	// serialization failure, a lock timeout or a lost connection.
	ErrTxAborted = sqltx.ErrAborted
)
