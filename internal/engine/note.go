package engine

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"

	"github.com/idempotency/idempotency/model"
)

// Note is the value of a running record, stored as JSON. A resumable record's value is a JSON
// object that has these members and others of its own.
type Note struct {
	Label   string `json:"label,omitempty"`
	TraceID string `json:"trace,omitempty"`
	// Kind names the encoding that the record's result must have. It is empty for the codec's.
	Kind string `json:"kind,omitempty"`
	// Cause is the error that ended the last attempt.
	Cause string `json:"cause,omitempty"`

	// WindowStart and WaitUntil are for a resumable record. Each is an age of the record, in
	// microseconds. The record is waiting until WaitUntil, and its rerun window counts from
	// the later of the two.
	WindowStart int64 `json:"window_start,omitempty"`
	WaitUntil   int64 `json:"wait_until,omitempty"`
	// Attachments has the rows that continue a resumable record's value.
	Attachments Attachments `json:"attachments,omitzero"`
}

// encodeNote returns the value that holds note. An empty note is not stored.
func encodeNote(note Note) Value {
	if note == (Note{}) {
		return Value{}
	}
	data, _ := json.Marshal(note) // Strings and integers always encode.
	return Value{Data: data}
}

func decodeNote(r *model.Record, data []byte) (note Note, err error) {
	if len(data) == 0 && !IsResumable(r) {
		return note, nil
	}
	if err := json.Unmarshal(data, &note); err != nil {
		return Note{}, fmt.Errorf("idempotency: the record's journal is damaged: %w", err)
	}
	return note, nil
}

const (
	// maxNoteSize is the size in bytes to which a label, a trace ID and a cause are cut.
	maxNoteSize = 500
	// maxSearchSize is how much of a longer text is searched for secrets, so that a secret
	// is removed whole even if it crosses maxNoteSize.
	maxSearchSize = 16 << 10
)

// secretPatterns match what errors of net/http and of database drivers quote: a URL's user
// information and query, a MySQL DSN's credentials, and a password parameter. Each match is
// replaced by its first group.
var secretPatterns = []*regexp.Regexp{
	regexp.MustCompile(`(://)(?:[^\s"/]*:[^\s"]*|[^\s"/]*)@`),
	regexp.MustCompile(`(/[^\s"?]*)\?[^\s"]+`),
	regexp.MustCompile(`[^\s"]+@((?:tcp|unix)\()`),
	regexp.MustCompile(`(?i)(password=)(?:'[^']*'|[^\s"]+)`),
}

// Sanitize makes text fit for a Note or for telemetry: short, valid UTF-8, and without
// credentials or the queries of URLs.
func Sanitize(text string) string {
	if strings.ContainsAny(text, "@?=") {
		text = text[:min(len(text), maxSearchSize)]
		for _, pattern := range secretPatterns {
			text = pattern.ReplaceAllString(text, "$1")
		}
	}
	return strings.ToValidUTF8(text[:min(len(text), maxNoteSize)], "")
}

// DescribeError returns err's sanitized text. It does not panic if err.Error does, as that of
// a nil pointer may.
func DescribeError(err error) string { return Sanitize(fmt.Sprint(err)) }
