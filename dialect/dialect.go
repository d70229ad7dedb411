// Package dialect renders every SQL statement of the module. Each database or engine has
// one file, which holds its syntax, its settings and the meaning of its errors. The package
// imports no driver and opens no connection.
//
// Applications do not need it. Its API serves the packages repository, automigrate and
// importer, and may change in any release.
package dialect

import (
	"database/sql"
	"strings"

	"gorm.io/gorm/clause"

	"github.com/idempotency/idempotency/model"
)

// Dialect describes one database. Optional fields may be left zero.
type Dialect struct {
	// Name is the name of the GORM dialector. An engine has the name of its database: MariaDB's is mysql.
	Name string
	// MaxRows is the largest number of records in one statement.
	MaxRows int
	// Prepared lists, in ascending order, the batch sizes for which a statement is kept
	// prepared. Preparing every size would use up the server's limit on statements.
	Prepared []int
	// Savepoint, RollbackTo and ReleaseSavepoint are followed by a savepoint's name.
	// ReleaseSavepoint is empty if the database has no such statement.
	Savepoint, RollbackTo, ReleaseSavepoint string
	// Embedded means that the database runs in this process and has one writer at a time.
	Embedded bool
	// CannotSkipLocked means that a purge statement fails with Locked if it reaches a locked row.
	CannotSkipLocked bool
	// PulseSchema is the schema in which NetEvolve.Pulse keeps its table, if it uses one.
	PulseSchema string
	// ZonedType is the driver's name for a time column that knows its offset from UTC.
	ZonedType string

	// ShortenLockWait and RestoreLockWait are set if a single statement cannot limit its
	// wait for a lock. They change the session for writes outside a transaction, and
	// change it back.
	ShortenLockWait, RestoreLockWait string

	// StandbyWaits is set if cancelling a statement ends its wait for a synchronous standby.
	// It selects a row if any commit is waiting for one.
	StandbyWaits string
	// CanPipeline means that pgx may send several statements of a transaction in one round trip.
	CanPipeline bool
	// ExtraIsolationLevels are the isolation levels that the database has beside the standard four.
	ExtraIsolationLevels []sql.IsolationLevel
	// CurrentIsolation, if it is set, selects the name of the open transaction's isolation level.
	CurrentIsolation string

	// Classify says what an error from the driver means.
	Classify func(error) Failure
	// IsTooLarge, if it is set, reports whether an error means that a statement exceeds a size limit.
	IsTooLarge func(error) bool
	// TxError, if it is set, says why the server's transactions are not atomic. No call may use one.
	TxError error
	// ErrorsEndTransactions means that a failed statement can roll back its whole
	// transaction, after which each statement would commit by itself.
	ErrorsEndTransactions bool
	// InTransaction reports whether the session's transaction is still open. It may send
	// statements with exec. cause is the error that raised the question, or nil.
	InTransaction func(cause error, exec func(string) error) bool

	Server

	// settingsQuery selects the name and value of each setting that identifies or configures a server.
	settingsQuery string
	// configure, if it is set, adapts the dialect to one server, and fills in Server.
	configure func(*Dialect, Settings) error
	// isGenuine, if it is set, reports whether a server is the database itself, and not one
	// that only speaks its protocol.
	isGenuine func(Settings) bool

	quotes     string // The opening and closing quote of an identifier.
	clock      string // An expression for the database's time in Unix microseconds.
	textFormat string // A format for an expression that reads a text column as UTF-8.
	limit      string // A format for the clause that limits the rows after ORDER BY.
	byKey      string // A hint that follows a table to make the server use its primary key.
	// begin writes what precedes a statement, and finish completes its arguments. Both are optional.
	begin  func(b *builder, writes bool)
	finish func(b *builder)
	// bind appends a value.
	bind func(b *builder, v value)
	// sendsEveryCell means that a statement's text must not depend on which values are equal.
	sendsEveryCell bool
	// hideValues is set if bind writes values into the text. It removes them again.
	hideValues func(sql string) string
	// inList appends a test for one of several IDs. The default is IN (...).
	inList func(b *builder, ids []model.ID)
	// filterScopes is optional. It appends a condition that every record in a selection's scopes meets.
	filterScopes func(b *builder, where Selection)
	// readHints returns what follows the table, and what ends the statement, in a SELECT.
	readHints func(read readKind) (hint, suffix string)
	// readTime and isBinary are for another system's columns. readTime is optional.
	readTime func(column, columnType string) string
	isBinary func(columnType string) bool

	// conflict renders the clause that ends an insert.
	conflict func(t *Table, c clause.OnConflict) string
	// storedRow is the name of the existing row in that clause.
	storedRow string
	// insert writes rows, and replaces stored records if replace is set. Otherwise it may keep them.
	insert func(b *builder, rows []*model.Record, replace bool)
	// update, if it is set, applies several changes. endUpdate optionally ends the UPDATE of one.
	update    func(b *builder, changes *rowSet)
	endUpdate func(b *builder)
	// failUnlessWritten wraps an UPDATE so that it fails if it changes no row. CanPipeline needs it.
	failUnlessWritten func(b *builder, update func())
	// countsRows means that the number of affected rows proves a write. Set it only for a server
	// on which the conformance suite's Batches tests have passed with it.
	countsRows bool
	// deleteUnlocked is set if one statement can do the work of LockExpired and Delete.
	deleteUnlocked func(b *builder, ids []model.ID)
	deleteFrom     string // Otherwise, a format for the start of a DELETE.

	// locate, if it is set, selects the database and the schema of the table. Either may be NULL.
	locate          func(b *builder)
	catalog         func(b *builder)
	create          func(t *Table, body string) []string
	columnType      func(c model.Column) string // The default is the column's SQL.
	index           func(t *Table) string
	primaryKey      func(t *Table) string
	alterColumn     func(t *Table, c model.Column) []string
	indexOrder      string // It follows the column of an index or a primary key.
	hasNoCollations bool
	makeDurable     string // A format for the statement of Table.MakeDurable.
}

// Server is what Detect has read from a server's settings.
type Server struct {
	// MaxPacket is the size in bytes of the largest statement. Zero means no limit.
	MaxPacket int
	// NeedsTransaction means that sessions do not commit by themselves, or read what others
	// have not committed. Each statement then needs a transaction of its own.
	NeedsTransaction bool
	// File is the path of an embedded database. It is empty for a database in memory.
	File string
}

// Failure is the meaning of a driver's error.
type Failure int

// The failures.
const (
	// Permanent means that the same statement would fail again. It includes unknown errors.
	Permanent Failure = iota
	// Violation is a permanent failure that is known to have written nothing, even at
	// COMMIT. A deferred constraint is an example.
	Violation
	// Rejected is a deadlock or a serialization failure. Nothing was written.
	Rejected
	// Locked means that the wait for another transaction's lock ran out.
	Locked
	// Disconnected means that the statement may or may not have taken effect.
	Disconnected
	// Unwritable means that this server takes no writes for now, because it is read-only,
	// full or outside its cluster. A new connection may reach a server that does.
	Unwritable
)

// NeedsNewConnection reports whether the statement can succeed on another connection, or later.
func (f Failure) NeedsNewConnection() bool { return f == Disconnected || f == Unwritable }

// CountsRows reports whether the number of affected rows can prove a write.
func (d *Dialect) CountsRows() bool { return d.countsRows }

// Quote returns name as an identifier.
func (d *Dialect) Quote(name string) string {
	open, end := d.quotes[:1], d.quotes[1:]
	return open + strings.ReplaceAll(name, end, end+end) + end
}

// WithoutValues returns a statement's text with a placeholder for each value, for a log.
func (d *Dialect) WithoutValues(sql string) string {
	if d.hideValues == nil {
		return sql
	}
	return d.hideValues(sql)
}

// trySavepoint sets a savepoint and releases it, which fails outside a transaction.
func trySavepoint(exec func(string) error) error {
	if err := exec("SAVEPOINT idem_check"); err != nil {
		return err
	}
	return exec("RELEASE SAVEPOINT idem_check")
}
