package main

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestResolve_CompletesOrFailsAwaitedStep(t *testing.T) {
	store := openStore(t, nil)
	flow := idempotency.NewFlow("checkout", func(ctx context.Context, _ int) (string, error) {
		return idempotency.Await[string](ctx, "confirm", 72*time.Hour)
	})
	for _, key := range []string{"paid", "cancelled"} {
		_, err := flow.Do(t.Context(), store, key, 5)
		require.ErrorIs(t, err, idempotency.ErrWaiting)
	}
	record, err := store.Scope("checkout").Get(t.Context(), "paid")
	require.NoError(t, err)
	assert.Regexp(t, `waiting .* `+record.Flow.Deadline.Format(time.RFC3339)+` +checkout +paid .* confirm`, runCommand(t, 0, "list"))
	assert.Regexp(t, `waiting +2`, runCommand(t, 0, "stats"))

	resolve := func(code int, args ...string) string {
		return runCommand(t, code, append([]string{"resolve", "--scope", "checkout"}, args...)...)
	}
	assert.Contains(t, resolve(1, "paid", "--complete-step", "confirm"), "needs --result")
	assert.Contains(t, resolve(1, "paid", "--fail-step", "confirm", "--result", "1"), "needs --error")
	assert.Contains(t, resolve(1, "paid", "--complete-step", "mistyped", "--result", `"receipt"`), "confirm")
	assert.Contains(t, resolve(1, "paid", "--complete-step", "confirm", "--result", "7"), "string")
	resolve(0, "paid", "--complete-step", "confirm", "--result", `"receipt"`)
	resolve(0, "cancelled", "--fail-step", "confirm", "--error", "cancelled by support")

	got, err := flow.Do(t.Context(), store, "paid", 5)
	require.NoError(t, err)
	assert.Equal(t, "receipt", got.Value)
	_, err = flow.Do(t.Context(), store, "cancelled", 5)
	require.ErrorContains(t, err, "cancelled by support")
}
