package dialect

import (
	"bytes"
	"encoding/hex"
	"strconv"
	"sync"

	"gorm.io/gorm/clause"

	"github.com/idempotency/idempotency/model"
)

// builder writes one statement. It is a clause.Builder, so GORM's clauses can be rendered
// without the application's *gorm.DB and the conditions that it may carry.
type builder struct {
	bytes.Buffer
	Statement
	Session
	t *Table
	// clockReading is the time from Table.Clock, which is read once for each statement.
	clockReading int64
	// usesLiterals tells a dialect that binds in two ways to write values into the text.
	usesLiterals bool
}

// fragment returns a builder for a part of a statement.
func (t *Table) fragment() *builder { return &builder{t: t} }

// builders holds builders whose statement is done, for their buffers. A statement shares no
// memory with its builder.
var builders = sync.Pool{New: func() any { return new(builder) }}

// statement returns a builder that has written the dialect's start of a statement.
func (t *Table) statement(s Session, writes bool) *builder {
	b, _ := builders.Get().(*builder)
	b.t, b.Session = t, s
	if t.Clock != nil {
		b.clockReading = t.Clock().UnixMicro()
	}
	if t.begin != nil {
		t.begin(b, writes)
	}
	return b
}

// done returns the statement. b must not be used afterwards.
func (b *builder) done() Statement {
	if b.t.finish != nil {
		b.t.finish(b)
	}
	s := b.Statement
	s.SQL = b.String()
	b.Reset()
	*b = builder{Buffer: b.Buffer}
	builders.Put(b)
	return s
}

// sql appends trusted text.
func (b *builder) sql(parts ...string) *builder {
	for _, p := range parts {
		b.WriteString(p)
	}
	return b
}

// arg appends a value, as a parameter or as a literal.
func (b *builder) arg(v value) *builder {
	b.t.bind(b, v)
	return b
}

func (b *builder) number(n int64) *builder {
	b.Write(strconv.AppendInt(b.AvailableBuffer(), n, 10))
	return b
}

func (b *builder) hex(v []byte) *builder {
	b.Write(hex.AppendEncode(b.AvailableBuffer(), v))
	return b
}

// param adds v to the arguments, and appends marker in its place.
func (b *builder) param(marker string, v any) *builder {
	b.Args = append(b.Args, v)
	return b.sql(marker)
}

// numberedParam is param for a marker that ends with the argument's position.
func (b *builder) numberedParam(prefix string, v any) *builder {
	return b.param(prefix, v).number(int64(len(b.Args)))
}

// now appends the current time.
func (b *builder) now() *builder {
	if b.t.Clock != nil {
		return b.arg(integer(b.clockReading))
	}
	return b.sql(b.t.clock)
}

// each calls item for 0 to n-1, with commas between.
func (b *builder) each(n int, item func(i int)) *builder {
	for i := range n {
		if i > 0 {
			b.WriteByte(',')
		}
		item(i)
	}
	return b
}

// whereIDs appends a WHERE clause that matches ids.
func (b *builder) whereIDs(ids []model.ID) *builder {
	b.sql(" WHERE key_hash")
	switch {
	case len(ids) == 1:
		b.sql("=").arg(fixed(ids[0][:]))
	case b.t.inList != nil:
		b.t.inList(b, ids)
	default:
		b.sql(" IN (").each(len(ids), func(i int) { b.arg(fixed(ids[i][:])) }).sql(")")
	}
	return b
}

// WriteQuoted implements clause.Builder.
func (b *builder) WriteQuoted(field any) {
	c, _ := field.(clause.Column)
	if c.Table != "" {
		b.sql(c.Table, ".")
	}
	b.sql(b.t.Quote(c.Name))
}

// AddVar implements clause.Builder, for the columns and expressions of a conflict clause.
func (b *builder) AddVar(_ clause.Writer, vars ...any) {
	b.each(len(vars), func(i int) {
		if e, ok := vars[i].(clause.Expression); ok {
			e.Build(b)
		} else {
			b.WriteQuoted(vars[i])
		}
	})
}

// AddError implements clause.Builder.
func (b *builder) AddError(err error) error { return err }
