package idempotency

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/sqltx"
)

// ErrOutsideTx is the error of a GORM write that carries fn's context and is not in fn's
// transaction, so that a retry would repeat it. The write has not run. A write in a flow's
// function between steps gets it too. Only a *gorm.DB on which a store was opened is checked.
var ErrOutsideTx = sqltx.ErrOutsideTx

// Tx returns the transaction of the DoTx, DoBatchTx, StepTx or transaction-mode handler that
// ctx belongs to, or nil. It is nil in the fn of a Do or a Step, whose result outlasts a rollback.
func Tx(ctx context.Context) *gorm.DB { return sqltx.FindHandle(ctx) }

// SQLTx returns the *sql.Tx under tx, for a library such as river. tx may be fn's or the
// application's own. Do not commit it or roll it back, and close its rows before fn returns.
func SQLTx(tx *gorm.DB) (*sql.Tx, error) {
	sqlTx, err := sqltx.UnwrapSQLTx(tx)
	if err != nil {
		return nil, fmt.Errorf("idempotency: SQLTx: %w", err)
	}
	return sqlTx, nil
}

// AllowOutsideTx returns a context whose writes do not get ErrOutsideTx, for one that must
// survive a rollback, such as an audit row. Each retry repeats such a write.
//
// It does not move a write out of the transaction: use the application's *gorm.DB, and not tx.
// A call on the store under this context joins no transaction unless it is given one by WithTx.
func AllowOutsideTx(ctx context.Context) context.Context { return sqltx.AllowOutside(ctx) }

// joinCurrentTx returns s inside the transaction that Options.CurrentTx finds in ctx. It returns
// s itself if there is none, or if s is inside a transaction already.
func (s *Store) joinCurrentTx(ctx context.Context) *Store {
	if s.opts.CurrentTx == nil || s.err != nil || s.engine.InTx() || sqltx.IsOutsideAllowed(ctx) {
		return s
	}
	tx := s.opts.CurrentTx(engine.Resolve(ctx))
	if tx == nil {
		return s
	}
	joined := s.WithTx(tx)
	if joined.err != nil {
		joined.err = fmt.Errorf("%w (Options.CurrentTx must return an open transaction or nil)", joined.err)
	}
	return joined
}

// joinTx is joinCurrentTx, and otherwise joins the transaction of the fn that ctx belongs to.
func (s *Store) joinTx(ctx context.Context) (*Store, error) {
	s = s.joinCurrentTx(ctx)
	if s.err != nil || s.engine.InTx() {
		return s, s.err
	}
	joined := *s
	inside, err := s.engine.WithContextTx(ctx)
	joined.engine = cmp.Or(inside, s.engine)
	return &joined, err
}
