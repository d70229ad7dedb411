package dialect

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/idempotency/idempotency/model"
)

// Table renders the statements for one table in one dialect.
type Table struct {
	*Dialect
	// Columns are the model's columns.
	Columns []model.Column
	// Clock, if it is set, replaces the database's clock.
	Clock func() time.Time

	schema, name string
	quoted       string   // The quoted name, with its schema.
	names        []string // The quoted names of the columns.
	list         string   // The same names, with commas between.
	// keepClause and replaceClause are keepExisting and replaceIfFree in this dialect.
	keepClause, replaceClause string
}

// maxIdentifier is the longest name, in bytes, that every database accepts.
const maxIdentifier = 63

var tableName = regexp.MustCompile(`^(?:([\pL\pN_$-]+)\.)?([\pL\pN_$-]+)$`)

// Table returns the table called name or schema.name. An empty name means the default.
func (d *Dialect) Table(name string) (*Table, error) {
	m := tableName.FindStringSubmatch(cmp.Or(name, model.DefaultTable))
	if m == nil || len(m[1]) > maxIdentifier || len(m[2]) > maxIdentifier {
		return nil, fmt.Errorf("table name %q: want name or schema.name, each up to %d bytes of letters, digits, _, $ and -",
			name, maxIdentifier)
	}
	t := &Table{Dialect: d, Columns: model.Columns(d.Name), schema: m[1], name: m[2]}
	t.quoted = t.qualify(t.name)
	for i, c := range t.Columns {
		if d.hasNoCollations {
			t.Columns[i].SQL, t.Columns[i].Collation = c.Type, ""
		}
		t.names = append(t.names, d.Quote(c.Name))
	}
	t.list = strings.Join(t.names, ",")
	t.keepClause, t.replaceClause = d.conflict(t, keepExisting()), d.conflict(t, replaceIfFree(t))
	return t, nil
}

// Locate selects the two arguments of QualifyWith, for the table that t's name resolves to.
// It reports false if the name needs no qualification.
func (t *Table) Locate() (Statement, bool) {
	if t.locate == nil {
		return Statement{}, false
	}
	b := t.statement(Session{}, false)
	t.locate(b)
	return b.done(), true
}

// QualifyWith makes t's name independent of a session's search path and current database.
// An empty argument is ignored, and so is schema if t's name already has one.
func (t *Table) QualifyWith(database, schema string) {
	t.schema = cmp.Or(t.schema, schema)
	t.quoted = t.qualify(t.name)
	if database != "" {
		t.quoted = t.Quote(database) + "." + t.quoted
	}
}

// String returns the table's quoted name.
func (t *Table) String() string { return t.quoted }

// qualify quotes name and puts it in the table's schema.
func (t *Table) qualify(name string) string {
	if t.schema == "" {
		return t.Quote(name)
	}
	return t.Quote(t.schema) + "." + t.Quote(name)
}

// indexName is the name that GORM would give the expiry index, if that is short enough.
func (t *Table) indexName() string {
	name := "idx_" + t.name + "_expires_at"
	if len(name) > maxIdentifier {
		return fmt.Sprintf("idx_%.8x_expires_at", sha256.Sum256([]byte(t.name)))
	}
	return name
}
