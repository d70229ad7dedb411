package engine

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"github.com/idempotency/idempotency/model"
)

// Providers hold the keys that this file derives, so the derivations must never change.

// DeriveKey returns the key for the downstream call named step, of the call that holds r.
func DeriveKey(r *model.Record, step string) string {
	sum := sha256.Sum256(bytes.Join([][]byte{r.ID[:], r.PayloadHash, []byte(step)}, nil))
	return hex.EncodeToString(sum[:16])
}

// NextOutboundKey returns the key for a request to target from the fn that ctx belongs to. It
// depends on the number of earlier requests to target in this attempt, so a rerun repeats its
// keys and two equal requests get different ones. ok is false outside any fn.
func NextOutboundKey(ctx context.Context, target string) (key string, ok bool) {
	c := CurrentCall(ctx)
	if c == nil {
		return "", false
	}
	c.outboundMu.Lock()
	defer c.outboundMu.Unlock()
	if c.outboundCounts == nil {
		c.outboundCounts = map[string]uint64{}
	}
	count := c.outboundCounts[target]
	c.outboundCounts[target]++
	return DeriveKey(c.Record, fmt.Sprintf("\x00outbound %q %d %s", c.keySeed, count, target)), true
}

// WithKeySeed returns the context for a part of fn that may be repeated or skipped by itself,
// such as a step. NextOutboundKey counts anew in it, and its keys also depend on seed. ctx
// must belong to a call.
func WithKeySeed(ctx context.Context, seed string) context.Context {
	part := &Call{Record: CurrentCall(ctx).Record, keySeed: seed}
	return part.enter(ctx)
}
