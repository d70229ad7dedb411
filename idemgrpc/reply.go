package idemgrpc

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/middleware"
	"github.com/idempotency/idempotency/internal/response"
)

// recorder notes the metadata that a handler sets.
type recorder struct {
	grpc.ServerTransportStream
	client context.Context // It ends when the client has gone.
	mu     sync.Mutex
	fields []response.Field
}

func (r *recorder) SetHeader(md metadata.MD) error {
	return r.note(response.Add, md, r.ServerTransportStream.SetHeader(md))
}

func (r *recorder) SendHeader(md metadata.MD) error {
	return r.note(response.Add, md, r.ServerTransportStream.SendHeader(md))
}

func (r *recorder) SetTrailer(md metadata.MD) error {
	return r.note(response.Trailer, md, r.ServerTransportStream.SetTrailer(md))
}

// note keeps md for replays, and returns err, the stream's answer to it. If the client
// has gone it hides err, so that the handler does not fail work that a retry will replay.
func (r *recorder) note(kind response.FieldKind, md metadata.MD, err error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fields = appendFields(r.fields, kind, md)
	if r.client.Err() != nil {
		return nil
	}
	return err
}

// outcome says what becomes of the key, given what the handler returned.
func (r *recorder) outcome(reply any, failure error) middleware.Outcome {
	s := status.Convert(failure)
	o := middleware.Outcome{Disposition: Store}
	if failure != nil {
		o = outcomeOfFailure(s)
	}
	// A reply that cannot be encoded leaves the key done, with nothing to replay.
	if body, err := encodeBody(reply, s); err == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		o.Reply = &response.Stored{Code: int(s.Code()), Fields: r.fields, Body: body}
	}
	return o
}

// outcomeOfFailure returns the default disposition of a status. It leaves the status's
// message out of the Failure, since that may hold a customer's data.
func outcomeOfFailure(s *status.Status) middleware.Outcome {
	o := middleware.Outcome{Disposition: Abandon, Failure: fmt.Errorf("the handler returned %v", s.Code())}
	hasRetryInfo := false
	for _, detail := range s.Details() {
		switch detail := detail.(type) {
		case *errdetails.RetryInfo:
			hasRetryInfo = true
		case *errdetails.ErrorInfo:
			if detail.GetDomain() == errorDomain {
				// It describes another service's key, and says nothing of what the handler did before.
				o.Failure = fmt.Errorf("%w, passing on an idempotency status from a call of its own", o.Failure)
				return o
			}
		}
	}
	switch s.Code() {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.OutOfRange:
		o.Disposition = Store
	case codes.Unauthenticated, codes.PermissionDenied, codes.Unimplemented:
		o.Disposition = Free
	case codes.Unavailable, codes.Aborted, codes.ResourceExhausted:
		// A broken connection or a size limit gives these codes after the work has acted.
		// Only RetryInfo shows that the call was turned away on purpose.
		if hasRetryInfo {
			o.Disposition = Free
		}
	default:
	}
	return o
}

// replay returns a stored reply or status, and sets its metadata.
func replay(ctx context.Context, stored *response.Stored) (reply any, failure error) {
	r, err := decodeStored(stored)
	if err != nil {
		return nil, statusOf(ctx, errors.Join(idempotency.ErrNoResult, err))
	}
	r.Header.Set("idempotent-replayed", "true")
	_, _ = grpc.SetHeader(ctx, r.Header), grpc.SetTrailer(ctx, r.Trailer) // These fail only if the client has disconnected.
	return r.Message, r.Status.Err()
}
