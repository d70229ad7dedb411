package idempotency

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/idempotency/idempotency/model"
)

// Limits, in Unicode code points.
const (
	MaxKeyLength   = 500
	MaxScopeLength = 255 // It limits all nested names together.
)

// CheckKey returns ErrInvalidKey, with the reason, if key is longer than
// MaxKeyLength, empty, only white space, or has a NUL or invalid UTF-8. Every call
// checks its keys this way before any I/O.
func CheckKey(key string) error { return checkText("key", key, MaxKeyLength, 0) }

func checkScope(outer []string, name string) error {
	used := 0
	for _, scope := range outer {
		used += utf8.RuneCountInString(scope)
	}
	return checkText("scope", name, MaxScopeLength, used)
}

func checkText(kind, text string, limit, usedCount int) error {
	var reason string
	switch {
	case len(text) > limit*utf8.UTFMax || usedCount+utf8.RuneCountInString(text) > limit:
		reason = fmt.Sprintf("is longer than %d characters", limit)
	case text == "":
		reason = "is empty"
	case !utf8.ValidString(text):
		reason = "is not valid UTF-8"
	case strings.IndexByte(text, 0) >= 0:
		reason = "contains a NUL character"
	case strings.TrimSpace(text) == "":
		reason = "is only white space"
	default:
		return nil
	}
	return fmt.Errorf("%w: the %s %s", ErrInvalidKey, kind, reason)
}

// newRecord checks key and returns its record, with a new owner and no state yet.
func (s *Store) newRecord(key string) (*model.Record, error) {
	if err := CheckKey(key); err != nil {
		return nil, err
	}
	return &model.Record{
		ID: model.NewID(s.scopes, key), Key: model.Text(key), Scope: s.scope,
		Owner: model.NewToken(), Attempt: 1, Version: model.Format1,
	}, nil
}

// parseScopes returns the scopes of a record that was listed, and whether it lies in s's scope
// or in one nested inside it.
func (s *Store) parseScopes(r *model.Record) (scopes []string, inside bool) {
	if !strings.HasPrefix(string(r.Scope), string(s.scope)) {
		return nil, false
	}
	if r.Scope != "" {
		scopes = splitScopes(r)
	}
	return scopes, len(scopes) >= len(s.scopes) && slices.Equal(scopes[:len(s.scopes)], s.scopes)
}

// splitScopes undoes the joining of a record's scopes. A name may itself contain the
// separator, so the record's ID decides between the readings, of which a few are tried.
func splitScopes(r *model.Record) []string {
	const maxReadings = 256
	parts := strings.Split(string(r.Scope), model.ScopeSeparator)
	if len(parts) == 1 {
		return parts
	}
	// Each bit of joined says that one separator is part of a name.
	for joined := 0; joined < maxReadings && joined>>(len(parts)-1) == 0; joined++ {
		scopes := []string{parts[0]}
		for i, part := range parts[1:] {
			if joined>>i&1 == 0 {
				scopes = append(scopes, part)
			} else {
				scopes[len(scopes)-1] += model.ScopeSeparator + part
			}
		}
		if model.NewID(scopes, string(r.Key)) == r.ID {
			return scopes
		}
	}
	return parts
}
