// Package automigrate creates, verifies and repairs the table of keys.
package automigrate

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/retry"
	"github.com/idempotency/idempotency/internal/sqlconn"
)

// Options configure a migration. Nil means all defaults.
type Options struct {
	// Table is a name or schema.name. The default is idempotency_keys.
	Table string
}

// ErrOtherShape means that the table was made for something else, so that no
// statement here can mend it.
var ErrOtherShape = errors.New("the table has another shape")

// Problem is one way in which the table differs from the model.
type Problem struct {
	What string   `json:"what"`
	SQL  []string `json:"sql"` // These statements mend it.
	// Unsafe means that no store may use the table until it is mended.
	Unsafe bool `json:"unsafe"`
}

// DriftError lists what Run would mend.
type DriftError struct {
	Table    string
	Problems []Problem
}

func (e *DriftError) Error() string {
	return fmt.Sprintf("table %s needs automigrate.Run, `idemctl migrate`, or this SQL:\n%s", e.Table, e.Script())
}

// Script returns the SQL that mends every problem, each under a comment that names it.
func (e *DriftError) Script() string {
	parts := make([]string, len(e.Problems))
	for i, p := range e.Problems {
		parts[i] = "-- " + p.What + "\n" + script(p.SQL)
	}
	return strings.Join(parts, "\n")
}

// Run creates the table, or mends what Verify reports, keeping every row. It
// issues no DDL if nothing is wrong, and many instances may call it at once.
// It leaves a table of another shape untouched, and returns ErrOtherShape.
func Run(ctx context.Context, db *gorm.DB, o *Options) error {
	conn, table, err := open(ctx, db, o)
	if err != nil {
		return err
	}
	// Instances that race fail on each other's DDL, and find less to do when they
	// look again. Unlike an advisory lock, that needs no session behind a pooler.
	again := func(err error) bool { return !errors.Is(err, ErrOtherShape) }
	err = retry.Do(ctx, 2*retry.DefaultTimeout, again, func() error {
		problems, err := inspect(ctx, conn, table)
		if err != nil || len(problems) == 0 {
			return err
		}
		return conn.Transaction(ctx, func(tx sqlconn.Conn) error {
			for _, p := range problems {
				for _, statement := range p.SQL {
					if _, err := tx.Exec(ctx, dialect.Statement{SQL: statement}); err != nil {
						return fmt.Errorf("mend %q: %w", p.What, err)
					}
				}
			}
			return nil
		})
	})
	return wrap(table, err)
}

// Verify changes nothing. It returns nil if the table matches the model, a
// *DriftError if Run would mend it, and ErrOtherShape if Run would refuse it.
func Verify(ctx context.Context, db *gorm.DB, o *Options) error {
	conn, table, err := open(ctx, db, o)
	if err != nil {
		return err
	}
	problems, err := inspect(ctx, conn, table)
	if len(problems) > 0 {
		return &DriftError{Table: table.String(), Problems: problems}
	}
	return wrap(table, err)
}

// SQL returns the script that Run would use to create the table on mysql, mariadb,
// postgres, sqlite or sqlserver, or on a distributed engine such as citus or tidb.
func SQL(database string, o *Options) (string, error) {
	d, err := dialect.For(database)
	if err != nil {
		return "", fmt.Errorf("automigrate: %w", err)
	}
	table, err := tableOf(d, o)
	if err != nil {
		return "", err
	}
	return script(table.Create()) + "\n", nil
}

func script(statements []string) string { return strings.Join(statements, ";\n") + ";" }

func open(ctx context.Context, db *gorm.DB, o *Options) (*sqlconn.DB, *dialect.Table, error) {
	conn, err := sqlconn.Open(ctx, db)
	if err != nil {
		return nil, nil, fmt.Errorf("automigrate: %w", err)
	}
	table, err := tableOf(conn.Dialect, o)
	return conn, table, err
}

func tableOf(d *dialect.Dialect, o *Options) (*dialect.Table, error) {
	if o == nil {
		o = &Options{}
	}
	table, err := d.Table(o.Table)
	if err != nil {
		return nil, fmt.Errorf("automigrate: %w", err)
	}
	return table, nil
}

func wrap(table *dialect.Table, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("automigrate: table %s: %w", table, err)
}
