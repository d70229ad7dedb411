package idemgrpc

import (
	"context"
	"log/slog"
	"sync/atomic"

	"google.golang.org/grpc/metadata"
)

// gatewayCheck warns once if grpc-gateway seems to drop the Idempotency-Key header, as its
// default header matcher does.
type gatewayCheck struct{ warned atomic.Bool }

const gatewayWarning = "idemgrpc: a call from grpc-gateway has no idempotency key, so a retry would run its handler again. " +
	"The gateway drops the Idempotency-Key header unless runtime.WithIncomingHeaderMatcher forwards it. " +
	"If the method needs no key, omit it from Options.Methods"

// observeMissingKey is called for a guarded call whose metadata has no entry named keyName.
func (g *gatewayCheck) observeMissingKey(ctx context.Context, method, keyName string) {
	if !g.warned.Load() && isFromGateway(ctx) && !g.warned.Swap(true) {
		slog.WarnContext(ctx, gatewayWarning, "method", method, "metadata", keyName)
	}
}

// isFromGateway recognises the prefix that grpc-gateway adds to standard HTTP headers.
func isFromGateway(ctx context.Context) bool {
	return metadata.ValueFromIncomingContext(ctx, "grpcgateway-user-agent") != nil ||
		metadata.ValueFromIncomingContext(ctx, "grpcgateway-content-type") != nil
}
