package dialect

import (
	"slices"

	"github.com/idempotency/idempotency/model"
)

// MaxChanges returns the largest number of changes for one Swap.
func (d *Dialect) MaxChanges() int {
	if d.update == nil {
		return 1
	}
	return d.MaxRows
}

// Swap renders one UPDATE for all the changes. It asks the server to lock the rows in the
// order given.
func (t *Table) Swap(changes []model.Change, s Session) Statement {
	b := t.statement(s, true)
	if t.countsRows {
		b.wantRows = int64(len(changes))
	}
	b.StoresResult = slices.ContainsFunc(changes, func(c model.Change) bool { return c.Next.Outcome != model.NoOutcome })
	if len(changes) > 1 {
		t.update(b, t.newRowSet(len(changes), slices.Concat(t.names, conditionColumns), func(row, column int) value {
			return changeField(changes[row], column)
		}))
		return b.done()
	}

	b.Prepare = s.CanPrepare && slices.Contains(t.Prepared, 1)
	return b.updateOne(changes[0]).done()
}

// SwapOrFail renders a change that fails if it does not apply, so that COMMIT can be sent
// right behind it. It is only for a dialect with CanPipeline.
func (t *Table) SwapOrFail(c model.Change) Statement {
	b := t.statement(Session{InTx: true}, true)
	t.failUnlessWritten(b, func() { b.updateOne(c) })
	return b.done()
}

func (b *builder) updateOne(c model.Change) *builder {
	b.sql("UPDATE ", b.t.quoted, " SET ").assignments("", func(column int) { b.stored(column, field(c.Next, column)) }).
		whereIDs([]model.ID{c.Next.ID}).
		sql(" AND owner=").arg(changeField(c, ifOwnerColumn)).sql(" AND state=").arg(changeField(c, ifStateColumn)).sql(" AND ").unexpired("")
	if c.Expect.Lapsed {
		b.sql(" AND ").lapsed("")
	}
	if b.t.endUpdate != nil {
		b.t.endUpdate(b)
	}
	return b
}

// assignments appends column=value for each column that an update writes.
func (b *builder) assignments(prefix string, newValue func(column int)) *builder {
	return b.each(len(updatedColumns), func(n int) {
		b.sql(prefix, b.t.names[updatedColumns[n]], "=")
		newValue(updatedColumns[n])
	})
}

// assignmentsFrom is assignments for a batch of changes.
func (b *builder) assignmentsFrom(prefix string, changes *rowSet) *builder {
	return b.assignments(prefix, func(column int) { b.column(changes, column) })
}

// unexpired adds 0 to the expiry, so that the server cannot find the row through the index on
// that column. It would lock other keys there, and unrelated transactions would deadlock.
func (b *builder) unexpired(prefix string) *builder {
	return b.sql("(", prefix, "state=").number(int64(model.Running)).sql(" OR ", prefix, "expires_at+0>=").now().sql(")")
}

func (b *builder) lapsed(prefix string) *builder {
	return b.sql(prefix, "state=").number(int64(model.Running)).sql(" AND ", prefix, "lease_until<").now()
}

// In a batch, a change has the columns of a record and then the columns of its condition.
var conditionColumns = []string{"if_owner", "if_state", "if_lapsed"}

const (
	ifOwnerColumn = columnCount + iota
	ifStateColumn
	ifLapsedColumn
)

func changeField(c model.Change, column int) value {
	switch column {
	case ifOwnerColumn:
		return fixed(c.Expect.Owner[:])
	case ifStateColumn:
		return integer(int64(c.Expect.State))
	case ifLapsedColumn:
		if c.Expect.Lapsed {
			return integer(1)
		}
		return integer(0)
	default:
		return field(c.Next, column)
	}
}

// changeMatches appends the condition that joins the changes to the table t.
func (b *builder) changeMatches(changes *rowSet) *builder {
	return b.sql("t.key_hash=v.key_hash AND t.owner=").column(changes, ifOwnerColumn).
		sql(" AND t.state=").column(changes, ifStateColumn).sql(" AND ").unexpired("t.").
		sql(" AND (").column(changes, ifLapsedColumn).sql("=0 OR ").lapsed("t.").sql(")")
}
