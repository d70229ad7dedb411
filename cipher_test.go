package idempotency_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestAESGCM_RejectsInvalidKey(t *testing.T) {
	_, err := idempotency.AESGCM()
	require.ErrorContains(t, err, "at least one key")
	_, err = idempotency.AESGCM(make([]byte, 32), []byte("secret"))
	require.ErrorContains(t, err, "key 2 has 6 bytes")
	require.NotContains(t, err.Error(), "secret")
}
