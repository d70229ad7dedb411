package strictjson

import (
	"errors"
	"fmt"
	"reflect"
	"unicode/utf8"
)

var errInvalidUTF8 = errors.New("a string is not valid UTF-8: use []byte")

// visitFunc checks the value v, whose type n describes, and reports whether walkValue
// should visit the values in it.
type visitFunc func(v reflect.Value, n *node) (descend bool, err error)

// walkValue calls visit for v and the values in it, until an error. v must have no cycle.
func walkValue(v reflect.Value, n *node, visit visitFunc) error {
	if !v.IsValid() || isByteSlice(n.typ) {
		return nil
	}
	if descend, err := visit(v, n); err != nil || !descend || n.hasOwnEncoding() {
		return err
	}
	switch v.Kind() {
	case reflect.Interface:
		if !v.IsNil() {
			return walkValue(v.Elem(), inspectType(v.Elem().Type()).root, visit)
		}
	case reflect.Pointer:
		return walkValue(v.Elem(), n.elem, visit)
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			if err := walkValue(v.Index(i), n.elem, visit); err != nil {
				return err
			}
		}
	case reflect.Map:
		for entry := v.MapRange(); entry.Next(); {
			if err := walkValue(entry.Key(), n.key, visit); err != nil {
				return err
			}
			if err := walkValue(entry.Value(), n.elem, visit); err != nil {
				return err
			}
		}
	case reflect.Struct:
		return walkStruct(v, n, visit)
	default:
	}
	return nil
}

func walkStruct(v reflect.Value, n *node, visit visitFunc) error {
	for _, f := range n.fields {
		if f.node == nil {
			continue
		}
		value, _ := v.FieldByIndexErr(f.Index) // It is invalid behind a nil embedded pointer.
		err := walkValue(value, f.node, visit)
		if err == errInvalidUTF8 { //nolint:errorlint // Only the innermost field is named.
			return fmt.Errorf("in %s, %w", f, err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// checkValue returns an error if the JSON of root would omit or alter a part of it.
func checkValue(root reflect.Value, rootNode *node, checkField func(field) error) error {
	return walkValue(root, rootNode, func(v reflect.Value, n *node) (descend bool, err error) {
		if n.marshalMethod != "" {
			return false, n.marshalErr
		}
		if v.Kind() == reflect.String && !utf8.ValidString(v.String()) {
			return false, errInvalidUTF8
		}
		for _, f := range n.fields {
			if err := checkField(f); err != nil {
				return false, err
			}
		}
		return true, nil
	})
}

// checkOmittedFields is the visitFunc of CheckOmitted.
func checkOmittedFields(v reflect.Value, n *node) (descend bool, err error) {
	for _, f := range n.omittedFields {
		value, _ := v.FieldByIndexErr(f.Index)
		if value.IsValid() && !value.IsZero() {
			return false, fmt.Errorf("%s is set but is tagged `json:\"-\"`, so its value would be lost: remove the tag, or leave the field zero", f)
		}
	}
	// The cycle check of json.Marshal does not cover the fields behind a marshal method.
	return n.marshalMethod == "", nil
}

func isByteSlice(t reflect.Type) bool {
	return t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Uint8
}
