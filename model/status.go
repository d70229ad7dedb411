package model

// Status is what a stored record means at one moment. It follows from the record's State, its
// times and, for a flow, its journal.
type Status string

// The statuses.
const (
	// StatusAbsent means that there is no record.
	StatusAbsent Status = ""
	// StatusRunning means that a call holds the key, or that a flow is going to be resumed.
	StatusRunning Status = "running"
	// StatusWaiting means that a flow is suspended until an outcome arrives or a deadline passes.
	StatusWaiting Status = "waiting"
	// StatusAbandoned means that the outcome is unknown, and that no call holds the key.
	StatusAbandoned Status = "abandoned"
	// StatusDone means that the key was completed or reserved.
	StatusDone Status = "done"
	// StatusReleased and StatusExpired count as absent. The record stays until it is purged.
	StatusReleased Status = "released"
	StatusExpired  Status = "expired"
)
