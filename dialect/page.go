package dialect

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/idempotency/idempotency/model"
)

// Selection is the condition of a scan. It mirrors repository.Filter.
type Selection struct {
	OnlyRunning          bool
	MinExpiry, MaxExpiry int64
	// ScopePrefix and ScopeNames are those of a repository.ScopeSet. They only narrow the
	// scan: a database may also return records of other scopes.
	ScopePrefix string
	ScopeNames  []string

	isUnordered bool
}

// Page selects the common columns, the key and the scope of up to limit records. They are in
// order of expiry if the selection has a range of expiries, and otherwise in ID order. The page
// starts behind the record after, or at the beginning if that is nil.
func (t *Table) Page(where Selection, after *model.Record, limit int, s Session) Statement {
	b := t.statement(s, false).selectWhere(where)
	if where.MaxExpiry == 0 {
		if after != nil {
			b.sql(" AND key_hash>").arg(fixed(after.ID[:]))
		}
		return b.sql(" ORDER BY key_hash", fmt.Sprintf(t.limit, limit)).done()
	}
	if after != nil {
		where.MinExpiry = after.ExpiresAt
		b.sql(" AND (expires_at>").arg(integer(after.ExpiresAt)).sql(" OR key_hash>").arg(fixed(after.ID[:])).sql(")")
	}
	b.sql(" AND expires_at BETWEEN ").arg(integer(where.MinExpiry)).sql(" AND ").arg(integer(where.MaxExpiry))
	return b.sql(" ORDER BY expires_at,key_hash", fmt.Sprintf(t.limit, limit)).done()
}

// Unordered is like the first Page of a selection that has no range of expiries, but leaves the
// order to the database, which can then scan the table sequentially.
func (t *Table) Unordered(where Selection, limit int, s Session) Statement {
	where.isUnordered = true
	b := t.statement(s, false).selectWhere(where)
	if !strings.HasPrefix(t.limit, " LIMIT") { // The standard FETCH clause needs an ORDER BY.
		b.sql(" ORDER BY (SELECT NULL)")
	}
	return b.sql(fmt.Sprintf(t.limit, limit)).done()
}

// selectWhere starts a scan's SELECT, with every condition of where but its range of expiries.
func (b *builder) selectWhere(where Selection) *builder {
	b.selectRecord().sql(",", fmt.Sprintf(b.t.textFormat, "idempotency_key"), ",", fmt.Sprintf(b.t.textFormat, "scope")).from(readRange)
	b.sql(" WHERE 1=1")
	if where.OnlyRunning {
		b.sql(" AND state=").number(int64(model.Running))
	}
	if b.t.filterScopes != nil && len(where.ScopeNames) > 0 {
		b.t.filterScopes(b, where)
	}
	return b
}

// countScopeDepth returns the position of ScopeNames among a scope's nested names, from 1.
func (s Selection) countScopeDepth() int64 {
	return int64(strings.Count(s.ScopePrefix, model.ScopeSeparator)) + 1
}

// encodeNameSet returns a JSON object that maps each of ScopeNames to 1, so that one parameter holds any number.
func (s Selection) encodeNameSet() string {
	set := make(map[string]int, len(s.ScopeNames))
	for _, name := range s.ScopeNames {
		set[name] = 1
	}
	encoded, _ := json.Marshal(set) // A map of strings to integers always encodes.
	return string(encoded)
}
