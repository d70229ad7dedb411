package strictjson

import (
	"fmt"
	"reflect"
	"strings"
	"sync"
	"time"
)

// node describes how encoding/json treats one type. A type has two nodes if it occurs in
// both addressable and unaddressable positions, which have different method sets.
type node struct {
	typ             reflect.Type
	marshalMethod   string
	unmarshalMethod string
	marshalErr      error // marshalErr is non-nil if marshalMethod is promoted and skips a field.

	// These are empty if hasOwnEncoding.
	key           *node
	elem          *node
	fields        []field
	omittedFields []field // omittedFields are the exported fields tagged `json:"-"`.
}

// hasOwnEncoding reports whether the type's methods both encode and decode it. With only
// one of the two, encoding/json uses the fields in the other direction.
func (n *node) hasOwnEncoding() bool { return n.marshalMethod != "" && n.unmarshalMethod != "" }

// typeInfo describes a type and every type that it contains.
type typeInfo struct {
	root            *node
	err             error // err is the result of Check.
	hasInterface    bool
	hasFixedShape   bool // A struct or an array, which stored JSON may not match.
	hasSkippedField bool // A field that field.check rejects.
	hasOmittedField bool
	// hidesUnknownMembers means that a method or a catch-all field takes members unchecked.
	hidesUnknownMembers bool
}

var typeCache sync.Map // It maps a reflect.Type to its *typeInfo.

// inspectType returns the cached description of t.
func inspectType(t reflect.Type) *typeInfo {
	if cached, ok := typeCache.Load(t); ok {
		return cached.(*typeInfo)
	}
	walker := typeWalker{info: &typeInfo{}, nodes: map[nodeKey]*node{}}
	walker.info.root = walker.walkType(t, false, "the result")
	typeCache.Store(t, walker.info)
	return walker.info
}

type nodeKey struct {
	typ         reflect.Type
	addressable bool
}

type typeWalker struct {
	info  *typeInfo
	nodes map[nodeKey]*node
}

// recordError keeps the first error. The walk continues, so that the graph is complete.
func (w *typeWalker) recordError(err error) {
	if w.info.err == nil {
		w.info.err = err
	}
}

// walkType returns the node of t. location describes t's position for error messages.
func (w *typeWalker) walkType(t reflect.Type, addressable bool, location string) *node {
	if n, ok := w.nodes[nodeKey{t, addressable}]; ok {
		return n
	}
	n := &node{typ: t}
	w.nodes[nodeKey{t, addressable}] = n
	kind := t.Kind()
	if kind == reflect.Struct || kind == reflect.Array {
		w.info.hasFixedShape = true
	}
	if kind != reflect.Pointer && kind != reflect.Interface {
		w.inspectMethods(n, addressable, location)
	}
	if n.hasOwnEncoding() {
		return n
	}
	switch kind {
	case reflect.Interface:
		w.info.hasInterface = true
	case reflect.Pointer, reflect.Slice:
		n.elem = w.walkType(t.Elem(), true, location)
	case reflect.Array:
		n.elem = w.walkType(t.Elem(), addressable, location)
	case reflect.Map:
		n.key = w.walkType(t.Key(), false, "a key of "+location)
		n.elem = w.walkType(t.Elem(), false, location)
	case reflect.Struct:
		w.walkFields(n, addressable, location)
	default:
	}
	return n
}

// inspectMethods sets the methods of n, and records an error if one would lose data.
func (w *typeWalker) inspectMethods(n *node, addressable bool, location string) {
	n.marshalMethod = findMarshalMethod(n.typ, addressable)
	n.unmarshalMethod = findUnmarshalMethod(n.typ)
	if strings.Contains(n.unmarshalMethod, "JSON") && n.typ != reflect.TypeFor[time.Time]() {
		w.info.hidesUnknownMembers = true
	}
	n.marshalErr = checkPromotedMethod(n.typ, n.marshalMethod)
	pointerMethod := findMarshalMethod(n.typ, true)
	if n.unmarshalMethod != "" && !isSameEncoding(pointerMethod, n.marshalMethod) {
		w.recordError(fmt.Errorf("%s is a %s, whose %s has a pointer receiver and would not be called: use *%[2]s", location, n.typ, pointerMethod))
	}
	w.recordError(n.marshalErr)
	w.recordError(checkPromotedMethod(n.typ, n.unmarshalMethod))
}

// walkFields sets the fields of the struct node n.
func (w *typeWalker) walkFields(n *node, addressable bool, location string) {
	n.fields, n.omittedFields = listFields(n.typ)
	if len(n.omittedFields) > 0 {
		w.info.hasOmittedField = true
	}
	for i, f := range n.fields {
		if f.check() != nil {
			w.info.hasSkippedField = true
		}
		if f.jsonName == catchAllName {
			w.info.hidesUnknownMembers = true
		}
		err := f.checkInResult()
		if err != nil && f.jsonName == "" && n.marshalMethod != "" {
			err = fmt.Errorf("%s is a %s, which has %s but no method to decode it, so its field %s would be lost", location, n.typ, n.marshalMethod, f.Name)
		}
		w.recordError(err)
		if f.jsonName != "" {
			n.fields[i].node = w.walkType(f.Type, addressable || f.isBehindPointer, f.String())
		}
	}
}
