package sqltx

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"

	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/sqlconn"
)

var standardLevels = []sql.IsolationLevel{sql.LevelReadUncommitted, sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable}

// CheckIsolation returns an error if the database cannot run an atomic transaction at level. An
// embedded database accepts the standard levels, and runs each as SERIALIZABLE.
func (p *Pool) CheckIsolation(level sql.IsolationLevel) error {
	d := p.db.Dialect
	if level == sql.LevelDefault || slices.Contains(standardLevels, level) || slices.Contains(d.ExtraIsolationLevels, level) {
		return d.TxError
	}
	return fmt.Errorf("%s does not support the isolation level %v: use one of %q", d.Name, level, slices.Concat(standardLevels, d.ExtraIsolationLevels))
}

// RequireIsolation returns an error unless the transaction is known to run at level or at a
// stricter one. The level of an open transaction cannot be changed.
func (t *Tx) RequireIsolation(ctx context.Context, log logger.Interface, level sql.IsolationLevel) error {
	d := t.pool.db.Dialect
	if err := t.pool.CheckIsolation(level); err != nil || level == sql.LevelDefault || d.Embedded {
		return err
	}
	actual := t.options.Isolation
	if actual == sql.LevelDefault && d.CurrentIsolation != "" {
		var name string
		err := t.Run(ctx, log, func(conn sqlconn.Conn) error {
			return conn.Query(ctx, dialect.Statement{SQL: d.CurrentIsolation}, func(rows *sql.Rows) error { return rows.Scan(&name) })
		})
		if err != nil {
			return err
		}
		for _, candidate := range standardLevels {
			if strings.EqualFold(candidate.String(), name) {
				actual = candidate
			}
		}
	}
	switch {
	case actual >= level:
		return nil
	case actual == sql.LevelDefault:
		return fmt.Errorf("the call requires the isolation level %v, and joins a transaction whose level %s does not report: "+
			"begin that transaction at %[1]v, and leave Request.Isolation unset", level, d.Name)
	default:
		return fmt.Errorf("the call requires the isolation level %v, and joins a transaction at %v: begin that transaction at %[1]v", level, actual)
	}
}
