package strictjson

import (
	"encoding/json"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"
)

// Shape summarises the JSON that decodes into a Go type, so that a process that does not
// have the type can check a value. It covers the value and its direct members. It is stored.
type Shape struct {
	// Kind is a key of kindTypes, or empty if any JSON may decode.
	Kind       string `json:"kind,omitempty"`
	IsNullable bool   `json:"nullable,omitempty"`
	// Members has the kind of each member of a struct. It is empty if any member is allowed.
	Members map[string]string `json:"members,omitempty"`
}

// kindTypes maps each kind to a type into which exactly the values of that kind decode.
var kindTypes = map[string]reflect.Type{
	"boolean":          reflect.TypeFor[bool](),
	"integer":          reflect.TypeFor[int64](),
	"unsigned integer": reflect.TypeFor[uint64](),
	"number":           reflect.TypeFor[float64](),
	"string":           reflect.TypeFor[string](),
	"RFC 3339 time":    reflect.TypeFor[time.Time](),
	"array":            reflect.TypeFor[[]jsontext.Value](),
	"object":           reflect.TypeFor[map[string]jsontext.Value](),
}

// ShapeOf returns the shape of t.
func ShapeOf(t reflect.Type) Shape {
	shape := Shape{
		Kind:       findKind(t),
		IsNullable: slices.Contains([]reflect.Kind{reflect.Pointer, reflect.Slice, reflect.Map}, t.Kind()),
	}
	if shape.Kind != "object" || derefType(t).Kind() != reflect.Struct {
		return shape
	}
	fields, _ := listFields(derefType(t))
	members := map[string]string{}
	for _, f := range fields {
		_, options := parseTag(f.Tag.Get("json"))
		switch {
		case f.jsonName == catchAllName:
			return shape
		case slices.Contains(options, "string"):
			members[f.jsonName] = ""
		case f.hasMember():
			members[f.jsonName] = findKind(f.Type)
		}
	}
	shape.Members = members
	return shape
}

func findKind(t reflect.Type) string {
	t = derefType(t)
	zero := reflect.Zero(t)
	switch kind := t.Kind(); {
	case t == reflect.TypeFor[time.Time]():
		return "RFC 3339 time"
	case findUnmarshalMethod(t) == "UnmarshalText":
		return "string"
	case findUnmarshalMethod(t) != "":
		return ""
	case kind == reflect.Bool:
		return "boolean"
	case zero.CanInt():
		return "integer"
	case zero.CanUint():
		return "unsigned integer"
	case zero.CanFloat():
		return "number"
	case kind == reflect.String:
		return "string"
	case kind == reflect.Struct, kind == reflect.Map:
		return "object"
	case kind == reflect.Array, kind == reflect.Slice && t.Elem().Kind() != reflect.Uint8:
		return "array"
	}
	return ""
}

// Check returns an error if data is not JSON of this shape. The error quotes no value.
func (s Shape) Check(data []byte) error {
	switch {
	case !json.Valid(data):
		return errors.New("the value is not valid JSON")
	case !isOfKind(data, s.Kind), s.Kind != "" && !s.IsNullable && jsontext.Value(data).Kind() == 'n':
		return fmt.Errorf("expected a JSON %s", s.Kind)
	case len(s.Members) == 0:
		return nil
	}
	var members map[string]jsontext.Value
	if err := json.Unmarshal(data, &members); err != nil {
		return err
	}
	names := slices.Sorted(maps.Keys(s.Members))
	for member, value := range members {
		index := slices.Index(names, member)
		if index < 0 {
			index = slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, member) })
		}
		if index < 0 {
			return fmt.Errorf("unknown member %.100q, expected one of %q", member, names)
		}
		if kind := s.Members[names[index]]; !isOfKind(value, kind) {
			return fmt.Errorf("expected a JSON %s in member %q", kind, member)
		}
	}
	return nil
}

func isOfKind(data []byte, kind string) bool {
	t, ok := kindTypes[kind]
	return !ok || json.Unmarshal(data, reflect.New(t).Interface()) == nil
}
