package engine

import (
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// Existing is a stored record with its meaning.
type Existing struct {
	repository.Entry
	Status model.Status
	// Mismatch means that the record has another payload hash than the request that met it.
	Mismatch bool
	// Data is the decrypted value, which callers must not change. Note is the part of it that
	// the engine reads in a running record. Both are empty unless the record was decoded.
	Data []byte
	Note Note
}

// classifyRecord decides the status of every record. note matters only if the record is
// resumable and its lease has expired.
func (s *shared) classifyRecord(found repository.Entry, note Note) model.Status {
	switch {
	case found.Record == nil:
		return model.StatusAbsent
	case found.Expired(found.Now):
		return model.StatusExpired
	case found.State == model.Released:
		return model.StatusReleased
	case found.State != model.Running:
		return model.StatusDone
	case !found.Lapsed():
		return model.StatusRunning
	case !IsResumable(found.Record) || !s.inRerunWindow(found, note):
		return model.StatusAbandoned
	case found.Now-found.CreatedAt < note.WaitUntil:
		return model.StatusWaiting
	default:
		return model.StatusRunning // It is going to be resumed.
	}
}

// inRerunWindow is always true for a record that Enqueue wrote and that has had no attempt.
func (s *shared) inRerunWindow(found repository.Entry, note Note) bool {
	return found.Attempt == 0 && IsResumable(found.Record) ||
		found.Now-found.CreatedAt-max(note.WindowStart, note.WaitUntil) <= model.Microseconds(s.RerunWindow)
}

// Decode classifies a record and decrypts its value. If that fails, the status is the one
// that the record's columns give.
func (s *shared) Decode(found repository.Entry) (existing Existing, err error) {
	existing.Entry = found
	if found.Live() {
		existing.Data, err = s.OpenValue(found.Record)
	}
	if err == nil && found.Live() && found.State == model.Running {
		existing.Note, err = decodeNote(found.Record, existing.Data)
	}
	existing.Status = s.classifyRecord(found, existing.Note)
	return existing, err
}

// Classify is Decode for a caller that needs only the status. It decrypts nothing that the
// status does not depend on.
func (s *shared) Classify(found repository.Entry) model.Status {
	if found.Lapsed() && IsResumable(found.Record) {
		existing, _ := s.Decode(found) // The columns still give a status.
		return existing.Status
	}
	return s.classifyRecord(found, Note{})
}
