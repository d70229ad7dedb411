package strictjson_test

import (
	"database/sql"
	"encoding/json"
	"encoding/json/jsontext"
	jsonv2 "encoding/json/v2"
	"errors"
	"math"
	"math/big"
	"net/netip"
	"reflect"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/binarylog/grpc_binarylog_v1"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency/internal/strictjson"
)

type (
	unexported struct{ cents int64 }
	base       struct{ ID int }
	embedsTime struct {
		time.Time
		Cents int
	}
	// ownMethods embeds a marshaler beside another field, but has methods of its own.
	ownMethods[T any] struct {
		time.Time
		Cents T
	}
	ownMethodsJSON[T any] struct {
		At    time.Time
		Cents T
	}
	// ownMarshalOnly encodes itself, but would be decoded by the embedded time.
	ownMarshalOnly struct {
		time.Time
		Cents int
	}
	writeOnly struct{ cents int }
	computed  struct{ Cents int }
	tree      struct{ Children []tree }
	failing   string
)

func (s ownMethods[T]) MarshalJSON() ([]byte, error) {
	return json.Marshal(ownMethodsJSON[T]{s.Time, s.Cents})
}

func (s *ownMethods[T]) UnmarshalJSON(data []byte) error {
	var plain ownMethodsJSON[T]
	err := json.Unmarshal(data, &plain)
	s.Time, s.Cents = plain.At, plain.Cents
	return err
}

func (h ownMarshalOnly) MarshalJSON() ([]byte, error) { return json.Marshal(h.Time) }
func (w writeOnly) MarshalJSON() ([]byte, error) {
	return []byte(`{"cents":` + strconv.Itoa(w.cents) + `}`), nil
}
func (f failing) MarshalText() ([]byte, error) { return nil, errors.New("bad " + string(f)) }

func (c computed) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]int{"Cents": c.Cents, "Euros": c.Cents / 100})
}

// constant has methods so short that the compiler inlines them where they are promoted.
type (
	constant       struct{}
	embedsConstant struct {
		constant
		Cents int
	}
)

func (constant) MarshalText() ([]byte, error) { return nil, nil }
func (*constant) UnmarshalText([]byte) error  { return nil }

// streamed has the methods of encoding/json/v2, which encoding/json calls too.
type streamed struct{ cents int }

func (s streamed) MarshalJSONTo(e *jsontext.Encoder) error { return jsonv2.MarshalEncode(e, s.cents) }

func (s *streamed) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	return jsonv2.UnmarshalDecode(d, &s.cents)
}

// Each of these declares a method, but JSON prefers another that is promoted.
type (
	embedsNumber struct {
		json.Number
		Currency string
	}
	embedsAddress struct {
		netip.Addr
		Port int
	}
)

func (embedsNumber) MarshalJSON() ([]byte, error)  { return []byte("1"), nil }
func (*embedsNumber) UnmarshalJSON([]byte) error   { return nil }
func (embedsAddress) MarshalText() ([]byte, error) { return nil, nil }
func (*embedsAddress) UnmarshalText([]byte) error  { return nil }

// catchAll keeps the members that it has no field for.
type catchAll struct {
	Base base           `json:",embed"`
	Rest map[string]int `json:",embed"`
	Note string
}

// linked encodes itself with the help of a field that is not stored.
type linked struct {
	ID    int
	Owner *base `json:"-"`
}

func (l linked) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]int{"ID": l.ID, "OwnerID": l.Owner.ID})
}

func TestUnmarshal_ToleratesPanicInMarshalJSON(t *testing.T) {
	data, err := strictjson.Marshal(linked{1, &base{2}})
	require.NoError(t, err)
	var decoded linked
	require.NoError(t, strictjson.Unmarshal(data, &decoded))
	assert.Equal(t, linked{ID: 1}, decoded)
}

func TestCheck_NamesLostField(t *testing.T) {
	for _, c := range []struct {
		value    any
		expected string
	}{
		{unexported{}, "field cents"},
		{map[string][]*unexported{}, "field cents"},
		{struct{ unexported }{}, "field cents"},
		{embedsTime{}, "field Cents"},
		{&embedsTime{}, "field Cents"},
		{struct{ embedsTime }{}, "field Cents"},
		{ownMarshalOnly{}, "field Cents"},
		{struct{ *big.Int }{}, "nil pointer"},
		{embedsConstant{}, "field Cents"},
		{&embedsConstant{}, "field Cents"},
		{struct {
			base
			ID string
		}{}, "field ID"},
		{embedsNumber{}, "field Currency"},
		{embedsAddress{}, "field Port"},
		{struct {
			Base base `json:",embed"`
			ID   string
		}{}, "field ID"},
		{struct {
			Open catchAll       `json:",embed"`
			More map[string]int `json:",embed"`
		}{}, "field More"},
		{struct {
			At time.Time `json:"at,format:unix"`
		}{}, "format option"},
		{struct{ Total big.Int }{}, "field Total"},
		{&map[string]big.Int{}, "pointer receiver"},
		{struct{ Price writeOnly }{}, "field cents"},
		{&grpc_binarylog_v1.GrpcLogEntry{}, "idemgrpc.Codec"},
	} {
		assert.ErrorContains(t, strictjson.Check(reflect.TypeOf(c.value)), c.expected, "%T", c.value)
	}
}

func requireRoundTrip[T any](t *testing.T, value T) {
	t.Helper()
	require.NoError(t, strictjson.Check(reflect.TypeFor[T]()))
	data, err := strictjson.Marshal(value)
	require.NoError(t, err)
	var decoded T
	require.NoError(t, strictjson.Unmarshal(data, &decoded))
	assert.Equal(t, value, decoded)
	// White space defeats the shortcut for unchanged bytes, so this compares with the type.
	require.NoError(t, strictjson.Unmarshal(append(data, ' '), new(T)))
}

func TestMarshal_RoundTripsOrdinaryTypes(t *testing.T) {
	at := time.Date(2026, 1, 2, 3, 4, 5, 6, time.UTC)
	type order struct {
		gorm.Model
		Note   sql.NullString
		Paid   sql.Null[int]
		Total  *big.Int
		From   netip.Addr
		Raw    json.RawMessage
		Extra  map[string]any
		Err    error
		secret string `json:"-"`
		noCopy struct{}
	}
	requireRoundTrip(t, order{
		Model: gorm.Model{ID: 1, CreatedAt: at}, Note: sql.NullString{String: "\ufffd", Valid: true}, Total: big.NewInt(7),
		Raw: json.RawMessage(`{"a":null}`), Extra: map[string]any{"n": json.Number("18446744073709551615"), "l": []any{nil}},
		secret: "", noCopy: struct{}{},
	})
	requireRoundTrip(t, &struct{ Total big.Int }{*big.NewInt(7)})
	requireRoundTrip(t, struct{ time.Time }{at})
	requireRoundTrip(t, ownMethods[int]{at, 5})
	requireRoundTrip(t, computed{250})
	requireRoundTrip(t, streamed{250})
	requireRoundTrip(t, catchAll{base{1}, map[string]int{"a": 2}, "n"})
	requireRoundTrip(t, tree{[]tree{{}}})
	requireRoundTrip(t, struct{}{})
	requireRoundTrip(t, [2][]byte{{1}, nil})
	requireRoundTrip(t, "null")
	requireRoundTrip[any](t, nil)
	requireRoundTrip[*base](t, nil)
	requireRoundTrip(t, &timestamppb.Timestamp{Seconds: 5})
	requireRoundTrip(t, &errdetails.ErrorInfo{Reason: "r", Metadata: map[string]string{"a": "b"}})
	require.NoError(t, strictjson.Check(reflect.TypeFor[*structpb.Struct]()))
	require.NoError(t, strictjson.Check(reflect.TypeFor[struct{ C chan func() }]()))
}

func TestMarshal_RejectsLossyValueWithoutQuotingIt(t *testing.T) {
	for _, c := range []struct {
		value    any
		expected string
	}{
		{map[string]any{"4242": unexported{4242}}, "field cents"},
		{[]any{embedsTime{}}, "field Cents"},
		{unexported{4242}, "field cents"},
		{struct{ Name string }{"4242\xff"}, "field Name"},
		{map[string]int{"4242\xff": 1}, "UTF-8"},
		{failing("4242"), "failing"},
		{json.Number("4242x"), "json.Number"},
		{math.NaN(), "NaN"},
		{make(chan int), "chan int"},
	} {
		_, err := strictjson.Marshal(c.value)
		require.ErrorContains(t, err, c.expected)
		assert.NotContains(t, err.Error(), "4242")
	}
}

func TestUnmarshal_RejectsChangedType(t *testing.T) {
	type line struct{ Cents int }
	type receipt struct {
		ID    int
		Lines map[string][]*line
		Note  string `json:"note,omitempty"`
		Fee   int    `json:"fee,omitzero,string"`
	}
	for _, c := range []struct {
		stored   string
		target   any
		expected string // It is empty if the result decodes.
	}{
		{`{"Number":4242,"Lines":null}`, new(receipt), "field ID"},
		{`{"ID":1,"Lines":{"a":[{"Amount":4242}]}}`, new(receipt), "field Cents"},
		{`{"ID":1,"Lines":null,"memo":"4242"}`, new(receipt), "field Note"},
		{`{"ID":1,"Lines":null,"note":"n","cost":"4242"}`, new(receipt), "field Fee"},
		{`{"4242":true}`, new(errdetails.ErrorInfo), "another type"},
		{`{"At":"2026-01-02T03:04:05Z","Amount":4242}`, new(ownMethods[int]), "renamed"},
		{`{"ID":null}`, new(receipt), "field ID"},
		{`null`, new(receipt), "null"},
		{`null`, new(string), "null"},
		{`null`, new(time.Time), "null"},
		{`[1,null]`, new([]int), "null"},
		{`[1,2,4242]`, new([2]int), "3 elements"},
		{`[4242]`, new([2]int), "1 elements"},
		{`{"Number":4242,"Note":""}`, new(catchAll), "field ID"},
		{`[{"At":"2026-01-02T03:04:05Z","Amount":4242}]`, new([]ownMethods[int]), "renamed"},
		{`{"ID":4242.5}`, new(receipt), "field ID"},
		{`{"ID":1,"Lines":{"4242":[{"Cents":"x"}]}}`, new(receipt), "field Lines"},
		{`[{"Children":[{"Children":4242}]}]`, new([]tree), "field Children.Children"},
		{`{"4242":"x"}`, new(map[string]int), "does not fit int"},
		{`{"4242":"x"}`, new(catchAll), "does not fit int"},
		{`{"Gone":2,"ID":1,"Note":""}`, new(catchAll), ""},
		{`"4242"`, new(time.Time), "not valid"},
		{`1 4242`, new(any), "not valid JSON"},
		{`{"ID":1}`, new(receipt), ""},
		{`{"id":1,"Lines":{"a":[{}]}}`, new(receipt), ""},
		{`{"ID":1,"Lines":{"a":[{"Cents":1,"Tax":2}]},"Paid":true,"Gone":null}`, new(receipt), ""},
		{`{"At":"2026-01-02T03:04:05Z"}`, new(ownMethods[int]), ""},
	} {
		err := strictjson.Unmarshal([]byte(c.stored), c.target)
		if c.expected == "" {
			assert.NoError(t, err, c.stored)
		} else if assert.ErrorContains(t, err, c.expected, c.stored) {
			assert.NotContains(t, err.Error(), "4242")
		}
	}
}
