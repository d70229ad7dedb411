package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestItPrintsWhatTheReadmeShows(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), nil, &out))
	assert.Equal(t, `one command sent 20 times at once: 1 run, 19 conflicts
key aBc123 accepted: true
key ABC123 accepted: true
key of 501 characters refused: idempotency: invalid key: the key is longer than 500 characters
`, out.String())
	readme, err := os.ReadFile("../../README.md")
	require.NoError(t, err)
	assert.Contains(t, string(readme), out.String())
}
