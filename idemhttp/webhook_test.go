package idemhttp_test

import (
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

func TestNewWebhook_RejectsInvalidConfiguration(t *testing.T) {
	_, store := openStore(t)
	_, err := idemhttp.NewWebhook(store, idemhttp.SingleTenant, nil, nil)
	require.ErrorContains(t, err, "eventID")
	_, err = idemhttp.NewWebhook(store, nil, parseRequestID, nil)
	require.ErrorContains(t, err, "scope")
	_, err = idemhttp.NewWebhook(store, idemhttp.SingleTenant, parseRequestID, &idemhttp.Options{Header: "Webhook-Id"})
	require.ErrorContains(t, err, "Options.Header")

	inMemory, err := idempotency.New(memrepo.New(nil), nil)
	require.NoError(t, err)
	_, err = idemhttp.NewWebhook(inMemory, idemhttp.SingleTenant, parseRequestID, nil)
	require.ErrorContains(t, err, "SQL")
}

func TestNewWebhook_SharedScopeDoesNotAcknowledgeUnhandledEvent(t *testing.T) {
	_, store := openStore(t)
	once, err := idemhttp.NewWebhook(store, idemhttp.SingleTenant, parseRequestID, nil)
	require.NoError(t, err)
	deliver := func(target string) int {
		w := httptest.NewRecorder()
		once(http.HandlerFunc(echo)).ServeHTTP(w, httptest.NewRequestWithContext(t.Context(), http.MethodPost, target, strings.NewReader(`{"request_id":"1"}`)))
		return w.Code
	}
	assert.Equal(t, []int{201, 201, 422}, []int{deliver("/billing"), deliver("/billing?attempt=2"), deliver("/shipping")})
}
