package idemhttp_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/repository/memrepo"
)

func TestKeys(t *testing.T) {
	r := newRig(t, nil, echo)
	for _, header := range []string{
		"Idempotency-Key: ", `Idempotency-Key: ""`, `Idempotency-Key: " "`, `Idempotency-Key: "open`, `Idempotency-Key: "a", "b"`,
		"Idempotency-Key: a, b", "+Idempotency-Key: k", "Idempotency-Key: \xff", "Idempotency-Key: " + strings.Repeat("k", 501),
	} {
		r.post(header).is(t, 400, idemhttp.TypeInvalidKey)
	}
	assert.Zero(t, r.runs.Load())
	assert.False(t, r.post(`Idempotency-Key: a"b`).replayed())
	assert.True(t, r.post(`Idempotency-Key: "a\"b"`).replayed())
	assert.False(t, r.post(`Idempotency-Key: A"b`).replayed())
}

func TestWhatPassesThrough(t *testing.T) {
	r := newRig(t, nil, echo)
	for range 2 {
		assert.False(t, r.post("Idempotency-Key", "User").replayed())
		assert.False(t, r.do(r.request("PUT /", "")).replayed())
	}
	r.do(r.request("PATCH /", ""))
	assert.True(t, r.do(r.request("PATCH /", "")).replayed())

	r = newRig(t, &idemhttp.Options{Header: "x-request-id", Methods: []string{"PUT"}, Required: true}, echo)
	assert.Equal(t, 201, r.post().status)
	r.do(r.request("PUT /", "")).is(t, 400, idemhttp.TypeMissingKey)
	r.do(r.request("PUT /", "", "X-Request-Id: 1"))
	assert.True(t, r.do(r.request("PUT /", "", "X-Request-Id: 1")).replayed())
}

func TestNoUserGetsAnothersResponse(t *testing.T) {
	r := newRig(t, nil, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Header.Get("User")) })
	assert.Equal(t, "ann", r.post().body)
	assert.Equal(t, "Ann", r.post("User: Ann").body)
	for _, header := range []string{"User", "User: broken", "User: " + strings.Repeat("u", 256)} {
		r.post(header).is(t, 401, idemhttp.TypeNoScope)
	}
	assert.EqualValues(t, 2, r.runs.Load())
}

func TestARetryMatchesHoweverItIsSerialised(t *testing.T) {
	const asJSON, asForm = "application/json", "application/x-www-form-urlencoded"
	multipart := func(boundary string, parts ...string) [3]string {
		var b strings.Builder
		for _, part := range parts {
			name, content, _ := strings.Cut(part, "|")
			fmt.Fprintf(&b, "--%s\r\nContent-Disposition: form-data; name=%s\r\n\r\n%s\r\n", boundary, name, content)
		}
		return [3]string{"POST /", "multipart/form-data; boundary=" + boundary, b.String() + "--" + boundary + "--\r\n"}
	}
	cut := multipart("x", "a|1", "f; filename=a.txt|2")
	cut[2] = strings.TrimSuffix(cut[2], "--x--\r\n")
	groups := [][][3]string{
		{{"POST /", asJSON, `{"a":1,"b":[1,2]}`}, {"POST /", "application/vnd.x+json; charset=utf-8", `{ "b": [1,2], "a": 1.0 }`}, {"POST /", asForm, `{"b":[1,2],"a":1}`}},
		{{"POST /", asJSON, `{"a":1,"b":[2,1]}`}},
		{{"PATCH /", asJSON, `{"a":1,"b":[1,2]}`}},
		{{"POST /", asJSON, `9007199254740992`}},
		{{"POST /", asJSON, `9007199254740993`}},
		{{"POST /", asJSON, `{"a":`}},
		{{"POST /", asJSON, `{"a": `}},
		{{"POST /", asForm, `"a+b"`}},
		{{"POST /", asForm, `"a b"`}},
		{{"POST /", asForm, "a=x+y&b=2"}, {"POST /", asForm, "b=2&a=x%20y"}},
		{{"POST /", asForm, "a=1&a=2"}},
		{{"POST /", asForm, "a=2&a=1"}},
		{{"POST /", "text/plain", "a=1&b=2"}},
		{{"POST /", "text/plain", "b=2&a=1"}},
		{{"POST /a/b?x=1&y=2"}, {"POST /%61/b?y=2&x=%31"}},
		{{"POST /a%2Fb?x=1&y=2"}},
		{{"POST /a/b?x=1"}},
		{{"POST /a/b?x=1&%zz"}},
		{{"POST /a/b/"}},
		{multipart("x", "a|1", "f; filename=a.txt|2"), multipart("other", "f; filename=a.txt|2", "a|1")},
		{multipart("x", "a|1", "f; filename=b.txt|2")},
		{multipart("x", "a|1", "f; filename=a.txt|3")},
		{cut},
	}
	r := newRig(t, nil, echo)
	for i, group := range groups {
		send := func(c [3]string) response {
			return r.do(r.request(c[0], c[2], "Content-Type: "+c[1], fmt.Sprint("Idempotency-Key: ", i)))
		}
		require.Equal(t, group[0][2], send(group[0]).body, "the handler gets the body as it was sent")
		for j, others := range groups {
			for _, other := range others {
				if got := send(other); i == j {
					assert.True(t, got.replayed(), "%q", other)
				} else {
					require.Equal(t, 422, got.status, "%q and %q", group[0], other)
				}
			}
		}
	}
}

// Stored records hold a hash of this, so it must never change.
func TestThePayloadIsPinned(t *testing.T) {
	r := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/v1/pay?b=2&a=1", nil)
	r.URL.Path = "/pay" // This is what http.StripPrefix leaves.
	got, err := idemhttp.Payload(r, []byte("p"))
	require.NoError(t, err)
	assert.Equal(t, fmt.Sprintf("%x", "\x04POST\x03\x00\x02v1\x03pay\x07a=1&b=2")+"226a193ae269296d44f3efd3d66fead575a9ed15e14320b088c7c3d3cb2b9d8d", fmt.Sprintf("%x", got))
}

func TestTheRuleAndTheProblemsCanBeReplaced(t *testing.T) {
	r := newRig(t, &idemhttp.Options{
		Payload: func(r *http.Request, _ []byte) (any, error) { return r.URL.Path, nil },
		Problem: func(w http.ResponseWriter, _ *http.Request, p idemhttp.Problem) {
			assert.ErrorIs(t, p.Err, idempotency.ErrMismatch)
			w.WriteHeader(http.StatusTeapot)
		},
	}, echo)
	r.do(r.request("POST /", "first"))
	assert.Equal(t, "first", r.do(r.request("POST /", "second")).body)
	assert.Equal(t, http.StatusTeapot, r.do(r.request("POST /other", "")).status)
}

func TestALargeBodyIsRefusedBeforeAnythingIsReserved(t *testing.T) {
	r := newRig(t, &idemhttp.Options{MaxBody: 4}, echo)
	r.do(r.request("POST /", "12345")).is(t, 413, idemhttp.TypeTooLarge)
	chunked := r.request("POST /", "")
	chunked.Body, chunked.ContentLength = io.NopCloser(strings.NewReader("12345")), -1
	r.do(chunked).is(t, 413, idemhttp.TypeTooLarge)
	assert.Equal(t, "1234", r.do(r.request("POST /", "1234")).body)
}

func TestAStoreThatIsDownRunsNothing(t *testing.T) {
	r := newRig(t, nil, echo)
	r.closeDB()
	r.post().is(t, 503, idemhttp.TypeUnavailable)
	assert.Zero(t, r.runs.Load())
}

func TestNewRefusesWhatCannotWork(t *testing.T) {
	s, err := idempotency.New(memrepo.New(nil), nil)
	require.NoError(t, err)
	_, err = idemhttp.New(s, nil, nil)
	require.ErrorContains(t, err, "scope")
	for want, o := range map[string]idemhttp.Options{"SQL": {Transaction: true}, "MaxBody": {MaxBody: -1}, "TTL": {TTL: -1}, "header": {Header: "a b"}} {
		_, err = idemhttp.New(s, idemhttp.SingleTenant, &o)
		require.ErrorContains(t, err, want)
	}
}
