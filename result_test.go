package idempotency_test

import (
	"context"
	"encoding/json"
	"encoding/xml"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
)

func TestDo_FirstCallerGetsReplayedValue(t *testing.T) {
	type receipt struct {
		ID     int64
		Extra  map[string]any
		Hidden int `json:"-"`
	}
	s := newStore(t, newSpy(), idempotency.Options{})
	expected := receipt{ID: 1<<63 - 1, Extra: map[string]any{"n": json.Number("18446744073709551615")}}
	for range 2 {
		got, err := doReturning(t, s, "k", receipt{1<<63 - 1, map[string]any{"n": uint64(1<<64 - 1)}, 5}, nil)
		require.NoError(t, err)
		assert.Equal(t, expected, got.Value)
	}
	_, err := doReturning(t, s, "k", 0, nil)
	require.ErrorContains(t, err, "does not decode")
	require.ErrorIs(t, err, idempotency.ErrNoResult)
}

type (
	shouted string
	inner   struct{ Name string }
)

func (s *shouted) UnmarshalText(text []byte) error {
	*s = shouted(strings.ReplaceAll(string(text), "a", "A"))
	return nil
}

// replaysAs requires the first call and its replay both to turn value into want.
func replaysAs[T any](t *testing.T, value, expected T) {
	s := newStore(t, newSpy(), idempotency.Options{})
	for range 2 {
		got, err := doReturning(t, s, "k", value, nil)
		require.NoError(t, err)
		assert.Equal(t, expected, got.Value)
	}
}

func TestDo_FirstCallerGetsMarshalerChanges(t *testing.T) {
	type whole struct {
		ID   uint64 `json:"id,string"`
		Paid bool   `json:"paid,omitempty"`
		To   inner
	}
	replaysAs(t, whole{1<<64 - 1, true, inner{"<é>\x00"}}, whole{1<<64 - 1, true, inner{"<é>\x00"}})
	replaysAs[shouted](t, "a", "A")
	replaysAs[json.Number](t, "", "0")
	type dropped struct {
		ID     int
		Secret string `json:"-"`
	}
	replaysAs(t, dropped{1, "s"}, dropped{ID: 1})
	type emptied struct {
		Lines []int `json:",omitempty"`
	}
	replaysAs(t, emptied{[]int{}}, emptied{})
}

type xmlCodec struct{}

func (xmlCodec) Marshal(v any) ([]byte, error)      { return xml.Marshal(v) }
func (xmlCodec) Unmarshal(data []byte, v any) error { return xml.Unmarshal(data, v) }

func TestDo_UsesCodecAndMaxResult(t *testing.T) {
	s := newStore(t, newSpy(), idempotency.Options{Codec: xmlCodec{}, MaxResult: len("<int>7</int>")})
	for _, value := range []int{7, 8} {
		got, err := doReturning(t, s, "fits", value, nil)
		require.NoError(t, err)
		assert.Equal(t, 7, got.Value)
	}
	r, err := s.Get(t.Context(), "fits")
	require.NoError(t, err)
	assert.Equal(t, "<int>7</int>", string(r.Result))
	got, err := doReturning(t, s, "over", 10, nil)
	require.NoError(t, err)
	assert.Equal(t, idempotency.Result[int]{Value: 10}, got)
}

func TestDo_RejectsLossyPayloadBeforeFn(t *testing.T) {
	s := newStore(t, newSpy(), idempotency.Options{})
	_, err := idempotency.Do[int](t.Context(), s, idempotency.Request{Key: "k", Payload: struct{ cents int }{1}}, nil)
	require.ErrorContains(t, err, "cents")
	found, err := s.Exists(t.Context(), "k")
	require.NoError(t, err)
	assert.False(t, found)
}

func TestDo_RejectsLossyResultTypeBeforeFn(t *testing.T) {
	type hidden struct{ cents int64 }
	type dated struct {
		time.Time
		Cents int64
	}
	s := newStore(t, newSpy(), idempotency.Options{})
	_, err := doReturning(t, s, "k", hidden{500}, nil)
	require.ErrorContains(t, err, "cents")
	_, err = doReturning(t, s, "k", dated{time.Now(), 500}, nil)
	require.ErrorContains(t, err, "time.Time")
	assert.Empty(t, getStatus(t, s, "k"))

	// Where only the value shows the loss, the first caller keeps its value.
	for i, value := range []any{hidden{500}, "a\xff"} {
		got, err := doReturning(t, s, fmt.Sprint(i), value, nil)
		require.NoError(t, err)
		assert.Equal(t, idempotency.Result[any]{Value: value}, got)
		_, err = doReturning(t, s, fmt.Sprint(i), value, nil)
		require.ErrorIs(t, err, idempotency.ErrNoResult)
	}
}

func TestDo_ReplayIntoAnotherTypeFails(t *testing.T) {
	s := newStore(t, newSpy(), idempotency.Options{})
	_, err := doReturning(t, s, "k", struct{ ID, Cents int }{1, 500}, nil)
	require.NoError(t, err)

	_, err = doReturning(t, s, "k", struct{ ID, Amount int }{}, nil)
	require.ErrorIs(t, err, idempotency.ErrNoResult)
	require.ErrorContains(t, err, "Amount")
	added, err := doReturning(t, s, "k", struct{ ID, Cents, Fee int }{}, nil)
	require.NoError(t, err)
	assert.Equal(t, 500, added.Value.Cents)
	removed, err := doReturning(t, s, "k", struct{ Cents int }{}, nil)
	require.NoError(t, err)
	assert.Equal(t, 500, removed.Value.Cents)
}

func TestErrMismatch_WarnsOfFirstRequest(t *testing.T) {
	s := newStore(t, newSpy(), idempotency.Options{})
	_, err := doReturning(t, s, "k", 1, nil)
	require.NoError(t, err)
	_, err = idempotency.Do[int](t.Context(), s, idempotency.Request{Key: "k", Payload: 1}, nil)
	require.ErrorIs(t, err, idempotency.ErrMismatch)
	assert.Regexp(t, "may have taken effect.*field was added.*zone.*compressed", err.Error())
}

func TestDo_LeavesRecordOfLaterFormat(t *testing.T) {
	for _, state := range []model.State{model.Running, model.Done} {
		repo := newSpy()
		later := &model.Record{
			ID: model.NewID([]string{"s"}, "k"), Key: "k", Scope: "s", State: state, Owner: model.Token{1}, Attempt: 1,
			Result: []byte("1"), Version: model.Version + 1, LeaseUntil: -1e6, ExpiresAt: model.Never,
		}
		_, err := repo.Put(t.Context(), []*model.Record{later})
		require.NoError(t, err)
		s := newStore(t, repo, idempotency.Options{}).Scope("s")

		_, run := idempotency.Do(t.Context(), s, idempotency.Request{Key: "k", Rerun: true}, func(context.Context) (int, error) { return 2, nil })
		for _, err := range []error{run, s.Free(t.Context(), "k"), s.MarkDone(t.Context(), "k", nil)} {
			require.ErrorContains(t, err, fmt.Sprint("format ", model.Version+1))
		}
		_, err = s.Redact(t.Context())
		require.ErrorContains(t, err, "1 of the scope's keys")
		stored, err := repo.Get(t.Context(), []model.ID{later.ID})
		require.NoError(t, err)
		assert.True(t, stored[0].Is(later))
		assert.Equal(t, later.Result, stored[0].Result)
	}
}

// Downstream services hold these keys, so they must never change.
func TestDeriveKey_IsPinned(t *testing.T) {
	got, err := idempotency.Do(t.Context(), newStore(t, newSpy(), idempotency.Options{}), idempotency.Request{Key: "k", Payload: []byte("p")},
		func(ctx context.Context) ([]string, error) {
			return []string{idempotency.DeriveKey(ctx, "charge"), idempotency.DeriveKey(ctx, "mail")}, nil
		})
	require.NoError(t, err)
	assert.Equal(t, []string{"670f4d514dac74dfa756671aa4c8e2cd", "0f25bbd9b79c3ef7377754e8baf2faf4"}, got.Value)
}

// framework is like gin's context: it has string keys, and none of the request's values.
type framework struct {
	context.Context
	keys map[string]context.Context
}

func (f framework) Value(key any) any {
	if name, _ := key.(string); f.keys[name] != nil {
		return f.keys[name]
	}
	return nil
}

func TestDeriveKey_IsNeverEmpty(t *testing.T) {
	assert.Panics(t, func() { idempotency.DeriveKey(t.Context(), "charge") })
	assert.Zero(t, idempotency.Attempt(t.Context()))
	_, err := idempotency.Do(t.Context(), newStore(t, newSpy(), idempotency.Options{}), idempotency.Request{Key: "k"}, func(ctx context.Context) (int, error) {
		assert.Panics(t, func() { idempotency.DeriveKey(framework{Context: ctx}, "charge") })
		holding := framework{ctx, map[string]context.Context{idempotency.ContextKey: ctx}}
		assert.Equal(t, idempotency.DeriveKey(ctx, "charge"), idempotency.DeriveKey(holding, "charge"))
		assert.Equal(t, 1, idempotency.Attempt(holding))
		return 0, nil
	})
	require.NoError(t, err)
}

// rejectingCodec rejects every result type.
type rejectingCodec struct{ idempotency.Codec }

func (rejectingCodec) Check(reflect.Type) error { return errors.New("unsupported type") }

func TestDo_RawBypassesCodecCheck(t *testing.T) {
	s := newStore(t, newSpy(), idempotency.Options{Codec: rejectingCodec{}})
	got, err := doReturning(t, s, "raw", idempotency.Raw("bytes"), nil)
	require.NoError(t, err)
	assert.True(t, got.Stored)
	_, err = doReturning(t, s, "int", 7, nil)
	require.ErrorContains(t, err, "unsupported type")
}
