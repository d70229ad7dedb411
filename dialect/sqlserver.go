package dialect

import (
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"unicode/utf16"

	"gorm.io/gorm/clause"

	"github.com/idempotency/idempotency/model"
)

func init() { databases["sqlserver"] = sqlserver }

// sqlserver trusts no row count, because NOCOUNT and triggers falsify them. Every write is
// therefore read back.
func sqlserver() *Dialect {
	return &Dialect{
		Name:        "sqlserver",
		MaxRows:     100, // A row takes up to 20 of the 2,100 parameters that a statement may have.
		Savepoint:   "SAVE TRANSACTION ",
		RollbackTo:  "ROLLBACK TRANSACTION ",
		PulseSchema: "pulse",
		ZonedType:   "DATETIMEOFFSET",

		Classify:              sqlserverFailure,
		ErrorsEndTransactions: true,
		ExtraIsolationLevels:  []sql.IsolationLevel{sql.LevelSnapshot},
		InTransaction: func(_ error, exec func(string) error) bool {
			return exec("IF @@TRANCOUNT=0 OR XACT_STATE()<>1 THROW 50000,'the transaction cannot commit',1") == nil
		},
		settingsQuery: "SELECT 'snapshots',CAST(is_read_committed_snapshot_on AS char(1)) FROM sys.databases WHERE name=DB_NAME()",
		configure: func(d *Dialect, settings Settings) error {
			d.readHints = sqlserverReadHints(settings["snapshots"] == "1")
			return nil
		},

		quotes:     "[]",
		clock:      "DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME())",
		textFormat: "CAST(%s AS nvarchar(max))",
		limit:      " OFFSET 0 ROWS FETCH NEXT %d ROWS ONLY",
		begin:      sqlserverBegin,
		finish:     sqlserverFinish,
		bind:       sqlserverBind,
		readHints:  sqlserverReadHints(false),
		isBinary:   func(kind string) bool { return strings.HasSuffix(kind, "BINARY") },

		sendsEveryCell: true, // The server would compile and cache a plan for each text.

		conflict:   sqlserverConflict,
		storedRow:  "t",
		insert:     sqlserverInsert,
		update:     sqlserverUpdate,
		deleteFrom: "DELETE t FROM %s AS t WITH (ROWLOCK, FORCESEEK)",

		locate: func(b *builder) {
			b.sql("SELECT DB_NAME(),OBJECT_SCHEMA_NAME(OBJECT_ID(").arg(text(b.t.quoted)).sql(",'U'))")
		},
		catalog: sqlserverCatalog,
		create:  standardCreate,
		index:   standardIndex,
		primaryKey: func(t *Table) string {
			return "ALTER TABLE " + t.quoted + " ADD CONSTRAINT " + t.Quote("pk_"+t.name) + " PRIMARY KEY ([key_hash])"
		},
		alterColumn: func(t *Table, c model.Column) []string {
			return []string{"ALTER TABLE " + t.quoted + " ALTER COLUMN " + t.definition(c)}
		},
	}
}

// sqlserverBegin sets the isolation level, because a pooled connection keeps that of its
// last transaction. SERIALIZABLE would lock the gaps between keys, and refuse READPAST.
// SNAPSHOT is kept in a transaction, which would fail with error 3951 if it began at another level.
//
// It also adds the first parameter, which sqlserverBind fills. The driver runs a statement
// that has parameters in sp_executesql, so these settings end with the statement.
func sqlserverBegin(b *builder, _ bool) {
	b.Args = append(b.Args, []byte(nil))
	const setReadCommitted = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
	if b.InTx {
		b.sql("IF (SELECT transaction_isolation_level FROM sys.dm_exec_sessions WHERE session_id=@@SPID)<>5 ", setReadCommitted)
	} else {
		b.sql(setReadCommitted, "SET LOCK_TIMEOUT 250;")
	}
}

// sqlserverBind packs every value of varying size into the first parameter, and cuts it
// out again in SQL. The driver declares each parameter with its length, so the server would
// otherwise compile and cache a plan for every combination of lengths.
func sqlserverBind(b *builder, v value) {
	packed, _ := b.Args[0].([]byte)
	start, before, after := len(packed), "", ""
	switch v.kind {
	case kindText:
		before, after = "CAST(", " AS nvarchar(1000))"
		for _, unit := range utf16.Encode([]rune(v.text)) {
			packed = binary.LittleEndian.AppendUint16(packed, unit)
		}
	case kindBlob:
		packed = append(packed, v.bytes...)
	default:
		b.numberedParam("@p", v.forDriver())
		return
	}
	b.Args[0] = packed
	b.sql(before, "SUBSTRING(@p1,").numberedParam("@p", int32(start+1)).sql(",").numberedParam("@p", int32(len(packed)-start)).sql(")", after)
}

// sqlserverFinish pads the first parameter so that it has one of two types. The driver
// declares more than 8,000 bytes as varbinary(max).
func sqlserverFinish(b *builder) {
	packed, _ := b.Args[0].([]byte)
	size := 512
	if len(packed) > size {
		size = max(len(packed), 8001)
	}
	b.Args[0] = append(packed, make([]byte, size-len(packed))...)
}

// sqlserverReadHints returns the hints for a database with or without READ_COMMITTED_SNAPSHOT.
// FORCESEEK keeps the server from scanning a small table, and so from meeting other keys' locks.
func sqlserverReadHints(snapshots bool) func(readKind) (hint, suffix string) {
	hints := map[readKind]string{
		readCommitted: " WITH (FORCESEEK)",
		readLatest:    " WITH (UPDLOCK, ROWLOCK, FORCESEEK)",
		lockUnlocked:  " WITH (UPDLOCK, READCOMMITTEDLOCK, READPAST, FORCESEEK)",
	}
	if !snapshots {
		hints[readRange] = " WITH (READCOMMITTEDLOCK, READPAST)"
	}
	return func(read readKind) (hint, suffix string) { return hints[read], "" }
}

// sqlserverConflict renders a clause as the end of a MERGE, with the condition that GORM's
// driver drops.
func sqlserverConflict(t *Table, c clause.OnConflict) string {
	b, key := t.fragment().sql(" ON "), c.Columns[0].Name
	clause.Eq{Column: clause.Column{Table: "t", Name: key}, Value: clause.Column{Table: "excluded", Name: key}}.Build(b)
	if !c.DoNothing {
		c.Where.Build(b.sql(" WHEN MATCHED AND ("))
		c.DoUpdates.Build(b.sql(") THEN UPDATE SET "))
	}
	return b.sql(" WHEN NOT MATCHED THEN INSERT (", t.list, ") VALUES (").
		each(columnCount, func(i int) { b.sql("excluded.", t.names[i]) }).sql(");").String()
}

// sqlserverLockRefused is the error that sqlserverInsert raises if it cannot lock a key.
const sqlserverLockRefused = 51205

// sqlserverInsert locks rows and never the gaps between them, so unrelated keys do not wait
// for each other. If two statements insert one key at once, the primary key fails one of them,
// which is then sent again. That error would cost a transaction its work, so a transaction
// first takes an application lock that is named after the key.
func sqlserverInsert(b *builder, records []*model.Record, _ bool) {
	if b.InTx {
		b.sql("DECLARE @granted int;")
		for _, r := range records {
			b.sql("EXEC @granted=sp_getapplock ").numberedParam("@p", fmt.Sprintf("%x %s", r.ID, b.t.name)).
				sql(",'Exclusive','Transaction';IF @granted<0 THROW ").number(sqlserverLockRefused).sql(",'the key could not be locked',1;")
		}
	}
	rows := b.t.rowSetOf(records)
	b.sql("MERGE INTO ", b.t.quoted, " WITH (UPDLOCK, ROWLOCK, FORCESEEK) AS t USING (SELECT ").recordColumns(rows)
	sqlserverFrom(b, rows).sql(") AS excluded (", b.t.list, ")").withTime(b.t.replaceClause)
}

func sqlserverUpdate(b *builder, changes *rowSet) {
	sqlserverFrom(b.sql("UPDATE t SET ").assignmentsFrom("", changes), changes).
		sql(" JOIN ", b.t.quoted, " AS t WITH (UPDLOCK, ROWLOCK, FORCESEEK) ON ").changeMatches(changes)
}

func sqlserverFrom(b *builder, rows *rowSet) *builder {
	return b.sql(" FROM (").derivedValues(rows).sql(") AS v (").derivedNames(rows).sql(")")
}

func sqlserverCatalog(b *builder) {
	const indexed = ",CASE WHEN EXISTS(SELECT 1 FROM sys.indexes i JOIN sys.index_columns k" +
		" ON k.object_id=i.object_id AND k.index_id=i.index_id WHERE i.object_id=c.object_id AND k.column_id=c.column_id AND "
	const end = ") THEN 1 ELSE 0 END"
	b.sql("SELECT c.name,TYPE_NAME(c.system_type_id)+CASE WHEN c.max_length=-1 THEN '(max)'",
		" WHEN TYPE_NAME(c.system_type_id) LIKE 'n%char' THEN CONCAT('(',c.max_length/2,')')",
		" WHEN TYPE_NAME(c.system_type_id) LIKE '%binary' THEN CONCAT('(',c.max_length,')') ELSE '' END,c.collation_name,",
		"CASE WHEN c.is_nullable=0 AND c.default_object_id=0 AND c.is_identity=0 AND c.is_computed=0",
		" AND TYPE_NAME(c.system_type_id)<>'timestamp' THEN 1 ELSE 0 END",
		indexed, "i.is_primary_key=1", end,
		indexed, "i.is_unique=1 AND i.is_primary_key=0 AND k.key_ordinal>0", end,
		indexed, "k.key_ordinal=1", end,
		",1 FROM sys.columns c WHERE c.object_id=OBJECT_ID(").arg(text(b.t.quoted)).sql(",'U')")
}

func sqlserverFailure(err error) Failure {
	var server interface{ SQLErrorNumber() int32 }
	if !errors.As(err, &server) {
		return Disconnected
	}
	switch server.SQLErrorNumber() {
	case 1205, sqlserverLockRefused, // A deadlock.
		2601, 2627, // Another statement inserted the key first.
		3960: // A snapshot conflict.
		return Rejected
	case 1222: // The lock timeout.
		return Locked
	case 3906, // The database is read-only, as a secondary replica is.
		976, 978, 983, // The availability replica is not the primary.
		1105, 9002, 40544: // The data file, the log or the quota is full.
		return Unwritable
	case 596, 6005, // The session was killed, or the server is shutting down.
		4063, 18456, // A pooled session could not log in again when it was reset.
		615, 926, 4060, 4221, 40197, 40501, 40613, 49918, 49919, 49920, // Azure SQL's transient faults.
		10928, 10929, 10936: // Azure SQL's limits on sessions and workers.
		return Disconnected
	}
	return Permanent
}
