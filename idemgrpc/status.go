package idemgrpc

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/middleware"
)

var errRequest = errors.New("the request cannot be compared with a retry")

// errorDomain is the domain of the ErrorInfo that tells the interceptor's own statuses
// from a handler's.
const errorDomain = "idempotency"

// pushbackKey is the trailer that gRPC's retry policy reads. Its value is the delay in
// milliseconds, or is negative to forbid a retry.
const pushbackKey = "grpc-retry-pushback-ms"

// retryDelay is how long a client should wait after Aborted or Unavailable.
const retryDelay = time.Second

// statusOf returns the interceptor's own status for err, and sets its pushback trailer.
func statusOf(ctx context.Context, err error) error {
	const check = ": check what it did before you send it under a new key"
	answer := func(code codes.Code, reason, message string) error {
		details, pushback := []protoadapt.MessageV1{&errdetails.ErrorInfo{Domain: errorDomain, Reason: reason}}, int64(-1)
		if code == codes.Aborted || code == codes.Unavailable {
			details, pushback = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(retryDelay)}), retryDelay.Milliseconds()
		}
		// This fails only if ctx has no stream, or the client has disconnected.
		_ = grpc.SetTrailer(ctx, metadata.Pairs(pushbackKey, strconv.FormatInt(pushback, 10)))
		s, _ := status.New(code, message).WithDetails(details...) // These details always encode.
		return s.Err()
	}
	switch {
	case errors.Is(err, middleware.ErrScope):
		return answer(codes.Unauthenticated, "NO_SCOPE", "the client is not identified")
	case errors.Is(err, errRequest):
		return answer(codes.InvalidArgument, "INVALID_REQUEST", err.Error())
	case errors.Is(err, idempotency.ErrInvalidPayload):
		slog.ErrorContext(ctx, "idemgrpc: the result of Options.Payload cannot be hashed", "error", err)
		return answer(codes.InvalidArgument, "INVALID_REQUEST", errRequest.Error())
	case errors.Is(err, idempotency.ErrInvalidKey):
		return answer(codes.InvalidArgument, "INVALID_KEY", err.Error())
	case errors.Is(err, idempotency.ErrMismatch):
		return answer(codes.InvalidArgument, "MISMATCH", "the idempotency key was used for a different request. "+middleware.MismatchAdvice)
	case errors.Is(err, idempotency.ErrInProgress):
		return answer(codes.Aborted, "IN_PROGRESS", "the request is still being processed: retry with the same key")
	case errors.Is(err, idempotency.ErrAbandoned):
		return answer(codes.FailedPrecondition, "ABANDONED", "the request was interrupted, and may have taken effect"+check)
	case errors.Is(err, idempotency.ErrNoResult):
		return answer(codes.AlreadyExists, "NO_RESULT", "the request was processed, and its reply was not kept"+check)
	case errors.Is(err, idempotency.ErrResultTooLarge):
		return answer(codes.Internal, "NOT_STORABLE", "the reply is too large to store, so the request had no effect")
	case errors.Is(err, middleware.ErrNestedTransaction), errors.Is(err, idempotency.ErrOutsideTx):
		return answer(codes.Internal, "MISCONFIGURED", err.Error())
	case ctx.Err() != nil:
		return status.FromContextError(ctx.Err()).Err()
	}
	slog.ErrorContext(ctx, "idemgrpc: the idempotency store failed", "error", err)
	return answer(codes.Unavailable, "UNAVAILABLE", "the idempotency store is unavailable: retry with the same key")
}
