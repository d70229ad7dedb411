package dialect

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/idempotency/idempotency/model"
)

// readKind says how a SELECT treats other transactions.
type readKind int

const (
	// readCommitted reads committed rows by their IDs.
	readCommitted readKind = iota
	// readLatest sees the row that this transaction's write just met, even if that row
	// is newer than the transaction's snapshot.
	readLatest
	// readRange reads many committed rows, and waits for no transaction.
	readRange
	// lockUnlocked locks the rows that no other transaction has locked, and skips the rest.
	lockUnlocked
)

// from appends a FROM clause with its hints, and returns the text that must end the statement.
func (b *builder) from(read readKind) (suffix string) {
	if b.sql(" FROM ", b.t.quoted); read != readRange {
		b.sql(b.t.byKey)
	}
	if b.t.readHints == nil {
		return ""
	}
	hint, suffix := b.t.readHints(read)
	b.sql(hint)
	return suffix
}

// selectRecord starts a SELECT with the columns that every read of a record returns. The
// last of them is the current time.
func (b *builder) selectRecord() *builder {
	return b.sql("SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,").now()
}

// Now selects the current time.
func (t *Table) Now() Statement { return t.statement(Session{}, false).sql("SELECT ").now().done() }

// Get selects the common columns and the result of each record in ids. afterWrite means
// that the session has just tried to write them.
func (t *Table) Get(ids []model.ID, s Session, afterWrite bool) Statement {
	read := readCommitted
	if s.InTx && afterWrite {
		read = readLatest
	}
	b := t.statement(s, false)
	b.Prepare = s.CanPrepare && len(ids) == 1 && slices.Contains(t.Prepared, 1) // A list of IDs is quick to parse.
	suffix := b.selectRecord().sql(",result").from(read)
	return b.whereIDs(ids).sql(suffix).done()
}

// Expired selects the IDs of up to limit expired records, oldest first.
func (t *Table) Expired(limit int) Statement {
	b := t.statement(Session{}, false).sql("SELECT key_hash")
	b.from(readRange)
	return b.sql(" WHERE expires_at<").now().sql(" AND ", notRunning, " ORDER BY expires_at", fmt.Sprintf(t.limit, limit)).done()
}

// DeleteExpired deletes those of ids that are still expired and not locked. It reports false
// if the database cannot do that in one statement. LockExpired and Delete then do it in a transaction.
func (t *Table) DeleteExpired(ids []model.ID) (Statement, bool) {
	if t.deleteUnlocked == nil {
		return Statement{}, false
	}
	b := t.statement(Session{}, true)
	t.deleteUnlocked(b, ids)
	return b.done(), true
}

// LockExpired locks those of ids that are still expired and not locked, and selects the
// ID of each.
func (t *Table) LockExpired(ids []model.ID) Statement {
	b := t.statement(Session{InTx: true}, false)
	suffix := b.sql("SELECT key_hash").from(lockUnlocked)
	return b.whereExpired(ids).sql(suffix).done()
}

// Delete deletes those of ids that are still expired.
func (t *Table) Delete(ids []model.ID) Statement {
	return t.statement(Session{InTx: true}, true).sql(fmt.Sprintf(t.deleteFrom, t.quoted)).whereExpired(ids).done()
}

// notRunning is part of every test for an expired record; see model.Record.Expired.
var notRunning = "state<>" + strconv.Itoa(int(model.Running))

// whereExpired adds 0 to the expiry so that the rows are reached by their primary key. A
// delete through the index on the expiry deadlocks with other writes.
func (b *builder) whereExpired(ids []model.ID) *builder {
	return b.whereIDs(ids).sql(" AND ", notRunning, " AND expires_at+0<").now()
}
