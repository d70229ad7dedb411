package strictjson

import (
	"encoding"
	"encoding/json"
	jsonv2 "encoding/json/v2"
	"fmt"
	"reflect"
	"runtime"
	"strings"
)

// findMarshalMethod returns the name of the method that encodes a value of type t, or "" if there
// is none. JSON calls a method with a pointer receiver only on an addressable value.
func findMarshalMethod(t reflect.Type, addressable bool) string {
	if addressable && t.Kind() != reflect.Pointer && t.Kind() != reflect.Interface {
		t = reflect.PointerTo(t)
	}
	switch {
	case t.NumMethod() == 0:
	case t.Implements(reflect.TypeFor[jsonv2.MarshalerTo]()):
		return "MarshalJSONTo"
	case t.Implements(reflect.TypeFor[json.Marshaler]()):
		return "MarshalJSON"
	case t.Implements(reflect.TypeFor[encoding.TextAppender]()):
		return "AppendText"
	case t.Implements(reflect.TypeFor[encoding.TextMarshaler]()):
		return "MarshalText"
	}
	return ""
}

// findUnmarshalMethod returns the name of the method that decodes into t, or "" if there is none.
func findUnmarshalMethod(t reflect.Type) string {
	t = reflect.PointerTo(t)
	switch {
	case t.Implements(reflect.TypeFor[jsonv2.UnmarshalerFrom]()):
		return "UnmarshalJSONFrom"
	case t.Implements(reflect.TypeFor[json.Unmarshaler]()):
		return "UnmarshalJSON"
	case t.Implements(reflect.TypeFor[encoding.TextUnmarshaler]()):
		return "UnmarshalText"
	}
	return ""
}

// isSameEncoding reports whether two results of findMarshalMethod produce the same JSON. A type's
// two JSON methods are meant to agree, and so are its two text methods.
func isSameEncoding(a, b string) bool {
	return (a == "") == (b == "") && strings.Contains(a, "JSON") == strings.Contains(b, "JSON")
}

// checkPromotedMethod rejects a struct that gets the named method from an embedded field, such
// as a time.Time, and that has other fields. That method skips those fields.
func checkPromotedMethod(t reflect.Type, method string) error {
	t = derefType(t)
	if method == "" || t.Kind() != reflect.Struct {
		return nil
	}
	var embedded, sibling *reflect.StructField
	for f := range t.Fields() {
		if f.Anonymous && embedded == nil && hasMethod(f.Type, method) {
			embedded = &f
		} else if sibling == nil && !isIgnored(f) {
			sibling = &f
		}
	}
	switch {
	case embedded == nil || declaresMethod(t, method):
		return nil
	case sibling != nil:
		return fmt.Errorf("%s embeds %s, whose %s would encode the whole struct and skip field %s: give the embedded field a name",
			t, embedded.Type, method, sibling.Name)
	case embedded.Type.Kind() == reflect.Pointer && strings.HasPrefix(method, "Unmarshal"):
		return fmt.Errorf("%s embeds %s, whose %s would be called on a nil pointer: give the embedded field a name", t, embedded.Type, method)
	}
	return checkPromotedMethod(embedded.Type, method)
}

func hasMethod(t reflect.Type, name string) bool {
	_, onValue := lookUpMethod(t, name)
	_, onPointer := lookUpMethod(reflect.PointerTo(t), name)
	return onValue || onPointer
}

// declaresMethod reports whether the named method is t's own. Package reflect cannot tell, but
// a promoted method is a wrapper made by the compiler, and so has no source file.
func declaresMethod(t reflect.Type, name string) bool {
	method, ok := lookUpMethod(t, name)
	if !ok {
		method, _ = lookUpMethod(reflect.PointerTo(t), name)
	}
	if !method.Func.IsValid() {
		return false
	}
	pc := method.Func.Pointer()
	file, _ := runtime.FuncForPC(pc).FileLine(pc)
	return strings.HasSuffix(file, ".go")
}

// lookUpMethod spells each name as a constant. Given a variable name, the linker would have to
// keep every method of every type in the application.
func lookUpMethod(t reflect.Type, name string) (reflect.Method, bool) {
	switch name {
	case "MarshalJSON":
		return t.MethodByName("MarshalJSON")
	case "MarshalJSONTo":
		return t.MethodByName("MarshalJSONTo")
	case "AppendText":
		return t.MethodByName("AppendText")
	case "UnmarshalJSONFrom":
		return t.MethodByName("UnmarshalJSONFrom")
	case "MarshalText":
		return t.MethodByName("MarshalText")
	case "UnmarshalJSON":
		return t.MethodByName("UnmarshalJSON")
	default:
		return t.MethodByName("UnmarshalText")
	}
}
