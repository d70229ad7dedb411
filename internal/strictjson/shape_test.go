package strictjson

import (
	"encoding/json"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestShape_ChecksValueWithoutItsType(t *testing.T) {
	type Base struct{ ID uint }
	type payment struct {
		Base
		Cents  int64      `json:"cents,omitempty"`
		Quoted int64      `json:"quoted,string"`
		PaidAt *time.Time `json:"paid_at"`
		Extra  any        `json:"extra"`
	}
	paymentType := reflect.TypeFor[payment]()
	for _, test := range []struct {
		t                   reflect.Type
		data, expectedError string
	}{
		{paymentType, `{"id":1,"cents":5,"quoted":"7","paid_at":"2030-01-01T00:00:00Z","extra":[1]}`, ""},
		{paymentType, `{"paid_at":null}`, ""},
		{paymentType, `{"cent":5}`, `unknown member "cent"`},
		{paymentType, `{"cents":1.5}`, `integer in member "cents"`},
		{paymentType, `{"ID":-1}`, "unsigned integer"},
		{paymentType, `{"paid_at":"today"}`, "RFC 3339"},
		{paymentType, `"paid"`, "JSON object"},
		{paymentType, ` null`, "JSON object"},
		{reflect.PointerTo(paymentType), `null`, ""},
		{reflect.TypeFor[string](), `paid`, "not valid JSON"},
		{reflect.TypeFor[string](), ``, "not valid JSON"},
		{reflect.TypeFor[string](), `5`, "JSON string"},
		{reflect.TypeFor[bool](), `"true"`, "JSON boolean"},
		{reflect.TypeFor[float32](), `1.5`, ""},
		{reflect.TypeFor[[]int](), `{}`, "JSON array"},
		{reflect.TypeFor[[]byte](), `"AA=="`, ""},
		{reflect.TypeFor[map[string]int](), `{"any":1}`, ""},
		{reflect.TypeFor[netip.Addr](), `"127.0.0.1"`, ""},
		{reflect.TypeFor[json.RawMessage](), `5`, ""},
		{reflect.TypeFor[json.Number](), `5`, ""},
	} {
		t.Run(test.t.String()+test.data, func(t *testing.T) {
			stored, err := json.Marshal(ShapeOf(test.t))
			require.NoError(t, err)
			var shape Shape
			require.NoError(t, json.Unmarshal(stored, &shape))
			if err := shape.Check([]byte(test.data)); test.expectedError == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, test.expectedError)
			}
		})
	}
}
