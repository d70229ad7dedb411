package strictjson

import (
	"cmp"
	"encoding/json/jsontext"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
)

// field is a field of a struct, or of a struct that it embeds.
type field struct {
	reflect.StructField              // Its Index starts from the outermost struct.
	owner               reflect.Type // owner is the struct that declares the field.
	node                *node        // node is nil if jsonName is empty.
	jsonName            string       // jsonName is empty for an unexported field.
	isBehindPointer     bool         // The field is reached through an embedded pointer.
	isOptional          bool         // The field's member is sometimes absent from the JSON.
	hasNameConflict     bool         // An earlier field has the same jsonName.
	hasFormatOption     bool
}

// catchAllName is the jsonName of a field in which the embed option collects all members
// that have no field of their own. No tag can produce this name.
const catchAllName = ","

func (f field) String() string { return fmt.Sprintf("field %s of %s", f.Name, f.owner) }

// hasMember reports whether JSON holds the field in one member, which is named jsonName.
func (f field) hasMember() bool { return f.jsonName != "" && f.jsonName != catchAllName }

// check returns an error if encoding/json would skip or reject the field.
func (f field) check() error {
	switch {
	case f.jsonName == "":
		return fmt.Errorf("%s is unexported, so JSON would skip it: export it, or tag it `json:\"-\"`", f)
	case f.hasNameConflict:
		return fmt.Errorf("%s shares its JSON name with another, so JSON would skip one", f)
	case f.hasFormatOption:
		return fmt.Errorf("%s has the format option, which encoding/json rejects: remove it from the tag", f)
	}
	return nil
}

// checkInResult is check, but accepts the internal fields of a protobuf message, and
// rejects a oneof, which encoding/json cannot decode.
func (f field) checkInResult() error {
	first := f.owner.Field(0)
	if first.Name != "state" || !strings.HasPrefix(first.Type.PkgPath(), "google.golang.org/protobuf/") {
		return f.check()
	}
	isInternal := f.Name == "state" || f.Name == "sizeCache" || f.Name == "unknownFields"
	if f.Tag.Get("protobuf_oneof") != "" || !isInternal && f.check() != nil {
		return fmt.Errorf("JSON cannot restore field %s of the protobuf message %s: set Options.Codec to idemgrpc.Codec{}", f.Name, f.owner)
	}
	return nil
}

// listFields returns the fields of the struct type t, with embedded structs flattened as
// in JSON, and separately its exported fields that are tagged `json:"-"`.
func listFields(t reflect.Type) (fields, omittedFields []field) {
	lister := fieldLister{seenNames: map[string]bool{}, seenTypes: map[reflect.Type]bool{}}
	lister.addFields(t, nil, false)
	return lister.fields, lister.omittedFields
}

type fieldLister struct {
	fields        []field
	omittedFields []field
	seenNames     map[string]bool
	seenTypes     map[reflect.Type]bool
}

// addFields adds the fields of t, a struct that is embedded at parentIndex.
func (l *fieldLister) addFields(t reflect.Type, parentIndex []int, isBehindPointer bool) {
	for structField := range t.Fields() {
		f := field{StructField: structField, owner: t, isBehindPointer: isBehindPointer}
		f.Index = slices.Concat(parentIndex, f.Index)
		if isIgnored(structField) {
			if f.IsExported() || f.Anonymous && f.Type.Size() > 0 {
				l.omittedFields = append(l.omittedFields, f)
			}
			continue
		}
		name, options := parseTag(f.Tag.Get("json"))
		f.isOptional = isBehindPointer || slices.Contains(options, "omitempty") || slices.Contains(options, "omitzero")
		f.hasFormatOption = slices.ContainsFunc(options, func(option string) bool { return strings.HasPrefix(option, "format:") })
		inner := derefType(f.Type)
		hasEmbedOption := name == "" && f.IsExported() && slices.Contains(options, "embed")
		isEmbeddedStruct := (f.Anonymous || hasEmbedOption) && inner.Kind() == reflect.Struct
		if hasEmbedOption && (inner == reflect.TypeFor[jsontext.Value]() || inner.Kind() == reflect.Map && inner.Key().Kind() == reflect.String) {
			name = catchAllName
		}
		switch {
		case isEmbeddedStruct && name == "" && !l.seenTypes[inner]:
			l.seenTypes[inner] = true
			l.addFields(inner, f.Index, isBehindPointer || inner != f.Type)
			continue
		case isEmbeddedStruct && name == "":
			f.jsonName, f.hasNameConflict = f.Name, true
		case f.IsExported() || isEmbeddedStruct:
			f.jsonName = cmp.Or(name, f.Name)
			f.hasNameConflict = l.seenNames[f.jsonName]
			l.seenNames[f.jsonName] = true
		}
		l.fields = append(l.fields, f)
	}
}

// isIgnored reports whether f is tagged `json:"-"` or can hold no data.
func isIgnored(f reflect.StructField) bool {
	return f.Tag.Get("json") == "-" || f.Name == "_" || !f.IsExported() && f.Type.Size() == 0
}

// parseTag parses a tag as encoding/json does: a name with a quote or a backslash is
// truncated to its leading Go identifier.
func parseTag(tag string) (name string, options []string) {
	parts := strings.Split(tag, ",")
	name = parts[0]
	if strings.ContainsAny(name, "\\'\"`") {
		name = leadingIdentifier.FindString(name)
	}
	return name, parts[1:]
}

var leadingIdentifier = regexp.MustCompile(`^[_\pL][_\pL\pN]*`)

// findField returns the index of the field that the named member decodes into, or -1.
func findField(fields []field, member string) int {
	if i := slices.IndexFunc(fields, func(f field) bool { return f.hasMember() && f.jsonName == member }); i >= 0 {
		return i
	}
	return slices.IndexFunc(fields, func(f field) bool { return f.hasMember() && strings.EqualFold(f.jsonName, member) })
}

// derefType returns the type that t points to, or t if it is not a pointer.
func derefType(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}
