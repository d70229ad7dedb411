package idemhttp_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/idemhttp"
)

func TestEncodeResponse_ResolvesAbandonedKey(t *testing.T) {
	r := newRig(t, nil, obey)
	r.post("Status: 502")
	require.Error(t, r.store.Scope("ann").MarkDone(t.Context(), "k", []byte(`{"id":1}`)), "JSON is not an HTTP response")
	result, err := idemhttp.EncodeResponse(idemhttp.Response{Status: 201, Header: http.Header{"location": {"/1"}}, Body: []byte(`{"id":1}`)})
	require.NoError(t, err)
	require.NoError(t, r.store.Scope("ann").MarkDone(t.Context(), "k", result))

	retry := r.post()
	assert.True(t, retry.replayed())
	assert.Equal(t, []any{201, `{"id":1}`, "/1", "application/json"},
		[]any{retry.status, retry.body, retry.header.Get("Location"), retry.header.Get("Content-Type")})
}

func TestEncodeResponse_RejectsInvalidResponse(t *testing.T) {
	for _, c := range []struct {
		expected string
		response idemhttp.Response
	}{
		{"got 0", idemhttp.Response{}},
		{"got 600", idemhttp.Response{Status: 600}},
		{"no body", idemhttp.Response{Status: 204, Body: []byte("x")}},
		{"invalid name", idemhttp.Response{Status: 200, Header: http.Header{"A B": {"1"}}}},
		{"invalid name or value", idemhttp.Response{Status: 200, Header: http.Header{"Link": {"a\r\nb"}}}},
		{"never replayed", idemhttp.Response{Status: 200, Header: http.Header{"set-cookie": {"a=1"}}}},
		{"has 1 bytes", idemhttp.Response{Status: 200, Header: http.Header{"Content-Length": {"2"}}, Body: []byte("x")}},
	} {
		_, err := idemhttp.EncodeResponse(c.response)
		assert.ErrorContains(t, err, c.expected)
	}
}

func TestDecodeResponse_ReturnsStoredResponse(t *testing.T) {
	r := newRig(t, nil, func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Link"] = []string{"a", "b"}
		echo(w, r)
	})
	r.do(r.request("POST /", "receipt"))
	record, err := r.store.Scope("ann").Get(t.Context(), "k")
	require.NoError(t, err)
	decoded, err := idemhttp.DecodeResponse(record.Result)
	require.NoError(t, err)
	assert.Equal(t, idemhttp.Response{Status: 201, Header: http.Header{"Link": {"a", "b"}}, Body: []byte("receipt")}, decoded)

	for _, other := range []string{"", `{"id":1}`, "\x01\x05\x00"} {
		_, err = idemhttp.DecodeResponse([]byte(other))
		assert.ErrorContains(t, err, "not an HTTP response")
	}
}
