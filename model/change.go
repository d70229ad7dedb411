package model

// Entry is a record as it was stored at one moment. Record is nil if there was none.
type Entry struct {
	*Record
	// Now is that moment, on the same clock as the record's times.
	Now int64
}

// Live reports whether there is a record that holds its key.
func (e Entry) Live() bool { return e.Record != nil && e.Record.Live(e.Now) }

// Lapsed reports whether the record is running and its lease has expired.
func (e Entry) Lapsed() bool { return e.Record != nil && e.Record.Lapsed(e.Now) }

// Is reports whether the record has the owner and the state of r.
func (e Entry) Is(r *Record) bool {
	return e.Record != nil && e.Owner == r.Owner && e.State == r.State
}

// Blocks reports whether a Put of r would leave the record as it is.
func (e Entry) Blocks(r *Record) bool {
	return e.Record != nil && !r.Replaces(e.Record, e.Now)
}

// Change is a compare-and-swap of the record that has Next's ID.
type Change struct {
	Expect Expect
	Next   *Record
}

// Expect is the condition of a Change.
type Expect struct {
	Owner Token
	State State
	// Lapsed also requires that the lease has expired.
	Lapsed bool
}

// Matches reports whether e is unexpired and meets the condition.
func (x Expect) Matches(e Entry) bool {
	return e.Record != nil && !e.Expired(e.Now) && e.Owner == x.Owner && e.State == x.State && (!x.Lapsed || e.Lapsed())
}
