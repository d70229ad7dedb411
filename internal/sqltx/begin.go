package sqltx

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/internal/sqlconn"
	"github.com/idempotency/idempotency/internal/sqltx/pgxconn"
)

// Options configure an owned transaction.
type Options struct {
	// Isolation is the isolation level. The default is the session's.
	Isolation sql.IsolationLevel
	// GracePeriod is how long the transaction stays open after its context is done, from the
	// first Bind. The default is 0.
	GracePeriod time.Duration
	// CommitTimeout replaces GracePeriod from the start of the commit. The default is 0.
	CommitTimeout time.Duration
}

// NewTx waits for a slot in the pool, and returns an owned transaction. The caller must call
// Begin, and finally Rollback.
//
// The transaction is rolled back when ctx is done, subject to o. As in GORM, the handle's
// DefaultTransactionTimeout applies if ctx has no deadline.
func (p *Pool) NewTx(ctx context.Context, o Options) (*Tx, error) {
	if err := cmp.Or(p.CheckIsolation(o.Isolation), ctx.Err()); err != nil {
		return nil, err
	}
	var timeout time.Duration
	if _, hasDeadline := ctx.Deadline(); !hasDeadline {
		timeout = p.handle.DefaultTransactionTimeout
	}
	t := &Tx{pool: p, options: o, driverCtx: context.WithoutCancel(ctx), cancelDriver: func() {}}
	if !p.db.Dialect.Embedded { // An interruption would close the connection, and a database in memory with it.
		t.driverCtx, t.cancelDriver = context.WithCancel(t.driverCtx)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.watcher.start(ctx, 0, timeout, t.handleExpiry)

	var err error
	if outer := p.findEnclosingTx(ctx); outer != nil {
		t.isNested = true
		t.releaseSlot, err = p.admitNested(outer, true)
	} else {
		t.releaseSlot, err = p.queue.acquire(t.watcher.ctx, p.Size())
	}
	if err != nil {
		t.endErr = err
		t.watcher.stop()
		t.cancelDriver()
		return nil, err
	}
	t.holdsSlot.Store(true)
	return t, nil
}

// Context returns the context of an owned transaction, which is cancelled when it ends.
func (t *Tx) Context() context.Context { return t.watcher.ctx }

// handleExpiry rolls the transaction back, unless its COMMIT has started.
func (t *Tx) handleExpiry() {
	if t.isCommitting.Load() {
		return
	}
	t.cancelDriver() // A statement that is blocked on the network holds mu.
	_ = t.Abort(t.watcher.ctx, t.expiryCause())
}

// Begin takes a connection and starts the transaction on it. It may be called again after an error.
func (t *Tx) Begin() (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.expiryCause(); err != nil {
		return err
	}
	t.unlockWriter, err = t.pool.db.LockWriter(t.watcher.ctx)
	if err == nil {
		err = t.beginDriverTx()
	}
	if err != nil {
		t.releaseConn(err)
	}
	return err
}

func (t *Tx) beginDriverTx() (err error) {
	p := t.pool
	cache, hasCache := p.handle.ConnPool.(*gorm.PreparedStmtDB)
	var options *sql.TxOptions
	if t.options.Isolation != sql.LevelDefault && !p.db.Dialect.Embedded {
		options = &sql.TxOptions{Isolation: t.options.Isolation}
	}

	var connPool gorm.ConnPool
	// On an embedded database a wrapper would hide the connection, which a failed COMMIT
	// leaves in its transaction.
	if wrapper, ok := stripStmtCache(p.handle.ConnPool).(gorm.ConnPoolBeginner); ok && !p.db.Dialect.Embedded {
		connPool, err = wrapper.BeginTx(t.driverCtx, options)
		if err != nil {
			return sqlconn.NewConnectError(err)
		}
	} else {
		t.conn, err = p.db.Connect(t.watcher.ctx)
		if err != nil {
			return err
		}
		if !hasCache && p.canPipeline() { // GORM's prepared statements need a *sql.Tx.
			t.pipeline = pgxconn.NewPipeline(t.conn, t.options.Isolation)
		}
		if t.pipeline != nil {
			t.direct = t.pipeline
			return nil
		}
		connPool, err = t.conn.BeginTx(t.driverCtx, options)
		if err != nil {
			return err
		}
	}
	if tx, ok := connPool.(gorm.Tx); ok && hasCache {
		connPool = &gorm.PreparedStmtTX{Tx: tx, PreparedStmtDB: cache}
	}
	return t.setDriverTx(connPool)
}

var errNotTx = errors.New("the *gorm.DB is not a transaction: pass the one from Begin or Transaction")

// setDriverTx makes t run its statements on connPool, which must be a transaction.
func (t *Tx) setDriverTx(connPool gorm.ConnPool) error {
	driverTx, ok := connPool.(gorm.TxCommitter)
	if !ok {
		return errNotTx
	}
	t.driverTx, t.direct, t.pipeline = driverTx, stripStmtCache(connPool), nil
	if cached, ok := connPool.(*gorm.PreparedStmtTX); ok {
		t.prepared = cached
	}
	_, sqlTx := unwrapConnPool(connPool)
	t.sqlTx.Store(sqlTx)
	return nil
}

// joinMutex lets several goroutines pass the same handle to Join.
var joinMutex sync.Mutex

// Join returns the transaction of handle, which is borrowed unless the store began it.
//
// If a failed statement can end a transaction on the database, Join changes handle so that its
// statements pass through the Tx too.
func (p *Pool) Join(handle *gorm.DB) (*Tx, error) {
	if err := p.db.Dialect.TxError; err != nil {
		return nil, err
	}
	if handle == nil || handle.Config == nil || handle.Statement == nil {
		return nil, errors.New("the transaction is nil")
	}
	if handle.Error != nil {
		return nil, fmt.Errorf("the transaction has failed: %w", handle.Error)
	}
	if name := p.db.Dialect.Name; handle.Name() != name {
		return nil, fmt.Errorf("the transaction is on %s, and the store on %s", handle.Name(), name)
	}
	joinMutex.Lock()
	defer joinMutex.Unlock()
	if t, _ := unwrapConnPool(handle.Statement.ConnPool); t != nil {
		return t, nil
	}
	t := &Tx{pool: p, isBorrowed: true, driverCtx: context.Background()}
	if err := t.setDriverTx(handle.Statement.ConnPool); err != nil {
		return nil, err
	}
	if p.db.Dialect.ErrorsEndTransactions {
		handle.Statement.ConnPool = (*connPool)(t)
	}
	return t, nil
}
