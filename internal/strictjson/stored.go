package strictjson

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// checkStored returns an error if stored, a JSON value that decodes into n's type without
// an error, was encoded from a type so different that the decoded value is wrong.
func checkStored(stored any, n *node) error {
	object, _ := stored.(map[string]any)
	target := n
	if n.typ.Kind() == reflect.Pointer {
		target = n.elem
	}
	if first := slices.IndexFunc(target.fields, field.hasMember); first >= 0 && len(object) > 0 && target.unmarshalMethod == "" {
		isKnown := func(member string) bool { return findField(target.fields, member) >= 0 }
		if !slices.ContainsFunc(slices.Collect(maps.Keys(object)), isKnown) {
			return newRenameError("field "+target.fields[first].Name, target.typ)
		}
	}
	return compareStored(stored, n, "the result")
}

// newRenameError does not name the stored member, which may be a map key and so user data.
func newRenameError(missingField string, t reflect.Type) error {
	return fmt.Errorf("the stored result lacks %s of %s and has a member that the type lacks: "+
		"a field was renamed, or the result is of another type", missingField, t)
}

// compareStored checks one JSON value against n. location describes it for error messages.
func compareStored(stored any, n *node, location string) error {
	kind := n.typ.Kind()
	switch {
	case stored == nil:
		if kind == reflect.Pointer || kind == reflect.Slice || kind == reflect.Map || kind == reflect.Interface {
			return nil
		}
		if encoded, ok := roundTrip(nil, n.typ); !ok || encoded != nil {
			return fmt.Errorf("%s was stored as null, which a %s cannot be", location, n.typ)
		}
		return nil
	case kind == reflect.Interface:
		return nil
	case kind == reflect.Pointer:
		return compareStored(stored, n.elem, location)
	case n.unmarshalMethod != "":
		// The fields of such a type do not describe its JSON, so compare with what it encodes.
		if encoded, _ := roundTrip(stored, n.typ); hasRenamedMember(stored, encoded) {
			return newRenameError("a field", n.typ)
		}
		return nil
	}
	var elements []any
	switch stored := stored.(type) {
	case []any:
		if kind == reflect.Array && n.typ.Len() != len(stored) {
			return fmt.Errorf("%s was stored with %d elements, and is now a %s", location, len(stored), n.typ)
		}
		elements = stored
	case map[string]any:
		if kind == reflect.Struct {
			return compareStruct(stored, n)
		}
		elements = slices.Collect(maps.Values(stored))
	}
	for _, element := range elements {
		if err := compareStored(element, n.elem, "an element of "+location); err != nil {
			return err
		}
	}
	return nil
}

// compareStruct treats a member without a field, beside a field without a member, as a
// rename. An optional field may be absent anyway, so it counts only if the member decodes into it.
func compareStruct(stored map[string]any, n *node) error {
	isPresent := make([]bool, len(n.fields))
	var unknownValues []any
	for member, value := range stored {
		i := findField(n.fields, member)
		if i < 0 {
			unknownValues = append(unknownValues, value)
			continue
		}
		isPresent[i] = true
		if err := compareStored(value, n.fields[i].node, "field "+n.fields[i].Name+" of "+n.typ.String()); err != nil {
			return err
		}
	}
	for i, f := range n.fields {
		isCandidate := func(value any) bool { return !f.isOptional || canDecodeInto(value, f) }
		if f.hasMember() && !isPresent[i] && slices.ContainsFunc(unknownValues, isCandidate) {
			return newRenameError("field "+f.Name, n.typ)
		}
	}
	return nil
}

// canDecodeInto reports whether value could have been encoded from a field like f.
func canDecodeInto(value any, f field) bool {
	if text, ok := value.(string); ok && strings.Contains(f.Tag.Get("json"), ",string") && json.Valid([]byte(text)) {
		value = json.RawMessage(text)
	}
	_, ok := roundTrip(value, f.Type)
	return ok && value != nil
}

// roundTrip decodes the JSON value stored into a new t, and returns the JSON value that it encodes to.
func roundTrip(stored any, t reflect.Type) (encoded any, ok bool) {
	value := reflect.New(t).Interface()
	data, err := json.Marshal(stored)
	if err != nil || decodeJSON(data, value, true) != nil {
		return nil, false
	}
	err = decodeJSON(marshalDecoded(value), &encoded, true)
	return encoded, err == nil
}

// hasRenamedMember reports whether, at any depth, each of two objects has a member that the other lacks.
func hasRenamedMember(a, b any) bool {
	arrayA, _ := a.([]any)
	arrayB, _ := b.([]any)
	for i := range min(len(arrayA), len(arrayB)) {
		if hasRenamedMember(arrayA[i], arrayB[i]) {
			return true
		}
	}
	objectA, _ := a.(map[string]any)
	objectB, _ := b.(map[string]any)
	sharedCount := 0
	for member, valueA := range objectA {
		valueB, ok := objectB[member]
		if !ok {
			continue
		}
		sharedCount++
		if hasRenamedMember(valueA, valueB) {
			return true
		}
	}
	return sharedCount < len(objectA) && sharedCount < len(objectB)
}
