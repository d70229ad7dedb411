package strictjson

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
)

// redactedError replaces the message of cause, and keeps cause for errors.Is and errors.As.
type redactedError struct {
	message string
	cause   error
}

func (e *redactedError) Error() string { return e.message }
func (e *redactedError) Unwrap() error { return e.cause }

// redactError replaces the message of an error from encoding/json or from a type's own
// method, which may quote the value. t is the type that was being encoded or decoded.
func redactError(err error, t reflect.Type) error {
	message := fmt.Sprintf("a value is not valid for its type (%T)", err)
	switch e := err.(type) { //nolint:errorlint // Package json returns these unwrapped.
	case *json.UnsupportedTypeError:
		return err
	case *json.UnsupportedValueError:
		message = "JSON cannot hold a NaN, an infinity or a cycle of pointers"
	case *json.MarshalerError:
		message = fmt.Sprintf("the method that encodes %s failed", e.Type)
	case *json.SyntaxError:
		message = fmt.Sprintf("it is not valid JSON at byte %d", e.Offset)
	case *json.UnmarshalTypeError:
		kind, _, _ := strings.Cut(e.Value, " ")
		message = fmt.Sprintf("a stored %s does not fit %s", kind, e.Type)
		if path := formatFieldPath(e.Field, inspectType(t).root); path != "" {
			message += " in field " + path
		}
	}
	return &redactedError{message, err}
}

// formatFieldPath returns the Go names of the fields that jsonPath goes through from n. It
// stops at a map, because jsonPath contains the map's key, which is user data.
func formatFieldPath(jsonPath string, n *node) string {
	var names []string
	for segment := range strings.SplitSeq(jsonPath, ".") {
		for n.typ.Kind() == reflect.Pointer {
			n = n.elem
		}
		if n.elem != nil && n.key == nil {
			n = n.elem // The segment is an index.
			continue
		}
		i := findField(n.fields, segment)
		if i < 0 {
			break
		}
		names = append(names, n.fields[i].Name)
		n = n.fields[i].node
	}
	return strings.Join(names, ".")
}
