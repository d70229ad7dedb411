package dialect

import (
	"errors"
	"regexp"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/model"
)

func init() { databases["postgres"] = postgres }

func postgres() *Dialect {
	return &Dialect{
		Name:             "postgres",
		MaxRows:          1024,
		Savepoint:        "SAVEPOINT ",
		RollbackTo:       "ROLLBACK TO SAVEPOINT ",
		ReleaseSavepoint: "RELEASE SAVEPOINT ",
		PulseSchema:      "pulse",
		ZonedType:        "TIMESTAMPTZ",

		StandbyWaits:     postgresStandbyWaits,
		CanPipeline:      true,
		CurrentIsolation: "SHOW transaction_isolation",

		Classify: postgresFailure,
		InTransaction: func(_ error, exec func(string) error) bool {
			// After an error the transaction stays open, and refuses all but a rollback.
			err := trySavepoint(exec)
			return err == nil || postgresState(err) == "25P02"
		},

		settingsQuery: "SELECT 'version',version() UNION ALL SELECT name,setting FROM pg_settings WHERE name='citus.version'",
		isGenuine:     func(s Settings) bool { return postgresVersion.MatchString(s["version"]) },

		// No read needs a hint. READ COMMITTED sees the latest row, and at higher levels a
		// write has already failed if the snapshot does not show that row.
		quotes:       `""`,
		clock:        "(date_part('epoch',statement_timestamp())*1000000::float8)::bigint", // now() stands still in a transaction.
		textFormat:   "%s::text",
		limit:        " LIMIT %d",
		filterScopes: postgresFilterScopes,
		bind:         postgresBind,
		inList: func(b *builder, ids []model.ID) {
			postgresArray(b.sql("=ANY("), "bytea", len(ids), func(i int) { b.sql(`\\x`).hex(ids[i][:]) }).sql(")")
		},
		isBinary: func(kind string) bool { return kind == "BYTEA" },

		conflict:   standardConflict,
		storedRow:  "t",
		insert:     postgresInsert,
		update:     postgresUpdate,
		endUpdate:  func(b *builder) { postgresLimitLockWait(b, " AND ") },
		countsRows: true,
		failUnlessWritten: func(b *builder, update func()) {
			b.sql("WITH written AS (")
			update()
			b.sql(" RETURNING 1) SELECT COALESCE((SELECT '1' FROM written),'", postgresNotWritten, "')::int")
		},
		deleteUnlocked: func(b *builder, ids []model.ID) {
			// The same ctid can occur in another partition, so the expiry is checked again.
			b.sql("DELETE FROM ", b.t.quoted, " WHERE ctid=ANY(ARRAY(SELECT ctid FROM ", b.t.quoted).whereExpired(ids).
				sql(" FOR UPDATE SKIP LOCKED)) AND ", notRunning, " AND expires_at+0<").now()
		},

		locate: func(b *builder) {
			b.sql("SELECT NULL::text,n.nspname::text FROM pg_class r JOIN pg_namespace n ON n.oid=r.relnamespace",
				" WHERE r.oid=to_regclass(").arg(text(b.t.quoted)).sql(")")
		},
		catalog:    postgresCatalog,
		create:     standardCreate,
		index:      standardIndex,
		primaryKey: standardPrimaryKey,
		alterColumn: func(t *Table, c model.Column) []string {
			return []string{"ALTER TABLE " + t.quoted + " ALTER COLUMN " + t.Quote(c.Name) + " TYPE " + c.SQL}
		},
		makeDurable: "ALTER TABLE %s SET LOGGED",
	}
}

const (
	postgresStandbyWaits = "SELECT 1 FROM pg_stat_activity WHERE wait_event='SyncRep' LIMIT 1"
	// postgresLockTimeout is how many milliseconds a write outside a transaction waits for a lock.
	postgresLockTimeout = "250"
)

// postgresVersion matches version() on PostgreSQL itself. Forks add to the version number or to the end.
var postgresVersion = regexp.MustCompile(`^PostgreSQL \d[\w.]*( \([^)]*\))?( on \S+)?, compiled by .*, \d\d-bit$`)

// removePostgresInternals adapts d to an engine that has PostgreSQL's SQL but its own storage,
// and so no ctid and no standbys.
func removePostgresInternals(d *Dialect) {
	d.StandbyWaits, d.CanPipeline = "", false
	d.deleteUnlocked, d.deleteFrom = nil, "DELETE FROM %s"
	d.readHints = func(read readKind) (hint, suffix string) {
		if read == lockUnlocked {
			return "", " FOR UPDATE SKIP LOCKED"
		}
		return "", ""
	}
}

func postgresBind(b *builder, v value) {
	b.numberedParam("$", v.forDriver()).sql("::", postgresTypes[v.kind])
}

var postgresTypes = [...]string{kindInteger: "bigint", kindText: "text", kindFixed: "bytea", kindBlob: "bytea"}

// postgresNotWritten is the text whose cast to a number fails if an update has changed no row.
const postgresNotWritten = "the transaction no longer holds its key"

// postgresLimitLockWait appends keyword and a condition that is always true. The server
// evaluates it before it touches a row, which sets a lock timeout until the statement ends.
func postgresLimitLockWait(b *builder, keyword string) {
	if !b.InTx {
		b.sql(keyword, "(SELECT set_config('lock_timeout','", postgresLockTimeout, "',true)) IS NOT NULL")
	}
}

// postgresInsert uses the clause that does nothing only for a batch, since a single row
// gains nothing from it.
func postgresInsert(b *builder, records []*model.Record, replace bool) {
	rows := b.t.rowSetOf(records)
	if b.sql("INSERT INTO ", b.t.quoted, " AS t (", b.t.list, ") SELECT ").recordColumns(rows); rows.count > 1 {
		postgresFrom(b, rows, "")
	}
	postgresLimitLockWait(b, " WHERE ")
	if rows.count == 1 || replace {
		b.withTime(b.t.replaceClause)
		return
	}
	// If the server loads Citus after start-up and the table is distributed, Citus rejects the
	// other clause. For this one it would count the rows sent, unless the statement returns rows.
	b.sql(b.t.keepClause, " RETURNING 1")
}

// postgresUpdate has a LIMIT that removes no row. It makes the planner expect few rows, and so
// use the primary key. A plan made while the table was small would otherwise go on scanning it.
func postgresUpdate(b *builder, changes *rowSet) {
	b.sql("UPDATE ", b.t.quoted, " AS t SET ").assignmentsFrom("", changes)
	postgresFrom(b, changes, " LIMIT (SELECT "+strconv.Itoa(b.t.MaxRows)+")").sql(" WHERE ").changeMatches(changes)
	postgresLimitLockWait(b, " AND ")
}

// postgresFrom appends a FROM clause with the derived table v. It has a few parameters for
// each column, so its text is the same for every batch size. In a select list the columns are
// read side by side, whereas FROM unnest(...) would first copy each.
func postgresFrom(b *builder, rows *rowSet, limit string) *builder {
	return b.sql(" FROM (SELECT ").each(len(rows.varying), func(i int) {
		postgresColumn(b, rows.count, func(row int) value { return rows.cell(row, rows.varying[i]) })
	}).sql(limit, ") v(").derivedNames(rows).sql(")")
}

// postgresColumn appends an expression that yields n values. Binary values would double in
// an array, so they are joined into one parameter and cut apart by the server.
func postgresColumn(b *builder, n int, cell func(i int) value) {
	switch first := cell(0); first.kind {
	case kindInteger:
		postgresArray(b.sql("unnest("), "bigint", n, func(i int) { b.number(cell(i).number) }).sql(")")
	case kindText:
		postgresArray(b.sql("unnest("), "text", n, func(i int) {
			b.sql(`"`, strings.ReplaceAll(strings.ReplaceAll(cell(i).text, `\`, `\\`), `"`, `\"`), `"`)
		}).sql(")")
	default:
		starts := make([]int64, n+1)
		for i := range n {
			starts[i+1] = starts[i] + int64(len(cell(i).bytes))
		}
		joined := make([]byte, 0, starts[n])
		for i := range n {
			joined = append(joined, cell(i).bytes...)
		}
		// With generate_series in place of this array, the server would plan every statement anew.
		b.sql("NULLIF(substr(").arg(blob(joined)).sql(",unnest(")
		postgresArray(b, "int", n, func(i int) { b.number(1 + starts[i]) }).sql("),")
		if first.kind == kindFixed {
			b.number(starts[1])
		} else {
			postgresArray(b.sql("unnest("), "int", n, func(i int) { b.number(starts[i+1] - starts[i]) }).sql(")")
		}
		b.sql("),'')")
	}
}

// postgresArray binds n elements as one array in its text form, which every driver can send
// in every protocol mode.
func postgresArray(b *builder, elementType string, n int, element func(i int)) *builder {
	start := b.Len() // The array is written behind the statement's text, and then cut off.
	array := string(b.sql("{").each(n, element).sql("}").Bytes()[start:])
	b.Truncate(start)
	return b.numberedParam("$", array).sql("::", elementType, "[]")
}

func postgresCatalog(b *builder) {
	const indexed = ",EXISTS(SELECT 1 FROM pg_index i WHERE i.indrelid=r.oid AND i.indisvalid AND "
	b.sql("SELECT a.attname::text,format_type(a.atttypid,a.atttypmod),c.collname::text,",
		"(a.attnotnull AND NOT a.atthasdef AND a.attidentity='')::int",
		indexed, "i.indisprimary AND a.attnum=ANY(i.indkey))::int",
		indexed, "i.indisunique AND NOT i.indisprimary AND a.attnum=ANY(i.indkey))::int",
		indexed, "i.indkey[0]=a.attnum AND i.indpred IS NULL)::int,(r.relpersistence='p')::int",
		" FROM pg_class r JOIN pg_attribute a ON a.attrelid=r.oid LEFT JOIN pg_collation c ON c.oid=a.attcollation",
		" WHERE a.attnum>0 AND NOT a.attisdropped AND r.oid=to_regclass(").arg(text(b.t.quoted)).sql(")")
}

// postgresState returns the SQLSTATE of an error from the server, or "" for another error.
func postgresState(err error) string {
	var server interface{ SQLState() string }
	if errors.As(err, &server) {
		return server.SQLState()
	}
	return ""
}

func postgresFailure(err error) Failure {
	code := postgresState(err)
	if code == "22P02" && strings.Contains(err.Error(), postgresNotWritten) {
		return Rejected
	}
	switch code {
	case "40001", "40P01": // A serialization failure or a deadlock.
		return Rejected
	case "25P02": // An earlier statement of the transaction has failed.
		return Violation
	case "55P03", "57014": // lock_timeout, statement_timeout, or a cancellation that was meant for another statement.
		return Locked
	case "25006", "53100": // The server is read-only, or its disk is full.
		return Unwritable
	case "", "40003", "25P03", "25P04": // No answer, an unknown outcome, or a session that timed out.
		return Disconnected
	}
	switch code[:min(2, len(code))] {
	case "08", "53", "57", "58": // The connection, the server's resources, a shutdown, or the operating system.
		return Disconnected
	case "22", "23", "P0": // Bad data, a constraint, or an error that a trigger raised.
		return Violation
	}
	return Permanent
}

// postgresFilterScopes looks each row's name up in a jsonb object, which is a binary search under
// every plan. A generic plan would search an array linearly.
func postgresFilterScopes(b *builder, where Selection) {
	if where.ScopePrefix != "" {
		b.sql(" AND starts_with(scope,").arg(text(where.ScopePrefix)).sql(")")
	}
	// The planner takes an equality to select few rows, and so scans the table in parallel. For a
	// page it must expect many, or it would scan and sort the table for each.
	test := " IS NOT NULL"
	if where.isUnordered {
		test = "='1'"
	}
	b.sql(" AND (").numberedParam("$", where.encodeNameSet()).sql("::jsonb->split_part(scope,chr(31),").number(where.countScopeDepth()).sql("))", test)
}
