// Package idemgrpc is a unary server interceptor. The first call with a key runs
// the handler, and a retry gets the same reply.
package idemgrpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/middleware"
	"github.com/idempotency/idempotency/internal/response"
)

// Options configure the interceptor. Nil means all defaults.
type Options struct {
	// Metadata is the metadata entry that holds the key. The default is idempotency-key.
	Metadata string
	// Key returns a key that is not in the metadata, such as a request_id field of request,
	// or "" if the call has none. An error gets InvalidArgument. Key excludes Metadata. The
	// default is to read Metadata.
	Key func(ctx context.Context, request proto.Message) (string, error)
	// Methods are the full names, such as /pkg.Service/Method, that the interceptor
	// guards. The default is every unary method.
	Methods []string
	// Required refuses a call with no key. The default is to pass it through.
	Required bool
	// Payload returns what a retry must repeat, as idempotency.Request.Payload. An
	// error refuses the call. The default is the function Payload.
	Payload func(method string, request proto.Message) (any, error)
	// Transaction runs the handler in a transaction, which it gets from Tx. Its rows
	// commit with the stored reply. The default is no transaction.
	Transaction bool
	// Rerun lets a retry run an abandoned call again. The default is to refuse it.
	Rerun bool
	// TTL is how long a reply is kept. The default is the store's.
	TTL time.Duration
	// Wait is how long a retry waits for the reply of a call that is still running,
	// before it gets Aborted. The default is 10 seconds, or the store's Wait if that is
	// longer. A negative value means no wait. In transaction mode a retry always waits
	// for the first call's transaction to end.
	Wait time.Duration
	// Timeout is how long a handler may run before its context ends. Neither the
	// client's deadline nor its cancellation ends that context. The default is 5
	// minutes. A negative value means no limit.
	Timeout time.Duration
}

// SingleTenant is the scope function of a service that has only one client.
func SingleTenant(context.Context) (string, error) { return middleware.SingleScope, nil }

// Tx returns the handler's transaction in transaction mode, with or without a key.
// It returns nil otherwise, and for a method that the interceptor does not guard.
func Tx(ctx context.Context) *gorm.DB { return middleware.Tx(ctx) }

// Disposition is what becomes of a key after its handler. In transaction mode Free
// and Abandon both roll back and let a retry run.
type Disposition = middleware.Disposition

const (
	// Store keeps the reply for retries. It is the default for OK, InvalidArgument,
	// NotFound, AlreadyExists, FailedPrecondition and OutOfRange.
	Store = middleware.Store
	// Free lets a retry run the handler. It is the default for Unauthenticated,
	// PermissionDenied and Unimplemented, and for Unavailable, Aborted and
	// ResourceExhausted if the status has a RetryInfo.
	Free = middleware.Free
	// Abandon refuses retries, because nobody knows whether the call took effect. It is
	// the default for any other error, and for a status of this package that the
	// handler passes on.
	Abandon = middleware.Abandon
)

// Settle lets a handler override the disposition that its status would have.
func Settle(ctx context.Context, d Disposition) { middleware.Settle(ctx, d) }

// interceptor holds the options, with their defaults filled in.
type interceptor struct {
	Options
	config middleware.Config
	scope  func(context.Context) (string, error)
	// hasDefaultPayload means that Options.Payload was nil.
	hasDefaultPayload bool
	gateway           gatewayCheck
}

// New returns the interceptor.
//
// The scope function names the client, such as the authenticated user. No client can
// use another's keys or see another's replies. A call whose scope is empty or fails
// gets Unauthenticated.
//
// A replay runs nothing that is chained after the interceptor, so authentication and
// authorisation belong before it.
func New(s *idempotency.Store, scope func(context.Context) (string, error), o *Options) (grpc.UnaryServerInterceptor, error) {
	in := &interceptor{scope: scope}
	if o != nil {
		in.Options = *o
	}
	var err error
	in.config, err = middleware.Config{
		Store: s, Transaction: in.Transaction, Rerun: in.Rerun, TTL: in.TTL, Wait: in.Wait, Timeout: in.Timeout,
	}.WithDefaults(scope != nil)
	if err != nil {
		return nil, fmt.Errorf("idemgrpc: %w", err)
	}
	if in.Key != nil && in.Metadata != "" {
		return nil, errors.New("idemgrpc: Options.Key and Options.Metadata must not both be set")
	}
	for _, method := range in.Methods {
		if !strings.HasPrefix(method, "/") {
			return nil, fmt.Errorf("idemgrpc: %q is not a full method name, such as /pkg.Service/Method", method)
		}
	}
	in.Metadata, in.Methods = cmp.Or(in.Metadata, "idempotency-key"), slices.Clone(in.Methods)
	if in.Payload == nil {
		in.Payload, in.hasDefaultPayload = Payload, true
	}
	return in.intercept, nil
}

func (in *interceptor) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if len(in.Methods) > 0 && !slices.Contains(in.Methods, info.FullMethod) {
		return handler(middleware.PassThrough(ctx), request)
	}
	key, err := in.readKey(ctx, info.FullMethod, request)
	if err == nil && key == "" && !in.Transaction {
		return handler(middleware.PassThrough(ctx), request)
	}
	config, call := in.config, middleware.Request{Key: key, Kind: response.KindGRPC, Label: response.GRPCLabelPrefix + info.FullMethod}
	if values := metadata.ValueFromIncomingContext(ctx, "traceparent"); len(values) > 0 {
		call.Traceparent = values[0]
	}
	if err == nil && key != "" {
		config, err = in.admit(ctx, &call, info.FullMethod, request)
	}
	if err != nil {
		middleware.NotRun(ctx, call.Label)
		return nil, statusOf(ctx, err)
	}

	var (
		rec     *recorder
		reply   any
		failure error
	)
	stored, err := config.Run(ctx, call, func(handlerCtx context.Context) middleware.Outcome {
		rec = &recorder{ServerTransportStream: grpc.ServerTransportStreamFromContext(ctx), client: ctx}
		if rec.ServerTransportStream != nil {
			handlerCtx = grpc.NewContextWithServerTransportStream(handlerCtx, rec)
		}
		reply, failure = handler(handlerCtx, request)
		return rec.outcome(reply, failure)
	})
	switch {
	case err != nil:
		if rec == nil {
			middleware.NotRun(ctx, call.Label)
		}
		return nil, statusOf(ctx, err)
	case stored != nil:
		return replay(ctx, stored)
	}
	return reply, failure
}

// readKey returns the call's valid key, or "" if it has none and needs none.
func (in *interceptor) readKey(ctx context.Context, method string, request any) (string, error) {
	if in.Key != nil {
		return in.callKeyFunc(ctx, request)
	}
	keys := metadata.ValueFromIncomingContext(ctx, in.Metadata)
	if len(keys) == 0 {
		in.gateway.observeMissingKey(ctx, method, in.Metadata)
	}
	switch {
	case len(keys) == 1:
		return keys[0], idempotency.CheckKey(keys[0])
	case len(keys) > 1 || in.Required:
		return "", fmt.Errorf("%w: the metadata must hold one %s, and has %d", idempotency.ErrInvalidKey, in.Metadata, len(keys))
	}
	return "", nil
}

// callKeyFunc is readKey for Options.Key.
func (in *interceptor) callKeyFunc(ctx context.Context, request any) (string, error) {
	message, err := toMessage(request)
	if err != nil {
		return "", err
	}
	key, err := in.Key(ctx, message)
	switch {
	case err != nil:
		return "", fmt.Errorf("%w: %w", idempotency.ErrInvalidKey, err)
	case key != "":
		return key, idempotency.CheckKey(key)
	case in.Required:
		return "", fmt.Errorf("%w: the request has none, and one is required", idempotency.ErrInvalidKey)
	}
	return "", nil
}

// admit sets the payload of a call that has a key, and returns the config of its scope.
func (in *interceptor) admit(ctx context.Context, call *middleware.Request, method string, request any) (middleware.Config, error) {
	config, err := in.config.Scoped(in.scope(ctx))
	if err != nil {
		return config, err
	}
	message, err := toMessage(request)
	if err != nil {
		return config, err
	}
	if call.Payload, err = in.Payload(method, message); err != nil {
		return config, errors.Join(errRequest, err)
	}
	if in.hasDefaultPayload {
		call.LegacyPayload = func() ([]byte, error) { return marshalCall(method, message) }
	}
	return config, nil
}

func toMessage(request any) (proto.Message, error) {
	message, ok := request.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%w: a %T is not a protobuf message", errRequest, request)
	}
	return message, nil
}
