package idemhttp_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/idemhttp"
)

func TestTransaction_StalledUploadHoldsNoConnection(t *testing.T) {
	db, store := openStore(t)
	pool, err := db.DB()
	require.NoError(t, err)
	once, err := idemhttp.New(store, idemhttp.SingleTenant, &idemhttp.Options{Transaction: true})
	require.NoError(t, err)

	body, upload := io.Pipe()
	w, done := httptest.NewRecorder(), make(chan struct{})
	go func() {
		defer close(done)
		once(http.HandlerFunc(echo)).ServeHTTP(w, httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", body))
	}()
	fmt.Fprint(upload, "first part") // This returns once the server has read it.
	assert.Zero(t, pool.Stats().InUse)
	fmt.Fprint(upload, ", second part")
	require.NoError(t, upload.Close())
	<-done
	assert.Equal(t, "first part, second part", w.Body.String())
}

func TestTransaction_MaxBodyAppliesWithoutKey(t *testing.T) {
	r := newRig(t, &idemhttp.Options{Transaction: true, MaxBody: 4}, echo)
	r.do(r.request("POST /", "12345", "Idempotency-Key")).is(t, 413, idemhttp.TypeTooLarge)
	r.do(chunked(r.request("POST /", "12345", "Idempotency-Key"))).is(t, 413, idemhttp.TypeTooLarge)
	assert.Zero(t, r.runs.Load())
	assert.Equal(t, "1234", r.do(r.request("POST /", "1234", "Idempotency-Key")).body)
}

func TestTransaction_ConsumedBodyIsAcceptedWithoutKey(t *testing.T) {
	r := newRig(t, &idemhttp.Options{Transaction: true}, echo, before(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.ReadAll(r.Body)
		r.Body.Close()
	}))
	assert.Equal(t, 201, r.do(r.request("POST /", "body", "Idempotency-Key")).status)
}
