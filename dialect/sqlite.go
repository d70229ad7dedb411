package dialect

import (
	"cmp"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/idempotency/idempotency/model"
)

func init() { databases["sqlite"] = sqlite }

func sqlite() *Dialect {
	return &Dialect{
		Name:             "sqlite",
		MaxRows:          256,
		Prepared:         []int{1},
		Savepoint:        "SAVEPOINT ",
		RollbackTo:       "ROLLBACK TO SAVEPOINT ",
		ReleaseSavepoint: "RELEASE SAVEPOINT ",
		Embedded:         true,

		Classify:              sqliteFailure,
		ErrorsEndTransactions: true,
		InTransaction: func(_ error, exec func(string) error) bool {
			// If BEGIN succeeds, the caller's rollback ends the empty transaction that it started.
			err := exec("BEGIN")
			return err != nil && strings.Contains(err.Error(), "within a transaction")
		},
		settingsQuery: "SELECT name,file FROM pragma_database_list",
		configure: func(d *Dialect, files Settings) error {
			d.File = files["main"]
			return nil
		},

		quotes:       "``", // A double-quoted name that matches nothing would be read as a string.
		clock:        "CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000",
		textFormat:   "CAST(%s AS TEXT)",
		limit:        " LIMIT %d",
		filterScopes: sqliteFilterScopes,
		bind:         func(b *builder, v value) { b.param("?", v.forDriver()) },
		// The drivers would read any integer in a datetime column as Unix time.
		readTime: func(column, _ string) string { return "+" + column },
		isBinary: func(kind string) bool { return strings.HasSuffix(kind, "BLOB") },

		conflict:   standardConflict,
		storedRow:  "t",
		insert:     sqliteInsert,
		update:     sqliteUpdate,
		countsRows: true,
		deleteUnlocked: func(b *builder, ids []model.ID) {
			b.sql("DELETE FROM ", b.t.quoted).whereExpired(ids)
		},

		locate:  func(b *builder) { b.sql("SELECT NULL,'main'") }, // A temporary table of the same name would hide it.
		catalog: sqliteCatalog,
		create:  standardCreate,
		index:   func(t *Table) string { return sqliteIndex(t, "INDEX", t.indexName(), "expires_at") },
		// SQLite cannot add a primary key, and a unique index serves as well.
		primaryKey:  func(t *Table) string { return sqliteIndex(t, "UNIQUE INDEX", "pk_"+t.name, "key_hash") },
		alterColumn: sqliteAlterColumn,
	}
}

// sqliteInsert needs WHERE, or the ON of the conflict clause would be read as part of a join.
func sqliteInsert(b *builder, records []*model.Record, _ bool) {
	rows, from := b.t.rowSetOf(records), ""
	if rows.count > 1 {
		sqliteWith(b, rows)
		from = " FROM v"
	}
	b.sql("INSERT INTO ", b.t.quoted, " AS t (", b.t.list, ") SELECT ").recordColumns(rows).sql(from, " WHERE true").withTime(b.t.replaceClause)
}

// sqliteUpdate repeats the join as IN, without which the planner scans the table for a batch of
// about 200 changes or more.
func sqliteUpdate(b *builder, changes *rowSet) {
	sqliteWith(b, changes).sql("UPDATE ", b.t.quoted, " AS t SET ").assignmentsFrom("", changes).sql(" FROM v WHERE t.key_hash IN (SELECT key_hash FROM v) AND ").changeMatches(changes)
}

func sqliteWith(b *builder, rows *rowSet) *builder {
	return b.sql("WITH v(").derivedNames(rows).sql(") AS (").derivedValues(rows).sql(") ")
}

func sqliteIndex(t *Table, kind, name, column string) string {
	return "CREATE " + kind + " " + t.qualify(name) + " ON " + t.Quote(t.name) + " (" + t.Quote(column) + ")"
}

// sqliteAlterColumn replaces the column, as SQLite cannot alter one. Unlike a
// rebuilt table, that keeps the user's other columns, indexes and triggers.
func sqliteAlterColumn(t *Table, c model.Column) []string {
	alter, name, next := "ALTER TABLE "+t.quoted, t.Quote(c.Name), t.Quote(c.Name+"_next")
	return []string{
		alter + " ADD COLUMN " + next + " " + c.SQL + " NOT NULL DEFAULT ''",
		"UPDATE " + t.quoted + " SET " + next + "=" + name,
		alter + " DROP COLUMN " + name,
		alter + " RENAME COLUMN " + next + " TO " + name,
	}
}

// sqliteCatalog finds a column's collation in the table's CREATE text, the only
// place that has it: it looks between the column's name and the next comma.
func sqliteCatalog(b *builder) {
	schema := cmp.Or(b.t.schema, "main")
	b.sql("WITH t AS MATERIALIZED (SELECT name,").arg(text(schema)).sql(" AS db,",
		"replace(replace(replace(replace(replace(replace(replace(replace(replace(upper(sql),",
		"char(34),' '),'`',' '),'[',' '),']',' '),'(',' '),',',' , '),char(9),' '),char(10),' '),char(13),' ')||',' AS ddl",
		" FROM ", b.t.Quote(schema), ".sqlite_master WHERE type='table' AND name=").arg(text(b.t.name)).sql(" COLLATE NOCASE),",
		"c AS (SELECT i.*,substr(ddl,instr(ddl,' '||upper(i.name)||' ')) AS tail FROM t,pragma_table_info(t.name,t.db) i),",
		"d AS (SELECT *,substr(tail,1,instr(tail,',')) AS def FROM c),",
		"x AS MATERIALIZED (SELECT i.name,i.seqno,l.`unique`,l.origin='pk' OR (l.`unique` AND NOT l.partial AND i.name='key_hash'",
		" AND (SELECT count(*) FROM pragma_index_info(l.name,t.db))=1) AS pk",
		" FROM t,pragma_index_list(t.name,t.db) l,pragma_index_info(l.name,t.db) i)",
		" SELECT name,type,CASE WHEN def LIKE '%COLLATE%NOCASE%' THEN 'NOCASE' WHEN def LIKE '%COLLATE%RTRIM%' THEN 'RTRIM' ELSE 'BINARY' END,",
		"`notnull` AND dflt_value IS NULL,pk>0 OR name IN (SELECT name FROM x WHERE pk),",
		"EXISTS(SELECT 1 FROM x WHERE x.name=d.name AND `unique` AND NOT x.pk),",
		"EXISTS(SELECT 1 FROM x WHERE x.name=d.name AND seqno=0),1 FROM d")
}

// sqliteFailure goes by the message, which both drivers take from SQLite.
func sqliteFailure(err error) Failure {
	has := func(part string) bool { return strings.Contains(err.Error(), part) }
	switch {
	case has("constraint failed"):
		return Violation
	case has(" is locked"):
		return Locked
	case has("readonly database"), has("disk is full"), has("disk I/O error"):
		return Unwritable
	}
	return Permanent
}

func sqliteFilterScopes(b *builder, where Selection) {
	rest := "scope"
	if length := utf8.RuneCountInString(where.ScopePrefix); length > 0 {
		b.sql(" AND substr(scope,1,").number(int64(length)).sql(")=").arg(text(where.ScopePrefix))
		rest = "substr(scope," + strconv.Itoa(length+1) + ")"
	}
	b.sql(" AND substr(", rest, ",1,instr(", rest, "||char(31),char(31))-1)")
	b.sql(" IN (SELECT key FROM json_each(").arg(text(where.encodeNameSet())).sql("))")
}
