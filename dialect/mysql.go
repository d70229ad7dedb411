package dialect

import (
	"database/sql/driver"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"gorm.io/gorm/clause"

	"github.com/idempotency/idempotency/model"
)

func init() { databases["mysql"] = mysql }

func mysql() *Dialect {
	return &Dialect{
		Name:             "mysql",
		MaxRows:          256,
		Prepared:         []int{1},
		Savepoint:        "SAVEPOINT ",
		RollbackTo:       "ROLLBACK TO SAVEPOINT ",
		ReleaseSavepoint: "RELEASE SAVEPOINT ",

		// One second is the shortest wait that MySQL offers.
		ShortenLockWait: "SET @idem_wait=@@innodb_lock_wait_timeout,@idem_autocommit=@@autocommit,innodb_lock_wait_timeout=1,autocommit=1",
		RestoreLockWait: "SET innodb_lock_wait_timeout=@idem_wait,autocommit=@idem_autocommit,@idem_wait=NULL,@idem_autocommit=NULL",

		Classify:              mysqlFailure,
		IsTooLarge:            mysqlIsTooLarge,
		ErrorsEndTransactions: true,
		InTransaction:         mysqlInTransaction(mysqlFailure),

		settingsQuery: "SHOW SESSION VARIABLES WHERE Variable_name IN " +
			"('version','innodb_version','autocommit','transaction_isolation','tx_isolation','max_allowed_packet','wsrep_on')",
		configure: mysqlConfigure,
		// A server that imitates MySQL has no InnoDB of its own version.
		isGenuine: func(s Settings) bool {
			version, _, _ := strings.Cut(s["version"], "-")
			innodbVersion, _, _ := strings.Cut(s["innodb_version"], "-")
			return version != "" && version == innodbVersion
		},

		quotes:       "``",
		clock:        "TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))",
		textFormat:   "CAST(CONVERT(%s USING utf8mb4) AS BINARY)",
		limit:        " LIMIT %d",
		filterScopes: mysqlFilterScopes,
		byKey:        " FORCE INDEX (PRIMARY)", // A scan of a small table would lock every row.
		bind:         mysqlBind,
		hideValues:   func(sql string) string { return mysqlLiterals.ReplaceAllString(sql, "$1?") },
		readHints:    mysqlReadHints,
		readTime:     mysqlReadTime,
		isBinary:     func(kind string) bool { return strings.HasSuffix(kind, "BINARY") || strings.HasSuffix(kind, "BLOB") },

		conflict:   mysqlConflict,
		insert:     mysqlInsert,
		update:     mysqlUpdate,
		countsRows: true,
		deleteFrom: "DELETE %[1]s FROM %[1]s FORCE INDEX (PRIMARY)",

		locate:  func(b *builder) { b.sql("SELECT NULL,DATABASE()") },
		catalog: mysqlCatalog,
		create: func(t *Table, body string) []string {
			return []string{fmt.Sprintf("CREATE TABLE %s (%s,\n  INDEX %s (`expires_at`)\n) ENGINE=InnoDB", t, body, t.Quote(t.indexName()))}
		},
		columnType: func(c model.Column) string {
			charset, _, _ := strings.Cut(c.Collation, "_")
			return strings.Replace(c.SQL, " COLLATE ", " CHARACTER SET "+charset+" COLLATE ", 1)
		},
		index:      standardIndex,
		primaryKey: standardPrimaryKey,
		alterColumn: func(t *Table, c model.Column) []string {
			return []string{"ALTER TABLE " + t.quoted + " MODIFY " + t.definition(c)}
		},
		makeDurable: "ALTER TABLE %s ENGINE=InnoDB",
	}
}

func mysqlInTransaction(classify func(error) Failure) func(cause error, exec func(string) error) bool {
	return func(cause error, exec func(string) error) bool {
		// Without autocommit, a savepoint would succeed in the transaction that follows a deadlock.
		return (cause == nil || classify(cause) != Rejected) && trySavepoint(exec) == nil
	}
}

func mysqlConfigure(d *Dialect, settings Settings) (err error) {
	d.NeedsTransaction = settings["autocommit"] == "OFF" ||
		settings["transaction_isolation"] == "READ-UNCOMMITTED" || settings["tx_isolation"] == "READ-UNCOMMITTED"
	if size, ok := settings["max_allowed_packet"]; ok {
		d.MaxPacket, err = strconv.Atoi(size)
	}
	return err
}

// mysqlBind sends text and bytes in hexadecimal, which means the same under every character
// set and sql_mode. A statement that will not stay prepared has them as literals, because
// it takes one round trip without parameters and two with them.
func mysqlBind(b *builder, v value) {
	switch {
	case !b.Prepare:
		mysqlLiteral(b, v)
	case v.kind == kindInteger:
		b.param("?", v.number)
	case v.kind == kindText: // MariaDB's sql_mode can turn an empty parameter into NULL.
		b.param("COALESCE(UNHEX(?),X'')", hex.AppendEncode(nil, []byte(v.text)))
	case len(v.bytes) == 0:
		b.param("UNHEX(?)", nil)
	default:
		b.param("UNHEX(?)", hex.AppendEncode(nil, v.bytes))
	}
}

func mysqlLiteral(b *builder, v value) {
	switch {
	case v.kind == kindInteger:
		b.number(v.number)
	case v.kind == kindText:
		b.sql("_utf8mb4 X'").hex([]byte(v.text)).sql("'")
	case len(v.bytes) == 0:
		b.sql("NULL")
	default:
		b.sql("X'").hex(v.bytes).sql("'")
	}
}

// mysqlLiterals matches what mysqlLiteral writes into a statement, and the character before it.
var mysqlLiterals = regexp.MustCompile(`([ (,=<>+*])(?:(?:_utf8mb4 )?X'[0-9a-f]*'|-?\d+)`)

func mysqlReadHints(read readKind) (hint, suffix string) {
	switch read {
	case readLatest:
		return "", " FOR UPDATE"
	case lockUnlocked:
		return "", " FOR UPDATE SKIP LOCKED"
	default:
		return "", ""
	}
}

// mysqlReadTime reads a TIMESTAMP as a number, because its text is in the session's zone.
func mysqlReadTime(column, columnType string) string {
	if columnType == "TIMESTAMP" {
		return "FLOOR(UNIX_TIMESTAMP(" + column + ")*1000000)"
	}
	return column
}

// mysqlNotWritten is added to a column of a row that an insert leaves as it is. It adds
// nothing, and resets the count that mysqlInsert keeps.
const mysqlNotWritten = "+LAST_INSERT_ID(0)"

// mysqlConflict renders a clause as ON DUPLICATE KEY UPDATE.
func mysqlConflict(t *Table, c clause.OnConflict) string {
	b := t.fragment().sql(" ON DUPLICATE KEY UPDATE ")
	if c.DoNothing {
		// GORM's driver does nothing by assigning the key to itself. A shard router refuses
		// that, so another column takes its place.
		state := clause.Column{Name: "state"}
		clause.Set{{Column: state, Value: state}}.Build(b)
		return b.sql(mysqlNotWritten).String()
	}
	// GORM's driver drops the clause's condition. Here each assignment sees the ones before
	// it, so the first marks the row if the condition holds, the others test the mark, and
	// the last overwrites it.
	c.Where.Build(b.sql("expires_at=IF("))
	b.sql(",-1,expires_at", mysqlNotWritten, ")")
	for _, a := range c.DoUpdates {
		clause.Expr{SQL: ",?=IF(expires_at=-1,?,?)", Vars: []any{a.Column, a.Value, a.Column}}.Build(b)
	}
	rendered := b.String()
	for _, name := range t.names {
		rendered = strings.ReplaceAll(rendered, "excluded."+name, "VALUES("+name+")")
	}
	return rendered
}

// mysqlInsert counts the rows that it writes in LAST_INSERT_ID, because under
// clientFoundRows the number of affected rows includes duplicates.
//
// The first row sets a random number, each later row adds one, and a row that is not
// written resets it. So the expected total comes back only if one session wrote every row.
// If a shard router splits the statement, no shard reaches that total, and the rows are
// read back.
func mysqlInsert(b *builder, rows []*model.Record, replace bool) {
	// The prepared text has no place for an earlier creation time or for a flow's expiry.
	b.Prepare = b.Prepare && !slices.ContainsFunc(rows, func(r *model.Record) bool {
		return r.CreatedAt != r.StampedAt || r.ExpiresAt == model.Unfinished
	})
	// An Add of reservations without work has a shorter text. Any other prepared batch is a
	// Put, so that the server keeps only two statements for each size.
	plain := !replace && !slices.ContainsFunc(rows, func(r *model.Record) bool { return !isPlainReservation(r) })
	replace = replace || b.Prepare && len(rows) > 1 && !plain

	conflict, first, count := b.t.replaceClause, 1<<61+rand.Int64N(1<<61), b.t.countsRows && !b.Borrowed
	b.wantInsertID = first + int64(len(rows)) - 1
	if !count { // The rows are read back. In its own transaction, the application may still need its LAST_INSERT_ID.
		conflict, b.wantRows = strings.Replace(conflict, mysqlNotWritten, "", 1), 0
	} else if !replace {
		conflict = b.t.keepClause
	}
	b.sql("INSERT INTO ", b.t.quoted, " (", b.t.list, ") VALUES ").each(len(rows), func(i int) {
		r := rows[i]
		b.sql("(").each(createdAtColumn, func(column int) {
			isIdentity := column <= scopeColumn || column == ownerColumn
			if v := field(r, column); plain && !isIdentity {
				mysqlLiteral(b, v)
			} else {
				b.arg(v)
			}
		})
		if b.sql(",").now(); r.CreatedAt != r.StampedAt {
			b.sql("+").arg(field(r, createdAtColumn))
		}
		if count && i == 0 {
			b.sql("+0*LAST_INSERT_ID(").arg(integer(first)).sql(")")
		} else if count {
			b.sql("+0*LAST_INSERT_ID(LAST_INSERT_ID()+1)")
		}
		// The other times count from created_at, which is less work than reading the clock.
		if b.sql(",created_at"); !plain {
			b.sql("+").arg(integer(r.LeaseUntil - r.CreatedAt))
		}
		mysqlExpiry(b.sql(","), r).sql(")")
	})
	b.withTime(conflict)
}

// isPlainReservation reports whether r has the values that TryReserve gives every record.
func isPlainReservation(r *model.Record) bool {
	return r.State == model.Done && r.Outcome == model.NoOutcome && r.Attempt == 1 && r.Version == model.Format1 &&
		len(r.PayloadHash)+len(r.Result) == 0 && r.LeaseUntil == r.CreatedAt
}

// mysqlExpiry appends r's expiry. In a prepared statement, NULL stands for never.
func mysqlExpiry(b *builder, r *model.Record) *builder {
	switch {
	case b.Prepare:
		// Without the cast, a NULL that the driver writes into the text would make the sum a float.
		var life driver.Value
		if r.ExpiresAt != model.Never {
			life = r.ExpiresAt - r.CreatedAt
		}
		return b.param("IFNULL(created_at+CAST(? AS SIGNED),", life).number(model.Never).sql(")")
	case r.ExpiresAt >= model.Unfinished:
		return b.number(r.ExpiresAt)
	default:
		return b.sql("created_at+").number(r.ExpiresAt - r.CreatedAt)
	}
}

// mysqlUpdate reads the changes first, so that it locks the rows in their order.
func mysqlUpdate(b *builder, changes *rowSet) {
	b.sql("UPDATE (SELECT ").each(len(changes.varying), func(i int) {
		column := changes.varying[i]
		b.arg(changes.cell(0, column)).sql(" AS ", changes.names[column])
	})
	for row := 1; row < changes.count; row++ {
		b.sql(" UNION ALL SELECT ").derivedRow(changes, row)
	}
	b.sql(") v STRAIGHT_JOIN ", b.t.quoted, " t", b.t.byKey, " ON ").changeMatches(changes).sql(" SET ").assignmentsFrom("t.", changes)
}

func mysqlCatalog(b *builder) {
	// The catalog is filtered in each subquery, as MariaDB would otherwise open every table.
	ours := func(alias string) {
		b.sql(" WHERE ", alias, ".table_name=").arg(text(b.t.name)).sql(" AND ", alias, ".table_schema=")
		if b.t.schema == "" {
			b.sql("DATABASE()")
		} else {
			b.arg(text(b.t.schema))
		}
	}
	indexed := func(condition string) {
		b.sql(",EXISTS(SELECT 1 FROM information_schema.statistics s")
		ours("s")
		b.sql(" AND s.column_name=c.column_name AND ", condition, ")")
	}
	b.sql("SELECT c.column_name,CASE WHEN c.data_type LIKE '%int' AND c.column_type NOT LIKE '%unsigned%'",
		" THEN c.data_type ELSE c.column_type END,c.collation_name,",
		"c.is_nullable='NO' AND c.column_default IS NULL AND LENGTH(c.extra)=0")
	indexed("s.index_name='PRIMARY'")
	indexed("s.index_name<>'PRIMARY' AND s.non_unique=0")
	indexed("s.seq_in_index=1")
	b.sql(",EXISTS(SELECT 1 FROM information_schema.tables t JOIN information_schema.engines e ON e.engine=t.engine")
	ours("t")
	b.sql(" AND e.transactions='YES') FROM information_schema.columns c")
	ours("c")
}

var mysqlErrorPrefix = regexp.MustCompile(`\bError (\d+)(?: \(\w+\))?: `)

// mysqlErrorNumber returns the server's error number, or 0 for an error of the driver. It parses
// the message, which may have been wrapped, because the driver's error type has no method for it.
func mysqlErrorNumber(err error) int {
	match := mysqlErrorPrefix.FindStringSubmatch(err.Error())
	if match == nil {
		return 0
	}
	number, _ := strconv.Atoi(match[1])
	return number
}

// mysqlIsTooLarge recognizes the driver's own limit on packets, which may be below the server's.
func mysqlIsTooLarge(err error) bool {
	return strings.Contains(err.Error(), "packet for query is too large")
}

func mysqlFailure(err error) Failure {
	switch mysqlErrorNumber(err) {
	case 0:
		if mysqlIsTooLarge(err) {
			return Permanent
		}
		return Disconnected
	case 1213, // A deadlock, or a certification conflict on Galera.
		1020, // The row changed after the snapshot.
		3101: // A conflict in group replication.
		return Rejected
	case 1205, 1969: // The lock wait timeout, or max_statement_time.
		return Locked
	case 1290, 1792, 1836, // The server or the session is read-only.
		1047, 3100, // The node is not a working member of its Galera cluster or replication group.
		3, 1021, 1030, 1114: // The disk or the table is full, or cannot be written.
		return Unwritable
	case 1040, 1203, 1226, 1461, 1637, // There are too many connections, statements or transactions.
		1037, 1038, 1041, // The server is out of memory.
		1053, 3032, 1317, 1927, 4031, // The server is shutting down or offline, or the session was killed or idle.
		1180, 1181, 1615, // The commit or the rollback failed, or the table changed meanwhile.
		1158, 1159, 1160, 1161, 2002, 2003, 2006, 2013, 9001: // The network failed, perhaps behind a proxy.
		return Disconnected
	}
	return Permanent
}

// mysqlFilterScopes adds no condition if the list of scopes would not fit in a packet.
func mysqlFilterScopes(b *builder, where Selection) {
	start := b.Len()
	b.sql(" AND SUBSTRING_INDEX(scope,").arg(text(model.ScopeSeparator)).sql(",").number(where.countScopeDepth()).sql(") IN (")
	b.each(len(where.ScopeNames), func(i int) { b.arg(text(where.ScopePrefix + where.ScopeNames[i])) }).sql(")")
	if b.t.MaxPacket > 0 && b.Len() > b.t.MaxPacket/2 {
		b.Truncate(start)
	}
}
