package strictjson_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency/internal/strictjson"
)

type (
	order struct {
		UserID int `json:"-"`
		Cents  int
		Next   *order
		cache  int `json:"-"`
	}
	// encodedOrder encodes and decodes the field that its tag omits.
	encodedOrder struct {
		UserID int `json:"-"`
	}
)

func (o encodedOrder) MarshalJSON() ([]byte, error)     { return json.Marshal(o.UserID) }
func (o *encodedOrder) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &o.UserID) }

func TestCheckOmitted(t *testing.T) {
	cycle := &order{}
	cycle.Next = cycle
	for _, c := range []struct {
		name     string
		value    any
		expected string // It is empty if the value passes.
	}{
		{"field", order{UserID: 4242}, "field UserID of strictjson_test.order"},
		{"pointer", &order{Next: &order{UserID: 4242}}, "field UserID"},
		{"slice in map", map[string][]order{"a": {{}, {UserID: 4242}}}, "field UserID"},
		{"interface", []any{order{UserID: 4242}}, "field UserID"},
		{"embedded", struct{ *order }{&order{UserID: 4242}}, "field UserID"},
		{"omitted embedded struct", struct {
			base `json:"-"`
		}{base{4242}}, "field base"},
		{"marshal method only", linked{Owner: &base{4242}}, "field Owner"},
		{"cycle", cycle, "cycle"},
		{"nil", nil, ""},
		{"zero field", order{Cents: 1, Next: &order{}}, ""},
		{"unexported field", order{cache: 1}, ""},
		{"nil embedded pointer", struct{ *order }{}, ""},
		{"own encoding", []any{encodedOrder{1}}, ""},
		{"member named dash", struct {
			Dash any `json:"-,"` //nolint:staticcheck // The ambiguous tag is the input under test.
		}{1}, ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			err := strictjson.CheckOmitted(c.value)
			if c.expected == "" {
				require.NoError(t, err)
				return
			}
			require.ErrorContains(t, err, c.expected)
			assert.NotContains(t, err.Error(), "4242")
		})
	}
}

func TestMarshalPayload_RejectsProtobufMessage(t *testing.T) {
	message := &timestamppb.Timestamp{Seconds: 5}
	_, err := strictjson.Marshal(message)
	require.NoError(t, err)
	_, err = strictjson.MarshalPayload(message)
	require.ErrorContains(t, err, "unexported")
}
