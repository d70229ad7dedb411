package repository

import (
	"slices"
	"strings"

	"github.com/idempotency/idempotency/model"
)

// Filter selects the records that Scan yields. The zero Filter selects all of them.
type Filter struct {
	// OnlyRunning selects the records whose state is model.Running.
	OnlyRunning bool
	// MinExpiry and MaxExpiry, unless MaxExpiry is 0, select the records whose expiry is in
	// that closed range, such as a part of a model.Queue. A Transactor yields them in order
	// of expiry, at a cost that does not depend on the number of other records.
	MinExpiry, MaxExpiry int64
	// Scopes, unless it is nil, selects the records in a set of scopes.
	Scopes *ScopeSet
}

// The common filters.
var (
	// All selects every record.
	All = Filter{}
	// Running selects the records whose state is model.Running.
	Running = Filter{OnlyRunning: true}
	// Unfinished selects the records whose expiry is model.Unfinished.
	Unfinished = Filter{MinExpiry: model.Unfinished, MaxExpiry: model.Unfinished}
)

// Matches reports whether the filter selects r.
func (f Filter) Matches(r *model.Record) bool {
	inRange := f.MaxExpiry == 0 || f.MinExpiry <= r.ExpiresAt && r.ExpiresAt <= f.MaxExpiry
	return inRange && (!f.OnlyRunning || r.State == model.Running) && (f.Scopes == nil || f.Scopes.Contains(r.Scope))
}

// ScopeSet is an immutable set of scopes with one parent, and of all the scopes nested in them.
// It compares the text of model.Record.Scope, in which a model.ScopeSeparator inside a name
// looks like nesting. So it may also contain scopes that only a record's ID tells apart.
type ScopeSet struct {
	prefix string
	names  []string
}

// NewScopeSet returns the set of the scopes with these names directly inside parent, whose
// outermost name comes first.
func NewScopeSet(parent []string, names ...string) *ScopeSet {
	set := &ScopeSet{names: make([]string, len(names))}
	for _, name := range parent {
		set.prefix += name + model.ScopeSeparator
	}
	for i, name := range names {
		set.names[i], _, _ = strings.Cut(name, model.ScopeSeparator)
	}
	slices.Sort(set.names)
	set.names = slices.Compact(set.names)
	return set
}

// Prefix returns the text that every scope in s starts with. It is empty or ends with
// model.ScopeSeparator.
func (s *ScopeSet) Prefix() string { return s.prefix }

// Names returns the texts that may follow Prefix, up to the next model.ScopeSeparator or the end.
// They are sorted and distinct, and the caller must not change them.
func (s *ScopeSet) Names() []string { return s.names }

// Contains reports whether scope, which is a model.Record.Scope, is in s.
func (s *ScopeSet) Contains(scope model.Text) bool {
	rest, hasPrefix := strings.CutPrefix(string(scope), s.prefix)
	name, _, _ := strings.Cut(rest, model.ScopeSeparator)
	_, hasName := slices.BinarySearch(s.names, name)
	return hasPrefix && hasName
}
