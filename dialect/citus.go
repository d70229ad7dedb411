package dialect

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/model"
)

// Citus is selected wherever its library is loaded, because the table can be distributed at any
// time. Its statements work on a local table too.
func init() {
	engines["citus"] = engine{
		database: "postgres",
		matches:  func(s Settings) bool { return s["citus.version"] != "" },
		adapt: func(d *Dialect) {
			d.countsRows, d.CannotSkipLocked = true, true
			d.CanPipeline = false // It would prepare each statement, and a write's text never recurs.
			d.Classify = citusFailure
			d.begin, d.bind = citusBegin, citusBind
			d.hideValues = func(sql string) string { return citusLiterals.ReplaceAllString(sql, "?") }
			d.inList = nil
			d.insert, d.update, d.endUpdate = citusInsert, citusUpdate, nil
			d.deleteUnlocked = func(b *builder, ids []model.ID) { b.sql("DELETE FROM ", b.t.quoted).whereExpired(ids) }
			// Only the view that Citus adds with its extension shows the workers' commits.
			d.StandbyWaits = "SELECT 1 FROM citus_stat_activity WHERE wait_event='SyncRep' LIMIT 1"
		},
		configure: func(d *Dialect, _ Settings, query SettingsQuery) error {
			extensions, err := query("SELECT extname::text FROM pg_extension")
			if _, isInstalled := extensions["citus"]; !isInstalled {
				d.StandbyWaits = postgresStandbyWaits
			}
			return err
		},
	}
}

// citusBegin sets the lock timeout of a write outside a transaction. Citus forwards only SET LOCAL
// to its workers, so the write is the second statement of an implicit transaction. Such a request
// can have no parameters, which is why writes have literals. Without the DO block, Citus would
// forward the text of the whole request.
//
// With that timeout no deadlock can last, so multi-shard writes need not exclude each other.
func citusBegin(b *builder, writes bool) {
	b.usesLiterals = writes
	if writes && !b.InTx {
		b.sql("DO 'BEGIN SET LOCAL citus.enable_deadlock_prevention=off;SET LOCAL citus.propagate_set_commands=local;",
			"SET LOCAL lock_timeout=", postgresLockTimeout, ";END';")
	}
}

// citusBind writes literals in the escape syntax, which means the same under every client
// encoding and value of standard_conforming_strings.
func citusBind(b *builder, v value) {
	switch {
	case !b.usesLiterals:
		postgresBind(b, v)
	case v.kind == kindInteger:
		b.number(v.number)
	case v.kind == kindText:
		b.sql("E'")
		for _, r := range v.text {
			if r >= ' ' && r <= '~' && r != '\'' && r != '\\' {
				b.WriteRune(r)
			} else {
				fmt.Fprintf(b, `\U%08x`, r)
			}
		}
		b.sql("'")
	case len(v.bytes) == 0:
		b.sql("NULL::bytea")
	default:
		b.sql(`E'\\x`).hex(v.bytes).sql("'::bytea")
	}
}

// citusLiterals matches the text and the bytes that citusBind writes into a statement.
var citusLiterals = regexp.MustCompile(`\bE'[^']*'`)

// citusInsert uses VALUES, because for INSERT ... SELECT Citus counts the rows that it sent and
// not those that it wrote.
func citusInsert(b *builder, records []*model.Record, replace bool) {
	b.sql("INSERT INTO ", b.t.quoted, " AS t (", b.t.list, ") VALUES ").each(len(records), func(row int) {
		b.sql("(").each(columnCount, func(column int) { b.stored(column, field(records[row], column)) }).sql(")")
	})
	if len(records) > 1 && !replace {
		b.sql(b.t.keepClause)
	} else {
		b.withTimeFrom(b.t.replaceClause, func() { citusConflictTime(b, records) })
	}
}

// citusConflictTime appends the current time for a conflict clause, which may call only
// immutable functions. It recovers the coordinator's clock from the row's creation time.
func citusConflictTime(b *builder, records []*model.Record) {
	isBackdated := func(r *model.Record) bool { return field(r, createdAtColumn).number != 0 }
	b.sql("excluded.created_at")
	if !slices.ContainsFunc(records, isBackdated) {
		return
	}
	b.sql("-CASE excluded.key_hash")
	for _, r := range records {
		b.sql(" WHEN ").arg(fixed(r.ID[:])).sql(" THEN ").arg(field(r, createdAtColumn))
	}
	b.sql(" END")
}

// citusUpdate repeats the IDs in a list, from which Citus finds the shards to visit.
func citusUpdate(b *builder, changes *rowSet) {
	b.sql("UPDATE ", b.t.quoted, " AS t SET ").assignmentsFrom("", changes).
		sql(" FROM (").derivedValues(changes).sql(") v(").derivedNames(changes).sql(") WHERE ").changeMatches(changes).
		sql(" AND t.key_hash IN (").each(changes.count, func(row int) { b.arg(changes.cell(row, keyHashColumn)) }).sql(")")
}

// citusFailure recognizes a connection to a worker that broke during a statement, which Citus
// reports as an internal error with libpq's message.
func citusFailure(err error) Failure {
	if postgresState(err) == "XX000" && strings.Contains(err.Error(), "connection") {
		return Disconnected
	}
	return postgresFailure(err)
}
