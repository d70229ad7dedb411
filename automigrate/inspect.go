package automigrate

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/internal/sqlconn"
)

// column is a row of dialect.Table.Catalog.
type column struct {
	kind                                        string
	collation                                   sql.NullString
	required, primary, unique, indexed, durable bool
}

// inspect compares the table with the model.
func inspect(ctx context.Context, db *sqlconn.DB, t *dialect.Table) ([]Problem, error) {
	found := map[string]column{}
	err := db.ReadCatalog(ctx, t.Catalog(), func(rows *sql.Rows) error {
		var name string
		var c column
		err := rows.Scan(&name, &c.kind, &c.collation, &c.required, &c.primary, &c.unique, &c.indexed, &c.durable)
		c.kind = strings.ToLower(c.kind)
		found[name] = c
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("read the catalog: %w", err)
	}
	if len(found) == 0 {
		return []Problem{{What: "the table does not exist", SQL: t.Create(), Unsafe: true}}, nil
	}
	if reason := otherShape(t, found); reason != "" {
		return nil, fmt.Errorf("%w: %s; name a new table in Options.Table, and bring live keys over "+
			"with package importer or `idemctl import` (see docs/migrating.md)", ErrOtherShape, reason)
	}
	return drift(t, found), nil
}

// otherShape says why the table cannot be mended, if it cannot.
func otherShape(t *dialect.Table, found map[string]column) string {
	unknown := maps.Clone(found)
	for _, want := range t.Columns {
		got, ok := found[want.Name]
		if !ok {
			return "it has no column " + want.Name
		}
		isText := strings.Contains(got.kind, "char") || strings.Contains(got.kind, "text")
		if got.kind != want.Type && (want.Collation == "" || !isText) {
			return fmt.Sprintf("column %s is %s, not %s", want.Name, got.kind, want.Type)
		}
		if want.Name != "key_hash" && got.unique {
			// On MySQL a write would then overwrite another key's row.
			return "a unique index covers column " + want.Name
		}
		delete(unknown, want.Name)
	}
	for _, name := range slices.Sorted(maps.Keys(found)) {
		if found[name].primary && name != "key_hash" {
			return fmt.Sprintf("column %q is in the primary key", name)
		}
		if unknown[name].required {
			return fmt.Sprintf("its own column %q has no default", name)
		}
	}
	return ""
}

func drift(t *dialect.Table, found map[string]column) (problems []Problem) {
	if !found["key_hash"].durable {
		problems = append(problems, Problem{"the table has no transactions that outlive a crash", []string{t.MakeDurable()}, true})
	}
	if !found["key_hash"].primary {
		problems = append(problems, Problem{"the table has no primary key", []string{t.AddPrimaryKey()}, true})
	}
	for _, want := range t.Columns {
		got := found[want.Name]
		if want.Collation != "" && (got.kind != want.Type || got.collation.String != want.Collation) {
			problems = append(problems, Problem{
				What: fmt.Sprintf("column %s is %s with collation %s, not %s with %s",
					want.Name, got.kind, got.collation.String, want.Type, want.Collation),
				SQL: t.AlterColumn(want),
			})
		}
	}
	if !found["expires_at"].indexed {
		problems = append(problems, Problem{What: "column expires_at has no index", SQL: []string{t.CreateIndex()}})
	}
	return problems
}
