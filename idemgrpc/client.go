package idemgrpc

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/outbound"
)

// ClientOptions configure [NewClientInterceptor]. Nil means all defaults.
type ClientOptions struct {
	// Metadata is the metadata entry that holds the key. The default is idempotency-key.
	Metadata string
	// Methods are the full names, such as /pkg.Service/Method, that get a key and retries.
	// List those that the server guards. The default is every unary method.
	Methods []string
	// MaxElapsed is how long after the first failure a retry may start. The default is 1
	// minute. A negative value means no limit but the call's context.
	MaxElapsed time.Duration
	// MaxAttempts limits the attempts, including the first. The default is no limit.
	MaxAttempts int
}

// NewClientInterceptor returns an interceptor that retries a call with one idempotency key.
// Use it only for servers that honour the key: any other server executes each retry.
//
// A call with no key gets one. Inside fn, a step or a handler it is derived from the
// enclosing key, the connection's target, the method and the count of earlier calls with that
// target and method in this attempt, so a rerun repeats its keys. Elsewhere it is random.
//
// A call is retried with backoff after Unavailable, a reset stream, a DeadlineExceeded that
// is not the caller's own, and an Aborted or ResourceExhausted that states a retry delay, as
// IN_PROGRESS does. The interceptor obeys RetryInfo and the grpc-retry-pushback-ms trailer.
// When the next retry would exceed a limit or the context's deadline, the caller gets the
// last status. An earlier attempt may then have taken effect.
func NewClientInterceptor(o *ClientOptions) grpc.UnaryClientInterceptor {
	o = cmp.Or(o, &ClientOptions{})
	c := &clientInterceptor{
		keyName: strings.ToLower(cmp.Or(o.Metadata, "idempotency-key")),
		methods: slices.Clone(o.Methods),
		limits:  outbound.Limits{MaxElapsed: o.MaxElapsed, MaxAttempts: o.MaxAttempts},
	}
	return c.intercept
}

type clientInterceptor struct {
	keyName string
	methods []string
	limits  outbound.Limits
}

func (c *clientInterceptor) intercept(
	ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	isMethod := func(name string) bool { return strings.TrimPrefix(name, "/") == strings.TrimPrefix(method, "/") }
	if len(c.methods) > 0 && !slices.ContainsFunc(c.methods, isMethod) {
		return invoke(ctx, method, request, reply, conn, options...)
	}
	ctx = c.withKey(ctx, conn, method)
	var header, trailer metadata.MD
	options = append(slices.Clip(options), grpc.Header(&header), grpc.Trailer(&trailer))
	var err error
	ctxErr := c.limits.Retry(ctx, func() outbound.Decision {
		err = invoke(ctx, method, request, reply, conn, options...)
		return classifyStatus(status.Convert(err), header, trailer)
	}, func() { header, trailer = nil, nil })
	if ctxErr != nil && ctx.Err() != nil {
		code := status.FromContextError(ctx.Err()).Code()
		if code != status.Code(err) {
			return status.Errorf(code, "%v after an attempt failed: %v", ctx.Err(), err)
		}
	}
	return err
}

// withKey returns ctx with a key in its outgoing metadata, unless it has one.
func (c *clientInterceptor) withKey(ctx context.Context, conn *grpc.ClientConn, method string) context.Context {
	outgoing, _ := metadata.FromOutgoingContext(ctx)
	if slices.ContainsFunc(outgoing[c.keyName], func(key string) bool { return key != "" }) {
		return ctx
	}
	target := method
	if conn != nil {
		target += " " + conn.Target()
	}
	outgoing = metadata.Join(outgoing) // It allocates a map if outgoing is nil.
	outgoing.Set(c.keyName, outbound.NewKey(ctx, target))
	return metadata.NewOutgoingContext(ctx, outgoing)
}

// classifyStatus decides whether the call that ended with s, header and trailer is retried.
func classifyStatus(s *status.Status, header, trailer metadata.MD) outbound.Decision {
	if len(header["idempotent-replayed"]) > 0 { // Every retry would get the same replay.
		return outbound.Decision{}
	}
	var delay time.Duration
	hasDelay := false
	for _, detail := range s.Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			delay, hasDelay = info.GetRetryDelay().AsDuration(), true
		}
	}
	if pushback := trailer[pushbackKey]; len(pushback) > 0 {
		// By gRFC A6, a negative, malformed or repeated value forbids a retry.
		delay, hasDelay = outbound.ParseDelay(strings.Join(pushback, ","), time.Millisecond)
		if !hasDelay {
			return outbound.Decision{}
		}
	}
	decision := outbound.Decision{MinDelay: delay}
	switch s.Code() {
	case codes.Unavailable, codes.DeadlineExceeded:
		decision.ShouldRetry = true
	case codes.Aborted, codes.ResourceExhausted:
		// Without a delay these are a handler's conflict or a message that is too large.
		decision.ShouldRetry = hasDelay
	case codes.Internal:
		// grpc-go gives this transport error no type of its own.
		decision.ShouldRetry = strings.HasPrefix(s.Message(), "stream terminated by RST_STREAM")
	default:
	}
	return decision
}
