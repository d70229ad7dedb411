package idemhttp_test

import (
	"encoding/json"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/idemhttp"
)

func parseRequestID(_ *http.Request, body []byte) (string, error) {
	var request struct {
		ID string `json:"request_id"`
	}
	err := json.Unmarshal(body, &request)
	return request.ID, err
}

func TestOptionsKey_ReadsKeyFromBody(t *testing.T) {
	for _, inTx := range []bool{false, true} {
		r := newRig(t, &idemhttp.Options{Key: parseRequestID, Transaction: inTx}, echo)
		send := func(body string, headers ...string) response { return r.do(r.request("POST /", body, headers...)) }
		assert.JSONEq(t, `{"request_id":"a"}`, send(`{"request_id":"a"}`).body)
		assert.True(t, send(`{"request_id":"a"}`, "Idempotency-Key: ignored").replayed())
		assert.False(t, send(`{"request_id":"b"}`).replayed())
		send(`{"request_id":"a","cents":1}`).is(t, 422, idemhttp.TypeMismatch)
		send(`{"request_id":" "}`).is(t, 400, idemhttp.TypeInvalidKey)
		send(`{"request_id":`).is(t, 400, idemhttp.TypeInvalidKey)
		send(`{"request_id":"a"}`, "User").is(t, 401, idemhttp.TypeNoScope)
		assert.EqualValues(t, 2, r.runs.Load())

		for range 2 {
			assert.Equal(t, `{}`, send(`{}`, "User").body, "a request with no key needs no scope, and keeps its body")
		}
		assert.EqualValues(t, 4, r.runs.Load())
	}
}

func TestOptionsKey_CanParseForm(t *testing.T) {
	const asForm = "Content-Type: application/x-www-form-urlencoded"
	r := newRig(t, &idemhttp.Options{Required: true, Key: func(r *http.Request, _ []byte) (string, error) {
		return r.FormValue("request_id"), nil
	}}, echo)
	assert.Equal(t, "request_id=a", r.do(r.request("POST /", "request_id=a", asForm)).body)
	assert.True(t, r.do(r.request("POST /", "request_id=a", asForm)).replayed())
	r.do(r.request("POST /", "cents=1", asForm)).is(t, 400, idemhttp.TypeMissingKey)
}

func TestOptionsKey_ExcludesHeader(t *testing.T) {
	_, store := openStore(t)
	_, err := idemhttp.New(store, idemhttp.SingleTenant, &idemhttp.Options{Key: parseRequestID, Header: "Request-Id"})
	require.ErrorContains(t, err, "Options.Key and Options.Header")
}
