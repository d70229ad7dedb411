package strictjson

import (
	"encoding/json"
	"fmt"
	"reflect"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestListFields_NamesMatchEncodingJSON(t *testing.T) {
	for _, tag := range []string{"", ",omitempty", "a", "a b", "-,", "é", "€", "a\tb", "a'b", `a-b\c`, `_1"`, "'a'", "1`", "a,'b'", "a,embed"} {
		tag := reflect.StructTag(fmt.Sprintf("json:%q", tag))
		value := reflect.New(reflect.StructOf([]reflect.StructField{{Name: "F", Type: reflect.TypeFor[int](), Tag: tag}})).Elem()
		value.Field(0).SetInt(1)
		text, err := json.Marshal(value.Interface())
		require.NoError(t, err)
		fields, _ := listFields(value.Type())
		assert.JSONEq(t, string(text), fmt.Sprintf("{%q:1}", fields[0].jsonName), tag)
	}
}
