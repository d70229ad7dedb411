package dialect

import (
	"slices"
	"strconv"
	"strings"

	"gorm.io/gorm/clause"

	"github.com/idempotency/idempotency/model"
)

// Put renders the write of rows, each of which replaces a stored record only as
// model.Record.Replaces allows. They are locked in the order given.
func (t *Table) Put(rows []*model.Record, s Session) Statement { return t.write(rows, s, true) }

// Add is Put for rows that probably have no record yet. It may keep a record that Put
// would replace, on a database where that is much less work.
func (t *Table) Add(rows []*model.Record, s Session) Statement { return t.write(rows, s, false) }

func (t *Table) write(rows []*model.Record, s Session, replace bool) Statement {
	b := t.statement(s, true)
	b.Prepare = s.CanPrepare && slices.Contains(t.Prepared, len(rows))
	if t.countsRows {
		b.wantRows = int64(len(rows))
	}
	b.StoresResult = slices.ContainsFunc(rows, func(r *model.Record) bool { return r.Outcome != model.NoOutcome })
	t.insert(b, rows, replace)
	return b.done()
}

// keepExisting is the conflict clause of Add.
func keepExisting() clause.OnConflict {
	return clause.OnConflict{Columns: []clause.Column{{Name: "key_hash"}}, DoNothing: true}
}

// replaceIfFree is the conflict clause of Put. It says model.Record.Replaces in SQL.
func replaceIfFree(t *Table) clause.OnConflict {
	old := func(name string) clause.Column { return clause.Column{Table: t.storedRow, Name: name} }
	sent := func(name string) clause.Column { return clause.Column{Table: "excluded", Name: name} }

	// One owner's writes keep their creation time. This comes before the assignment of
	// the owner, because some databases assign from left to right.
	set := clause.Set{{Column: clause.Column{Name: "created_at"}, Value: clause.Expr{
		SQL:  "CASE WHEN ?=? THEN ? ELSE ? END",
		Vars: []any{old("owner"), sent("owner"), old("created_at"), sent("created_at")},
	}}}
	for _, i := range updatedColumns {
		name := t.Columns[i].Name
		set = append(set, clause.Assignment{Column: clause.Column{Name: name}, Value: sent(name)})
	}
	return clause.OnConflict{
		Columns:   []clause.Column{{Name: "key_hash"}},
		DoUpdates: set,
		Where: clause.Where{Exprs: []clause.Expression{clause.Expr{
			SQL: "(?=? AND ?<?) OR (?<>? AND ?=" + strconv.Itoa(int(model.Released)) + ")" +
				" OR (?<>" + strconv.Itoa(int(model.Running)) + " AND ?<" + nowMark + ")",
			Vars: []any{
				old("owner"), sent("owner"), old("state"), sent("state"),
				old("owner"), sent("owner"), old("state"), old("state"), old("expires_at"),
			},
		}}},
	}
}

// nowMark stands for the current time in a rendered conflict clause.
const nowMark = "{now}"

// standardConflict renders a clause as GORM does by default.
func standardConflict(t *Table, c clause.OnConflict) string {
	b := t.fragment().sql(" ON CONFLICT ")
	c.Build(b)
	return strings.TrimRight(b.String(), " ")
}

// withTime appends a rendered clause, with the current time in place of its nowMark if it has one.
func (b *builder) withTime(rendered string) *builder {
	return b.withTimeFrom(rendered, func() { b.now() })
}

// withTimeFrom is withTime for a clause in which appendTime appends the current time.
func (b *builder) withTimeFrom(rendered string, appendTime func()) *builder {
	before, after, hasMark := strings.Cut(rendered, nowMark)
	b.sql(before)
	if hasMark {
		appendTime()
		b.sql(after)
	}
	return b
}
