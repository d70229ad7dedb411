package dialect

import (
	"fmt"
	"strings"

	"github.com/idempotency/idempotency/model"
)

// Catalog selects a row for each column of the table, and none if it is missing:
// its name, type and collation; then, as 0 or 1, whether an INSERT must give it
// a value, it is in the primary key, it is in another unique index, it leads an
// index, and the table has transactions that outlive a crash.
func (t *Table) Catalog() Statement {
	b := t.statement(Session{}, false)
	t.catalog(b)
	return b.done()
}

// Create returns the statements that make the table and its index.
func (t *Table) Create() []string {
	var body strings.Builder
	for _, c := range t.Columns {
		body.WriteString("\n  " + t.definition(c) + ",")
	}
	return t.create(t, body.String()+"\n  PRIMARY KEY ("+t.Quote("key_hash")+t.indexOrder+")")
}

// CreateIndex returns the statement that indexes the expiry.
func (t *Table) CreateIndex() string { return t.index(t) }

// AddPrimaryKey returns the statement that makes the digest unique.
func (t *Table) AddPrimaryKey() string { return t.primaryKey(t) }

// MakeDurable returns the statement that gives the table transactions that outlive a crash.
func (t *Table) MakeDurable() string { return fmt.Sprintf(t.makeDurable, t.quoted) }

// AlterColumn returns the statements that give a text column its type and
// collation, keeping its values.
func (t *Table) AlterColumn(c model.Column) []string { return t.alterColumn(t, c) }

func (t *Table) definition(c model.Column) string {
	if t.columnType != nil {
		c.SQL = t.columnType(c)
	}
	if c.NotNull {
		return t.Quote(c.Name) + " " + c.SQL + " NOT NULL"
	}
	return t.Quote(c.Name) + " " + c.SQL + " NULL"
}

func standardCreate(t *Table, body string) []string {
	return []string{"CREATE TABLE " + t.quoted + " (" + body + "\n)", t.CreateIndex()}
}

func standardIndex(t *Table) string {
	return "CREATE INDEX " + t.Quote(t.indexName()) + " ON " + t.quoted + " (" + t.Quote("expires_at") + t.indexOrder + ")"
}

func standardPrimaryKey(t *Table) string {
	return "ALTER TABLE " + t.quoted + " ADD PRIMARY KEY (" + t.Quote("key_hash") + t.indexOrder + ")"
}
