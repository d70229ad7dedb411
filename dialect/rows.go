package dialect

import (
	"slices"

	"github.com/idempotency/idempotency/model"
)

// rowSet is the rows that one statement writes. The statement reads them from a derived
// table called v. A column that has the same value in every row is left out of v and sent
// only once, so a single row needs no derived table at all.
type rowSet struct {
	count int
	names []string // The quoted names of all the columns.
	cell  func(row, column int) value
	// varying holds the positions of the columns that v has.
	varying []int
}

func (t *Table) newRowSet(count int, names []string, cell func(row, column int) value) *rowSet {
	s := &rowSet{count: count, names: names, cell: cell}
	for column := range names {
		if t.sendsEveryCell || s.varies(column) {
			s.varying = append(s.varying, column)
		}
	}
	return s
}

func (t *Table) rowSetOf(records []*model.Record) *rowSet {
	return t.newRowSet(len(records), t.names, func(row, column int) value { return field(records[row], column) })
}

func (s *rowSet) varies(column int) bool {
	first := s.cell(0, column)
	for row := 1; row < s.count; row++ {
		if !s.cell(row, column).equals(first) {
			return true
		}
	}
	return false
}

// column appends what each row of s stores in a column.
func (b *builder) column(s *rowSet, column int) *builder {
	if !slices.Contains(s.varying, column) {
		return b.stored(column, s.cell(0, column))
	}
	name := s.names[column]
	switch column {
	case createdAtColumn, leaseUntilColumn:
		b.now().sql("+")
	case expiresAtColumn:
		// The clock is outside the CASE, where Citus allows only immutable functions.
		b.now().sql("*CASE WHEN v.", name, "<").number(model.Unfinished).sql(" THEN 1 ELSE 0 END+")
	}
	return b.sql("v.", name)
}

// recordColumns appends all the columns of a record, for the select list of an insert.
func (b *builder) recordColumns(s *rowSet) *builder {
	return b.each(columnCount, func(column int) { b.column(s, column) })
}

// derivedNames appends the names of v's columns.
func (b *builder) derivedNames(s *rowSet) *builder {
	return b.each(len(s.varying), func(i int) { b.sql(s.names[s.varying[i]]) })
}

// derivedRow appends the values of one row of v.
func (b *builder) derivedRow(s *rowSet, row int) *builder {
	return b.each(len(s.varying), func(i int) { b.arg(s.cell(row, s.varying[i])) })
}

// derivedValues appends the rows of v as a VALUES list.
func (b *builder) derivedValues(s *rowSet) *builder {
	return b.sql("VALUES ").each(s.count, func(row int) { b.sql("(").derivedRow(s, row).sql(")") })
}
