// Package middleware is what idemhttp and idemgrpc share. It runs one request's
// handler through Do or DoTx, and stores or replays the reply.
package middleware

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/response"
)

// SingleScope is the scope of a service that has one client.
const SingleScope = "default"

const (
	defaultWait    = 10 * time.Second
	defaultTimeout = 5 * time.Minute
)

// MismatchAdvice tells a client what to do when its key was used for another request.
// It must not simply advise a new key, since the client may have meant this as a retry.
const MismatchAdvice = "The first request with this key may have taken effect, so check that before you use a new key. " +
	"A retry can differ by accident: it has a field that a newer client added, writes a time in another zone, or was compressed again."

var (
	// ErrScope means that the request has no usable scope.
	ErrScope = errors.New("the request has no valid scope")
	// ErrNestedTransaction means that an outer middleware holds the key without a
	// transaction, so the handler's rows could not commit together with it.
	ErrNestedTransaction = errors.New("transaction mode is mounted inside another idempotency middleware: keep one")
)

// Config holds the options that the adapters share. A negative Wait or Timeout
// means none.
type Config struct {
	Store       *idempotency.Store
	Transaction bool
	Rerun       bool
	TTL         time.Duration
	Wait        time.Duration
	Timeout     time.Duration
}

// WithDefaults returns c with its defaults filled in. It refuses a configuration
// under which every request would fail.
func (c Config) WithDefaults(hasScope bool) (Config, error) {
	switch {
	case c.Store == nil:
		return c, errors.New("the store is nil")
	case !hasScope:
		return c, errors.New("a scope function is required, so that no client gets another's response: use SingleTenant if there is only one")
	case c.TTL < 0:
		return c, fmt.Errorf("the TTL is negative: %v", c.TTL)
	case c.Transaction && !c.Store.Transactional():
		return c, errors.New("transaction mode needs a store on a SQL database")
	}
	c.Wait = cmp.Or(c.Wait, max(defaultWait, c.Store.Wait()))
	c.Timeout = cmp.Or(c.Timeout, defaultTimeout)
	return c, nil
}

// Scoped returns c within a scope. Its arguments are the results of the user's
// scope function.
func (c Config) Scoped(scope string, err error) (Config, error) {
	if err = cmp.Or(err, idempotency.CheckKey(scope)); err != nil {
		return c, fmt.Errorf("%w: %w", ErrScope, err)
	}
	c.Store = c.Store.Scope(scope)
	return c, nil
}

// Request describes one incoming request.
type Request struct {
	// Key is empty for a request with no key in transaction mode, whose handler
	// still needs a transaction.
	Key     string
	Payload any
	// LegacyPayload returns the payload that earlier releases computed for the request. It
	// is tried after a mismatch, so that their records still replay, and rerun with the
	// same derived keys. It may be nil, and if it is not, Payload is a []byte.
	LegacyPayload func() ([]byte, error)
	// Kind is response.KindHTTP or response.KindGRPC.
	Kind string
	// Label names the route or the method for whoever finds the key abandoned.
	Label string
	// Traceparent is the W3C Trace Context header, if the request has one.
	Traceparent string
}

// Outcome is how a handler ended.
type Outcome struct {
	// Reply is nil if the handler's reply cannot be replayed.
	Reply       *response.Stored
	Disposition Disposition
	// Failure is nil for a success. Otherwise it names the status, and is what an
	// abandoned key keeps as its cause, so it must not quote the reply's body.
	Failure error
	// Err is set if the handler's reply must not be sent. The client gets Err.
	Err error
	// Deferred, if it is not nil, is called on its own goroutine to wait for the real outcome,
	// while the key stays held. It is ignored in transaction mode, and inside an outer
	// middleware that holds the key.
	Deferred func(context.Context) Outcome
}

// Run calls handle unless the request's key was used before. It returns a reply to
// replay, or an error to report, or neither if the handler's own reply is to be sent.
func (c Config) Run(parent context.Context, r Request, handle func(context.Context) Outcome) (*response.Stored, error) {
	if outer := callFrom(parent); outer.covers(r) {
		if c.Transaction && outer.tx == nil {
			return nil, ErrNestedTransaction
		}
		return nil, handle(parent).Err
	}
	request := idempotency.Request{Key: r.Key, Payload: r.Payload, Rerun: c.Rerun, TTL: c.TTL, Wait: c.Wait, Label: r.Label}
	if r.Key == "" {
		request.Key, request.TTL = rand.Text(), time.Minute
	}

	// The caller's cancellation and deadline count only until the handler starts. After
	// that they would turn healthy work into an abandoned key, so only Timeout ends it.
	ctx, cancel := withTimeout(withTraceID(context.WithoutCancel(parent), r.Traceparent), c.totalTimeout())
	defer cancel()
	ctx = engine.WithResultKind(ctx, r.Kind)
	detach := context.AfterFunc(parent, cancel)
	defer detach()

	var outcome *Outcome
	work := func(ctx context.Context, tx *gorm.DB) (idempotency.Raw, error) {
		if !detach() {
			return nil, idempotency.Retryable(parent.Err())
		}
		o := c.runHandler(ctx, &call{key: r.Key, label: r.Label, tx: tx}, cancel, handle)
		outcome = &o
		return o.result(c.Transaction)
	}
	result, err := c.do(ctx, request, work)
	if errors.Is(err, idempotency.ErrMismatch) && outcome == nil && r.LegacyPayload != nil {
		legacy, legacyErr := r.LegacyPayload()
		if legacyErr == nil && !bytes.Equal(legacy, r.Payload.([]byte)) {
			request.Payload = legacy
			result, err = c.do(ctx, request, work)
		}
	}

	if final, ok := errors.AsType[*idempotency.FinalError](err); ok {
		result.Value, err = final.Detail, nil
	}
	switch {
	case result.Replayed:
		stored, err := response.Decode(result.Value)
		if err != nil {
			return nil, fmt.Errorf("%w: %w", idempotency.ErrNoResult, err)
		}
		return stored, nil
	case errors.Is(err, idempotency.ErrInvalidKey): // The adapter has checked the key, so the scope is at fault.
		return nil, fmt.Errorf("%w: %w", ErrScope, err)
	case outcome != nil && (!c.Transaction || !outcome.stores()):
		// Only a reply that describes a commit depends on the store's success.
		return nil, outcome.Err
	}
	return nil, err
}

// do calls DoTx in transaction mode, and otherwise Do with a nil tx.
func (c Config) do(
	ctx context.Context, r idempotency.Request, fn func(context.Context, *gorm.DB) (idempotency.Raw, error),
) (idempotency.Result[idempotency.Raw], error) {
	if c.Transaction {
		// A handler cannot run twice, because it has consumed its request and written its response.
		return idempotency.DoTx(engine.WithoutTxRetries(ctx), c.Store, r, fn)
	}
	return idempotency.Do(ctx, c.Store, r, func(ctx context.Context) (idempotency.Raw, error) { return fn(ctx, nil) })
}

// runHandler calls handle under Timeout. It calls onTimeout when that has passed, so
// that the store ends the key even if the handler ignores its context.
func (c Config) runHandler(ctx context.Context, current *call, onTimeout func(), handle func(context.Context) Outcome) Outcome {
	ctx, cancel := withTimeout(context.WithValue(ctx, callKey{}, current), c.Timeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			onTimeout()
		}
	})
	defer stop()
	if current.tx != nil {
		current.tx = current.tx.WithContext(ctx)
	}

	o := handle(ctx)
	if o.Deferred != nil {
		c.deferCompletion(ctx, current, o.Deferred)
	}
	o.Disposition = current.resolveDisposition(o.Disposition)
	if current.key == "" {
		o.Reply = nil // Nobody can ask for it again.
	}
	if o.Failure != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		o.Failure = fmt.Errorf("%w, after its Timeout of %v", o.Failure, c.Timeout)
	}
	return o
}

// totalTimeout limits the wait for a running duplicate and the handler together.
func (c Config) totalTimeout() time.Duration {
	if c.Timeout < 0 {
		return c.Timeout
	}
	return c.Timeout + max(c.Wait, defaultWait) // An overflow is negative, which means none.
}

func withTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout < 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, timeout)
}

// stores reports whether the key is to be stored as done.
func (o *Outcome) stores() bool {
	return o.Err == nil && o.Disposition != Free && o.Disposition != Abandon
}

var errSettled = errors.New("the handler called Settle")

// cause is the error with which a key that is not stored is freed or abandoned.
func (o *Outcome) cause() error { return cmp.Or(o.Failure, o.Err, errSettled) }

// result is what the work returns to Do or DoTx.
func (o *Outcome) result(inTx bool) (idempotency.Raw, error) {
	switch {
	case o.Disposition == Free:
		return nil, idempotency.Retryable(o.cause())
	case !o.stores():
		return nil, idempotency.Unknown(o.cause())
	case o.Failure != nil && inTx: // A final error is stored without the handler's rows.
		return nil, &idempotency.FinalError{Message: "the request was refused", Detail: o.Reply.Encode()}
	}
	return o.Reply.Encode(), nil
}
