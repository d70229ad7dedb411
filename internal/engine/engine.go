// Package engine implements the life cycle of a key.
//
// A call first acquires its key (acquire.go). If another call's record is in the way,
// classifyRecord says what that means (classify.go), and the call may wait for it (wait.go).
// Otherwise it gets an Execution (execution.go), which holds the key by a lease (lease.go), or
// a TxExecution (dotx.go), which holds it by a transaction (tx.go). The caller runs fn and
// passes the Completion back. A write that fails is retried in the background (background.go).
//
// The engine deals in records and bytes, and never calls fn. The root package checks keys,
// encodes values, and turns the engine's results into the errors that users see.
package engine

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/repository"
)

// Config holds the store's options that the engine uses. The root package documents them.
type Config struct {
	Lease, RerunWindow time.Duration
	ManualPurge        bool
	Cipher             Cipher
	Logger             *slog.Logger
	BindTx             func(context.Context, *gorm.DB) context.Context
	Isolation          sql.IsolationLevel
	MaxTxRetries       int
}

// Engine works on a repository, or inside one transaction of it.
type Engine struct {
	*shared
	tx repository.Transactor // It is nil outside a transaction.
}

// shared is what an engine has in common with those inside its transactions.
type shared struct {
	Config
	base repository.Repository
	batchers
	// leaseWaiters wait for a key that is held by a lease, and txWaiters for a DoTx of this process.
	leaseWaiters, txWaiters waiters
	background              backgroundWrites
	purger                  purger
	logSlots                chan struct{}
}

// New returns an engine on repo.
func New(repo repository.Repository, c Config) *Engine {
	return &Engine{shared: &shared{
		Config: c, base: repo, batchers: newBatchers(repo),
		purger: purger{createdAt: time.Now()}, logSlots: make(chan struct{}, maxPendingLogs),
	}}
}

// WithTx returns the engine inside the caller's transaction.
func (e *Engine) WithTx(tx *gorm.DB) (*Engine, error) {
	repo, err := e.Transactor()
	if err != nil {
		return nil, err
	}
	inside, err := repo.WithTx(tx)
	if err != nil {
		return nil, wrapError("WithTx", err)
	}
	return &Engine{shared: e.shared, tx: inside}, nil
}

// WithContextTx returns the engine inside the transaction of the fn that ctx belongs to, or nil
// if there is none.
func (e *Engine) WithContextTx(ctx context.Context) (*Engine, error) {
	repo, err := e.Transactor()
	if err != nil {
		return nil, err
	}
	inside, err := repo.WithContextTx(ctx)
	if inside == nil {
		return nil, err
	}
	return &Engine{shared: e.shared, tx: inside}, nil
}

// AfterCommit registers fn to be called after e's transaction has committed. It reports false,
// and fn is never called, unless e is inside a transaction that the store began.
func (e *Engine) AfterCommit(fn func()) bool { return e.tx != nil && e.tx.AfterCommit(fn) }

// InTx reports whether e is inside a transaction.
func (e *Engine) InTx() bool { return e.tx != nil }

// Repository returns the repository, or its transaction if e is inside one.
func (e *Engine) Repository() repository.Repository {
	if e.tx != nil {
		return e.tx
	}
	return e.base
}

// Transactor returns the repository if it has transactions.
func (e *Engine) Transactor() (repository.Transactor, error) {
	if repo, ok := e.Repository().(repository.Transactor); ok {
		return repo, nil
	}
	return nil, fmt.Errorf("idempotency: %T has no transactions: WithTx, DoTx and flows need a SQL database", e.base)
}

// Admit rejects a call from inside a transaction if it could wait for that transaction's own
// connection. Call release when the call returns.
func (e *Engine) Admit(ctx context.Context) (release func(), err error) {
	repo, ok := e.base.(repository.Transactor)
	if !ok || e.tx != nil {
		return func() {}, nil
	}
	release, err = repo.Admit(ctx)
	if err != nil {
		return nil, fmt.Errorf("idempotency: %w", err)
	}
	return release, nil
}

// wrapError names the operation in which err occurred. It returns nil for nil.
func wrapError(operation string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("idempotency: %s: %w", operation, err)
}
