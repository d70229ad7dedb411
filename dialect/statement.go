package dialect

import "database/sql"

// Statement is SQL text with its arguments.
type Statement struct {
	SQL  string
	Args []any
	// Prepare means that the text recurs, so that it is worth keeping prepared.
	Prepare bool
	// StoresResult means that the statement writes a result that a retry would replay.
	StoresResult bool

	// wantRows and wantInsertID are the result of a write that reached all its records.
	// wantRows is zero if the result can prove nothing.
	wantRows, wantInsertID int64
}

// WroteAll reports whether result proves that s wrote every one of its records. If it
// does not, the records have to be read back, and their owner tokens decide.
func (s Statement) WroteAll(result sql.Result) bool {
	rows, err := result.RowsAffected()
	if err != nil || s.wantRows == 0 {
		return false
	}
	if s.wantInsertID == 0 {
		return rows == s.wantRows
	}
	id, err := result.LastInsertId()
	return err == nil && id == s.wantInsertID && rows >= s.wantRows
}

// Session describes the connection on which a statement will run.
type Session struct {
	// InTx means that the statement is part of a longer transaction, and may wait for
	// locks. Any other statement can carry unrelated keys, so it waits only briefly.
	InTx bool
	// Borrowed means that the transaction is the application's own, whose state a
	// statement must not change.
	Borrowed bool
	// CanPrepare means that a prepared statement would be kept and used again.
	CanPrepare bool
}
