package idemhttp_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/repository/memrepo"
)

func responseFor(t *testing.T, err error) response {
	w := httptest.NewRecorder()
	idemhttp.Error(w, httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", nil), err)
	assert.NotContains(t, w.Body.String(), "secret")
	return response{status: w.Code, header: w.Header(), body: w.Body.String()}
}

func TestKey(t *testing.T) {
	key := func(values ...string) (string, error) {
		return idemhttp.Key(&http.Request{Header: http.Header{"Idempotency-Key": values}})
	}
	got, err := key(`"a,b"`)
	require.NoError(t, err)
	assert.Equal(t, "a,b", got)

	_, err = key()
	require.ErrorIs(t, err, idempotency.ErrInvalidKey)
	responseFor(t, err).is(t, 400, idemhttp.TypeMissingKey)

	_, err = key(" ")
	require.ErrorIs(t, err, idempotency.ErrInvalidKey)
	invalid := responseFor(t, fmt.Errorf("secret: %w", err))
	invalid.is(t, 400, idemhttp.TypeInvalidKey)
	assert.Contains(t, invalid.body, "Idempotency-Key: the key is only white space")
}

func TestError_MapsSentinels(t *testing.T) {
	for _, c := range []struct {
		err         error
		status      int
		problemType string
	}{
		{idempotency.ErrConflict, 409, idemhttp.TypeNoResult},
		{idempotency.ErrInvalidPayload, 400, idemhttp.TypeInvalidBody},
		{idempotency.ErrOutsideTx, 500, idemhttp.TypeMisconfigured},
		{idempotency.ErrWaiting, 409, idemhttp.TypeInProgress},
		{idempotency.ErrNoResult, 409, idemhttp.TypeNoResult},
		{idempotency.ErrNotFound, 404, "urn:idempotency:not-found"},
	} {
		t.Run(c.err.Error(), func(t *testing.T) {
			responseFor(t, &idempotency.KeyError{Key: "secret", Err: c.err}).is(t, c.status, c.problemType)
		})
	}
}

func TestErrorAnswersWhatDoReturns(t *testing.T) {
	store, err := idempotency.New(memrepo.New(nil), nil)
	require.NoError(t, err)
	do := func(key string, payload int, failure error) response {
		_, err := idempotency.Do(t.Context(), store, idempotency.Request{Key: key, Payload: payload},
			func(context.Context) (int, error) { return 0, failure })
		return responseFor(t, err)
	}
	secret := errors.New("secret")
	for range 2 {
		do("secret final", 1, idempotency.Final(secret)).is(t, 422, idemhttp.TypeRejected)
	}
	do("secret final", 2, nil).is(t, 422, idemhttp.TypeMismatch)
	do("secret unknown", 1, idempotency.Unknown(secret)).is(t, 500, idemhttp.TypeFailed)
	do("secret unknown", 1, nil).is(t, 409, idemhttp.TypeAbandoned)
	do("secret\x00", 1, nil).is(t, 400, idemhttp.TypeInvalidKey)
	responseFor(t, fmt.Errorf("secret: %w", idempotency.ErrUnavailable)).is(t, 503, idemhttp.TypeUnavailable)
	for _, cause := range []error{secret, idempotency.Final(secret), idempotency.ErrUnavailable, &http.MaxBytesError{}} {
		responseFor(t, &idempotency.InterruptedError{Cause: cause}).is(t, 409, idemhttp.TypeInProgress)
		responseFor(t, errors.Join(cause, idempotency.ErrInProgress)).is(t, 409, idemhttp.TypeInProgress)
	}
}
