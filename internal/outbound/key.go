// Package outbound is the client logic that idemhttp and idemgrpc share: it chooses the
// idempotency key of an outgoing request, and schedules the request's retries.
package outbound

import (
	"context"
	"crypto/rand"

	"github.com/idempotency/idempotency/internal/engine"
)

// NewKey returns the key for the next request to target. Inside fn, a step or a handler it is
// derived from the enclosing key, so a rerun repeats it. Elsewhere it is random.
func NewKey(ctx context.Context, target string) string {
	if key, ok := engine.NextOutboundKey(ctx, target); ok {
		return key
	}
	return rand.Text()
}
