package model_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/model"
)

// Stored rows are found by these, so they must never change.
func TestTheDigestIsPinned(t *testing.T) {
	assert.Equal(t, "344c2e6a5c557ed6f46051fd499091563e816a019266b95d95ba8c3a8b7d83cd", fmt.Sprintf("%x", [32]byte(model.NewID(nil, "aBc123"))))
	assert.Equal(t, "2e9cbb4c952d99f0bbe49f0f24edd657c601cc4053ba36461443010c2903b083", fmt.Sprintf("%x", [32]byte(model.NewID([]string{"tenant", "é"}, "k "))))
}
