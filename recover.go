package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/idempotency/idempotency/internal/flow"
	"github.com/idempotency/idempotency/model"
)

const defaultFlowConcurrency = 16

// Recoverable is a *Flow of any input and result types.
type Recoverable interface {
	newHandler(ctx context.Context, s *Store) (flow.Handler, error)
}

// Recover runs the given flows as they become due, in s's scope and those nested in it: those
// that were started or interrupted, and those whose Await has an outcome or has timed out. Any
// number of processes may call it at once. When ctx is cancelled, it gives the attempts in flight
// five seconds to finish, cancels them, and returns nil.
//
// Each flow has its own limit, FlowOptions.Concurrency. A run that fails is retried with
// exponential backoff. Failures and panics are logged as one line for each flow and minute.
func (s *Store) Recover(ctx context.Context, flows ...Recoverable) error {
	if len(flows) == 0 {
		return errors.New("idempotency: Recover needs the flows that it is to finish")
	}
	var handlers []flow.Handler
	for _, f := range flows {
		handler, err := f.newHandler(ctx, s)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(handlers, func(h flow.Handler) bool { return h.Name == handler.Name }) {
			return fmt.Errorf("idempotency: Recover was given two flows named %q", handler.Name)
		}
		handlers = append(handlers, handler)
	}
	flow.Recover(ctx, s.engine, &s.flows.recoverers, handlers)
	return nil
}

// newHandler returns the handler that recovers f in s's scope.
func (f *Flow[In, Out]) newHandler(ctx context.Context, s *Store) (flow.Handler, error) {
	return flow.Handler{
		Name:        f.name,
		Concurrency: cmp.Or(f.opts.Concurrency, defaultFlowConcurrency),
		TTL:         cmp.Or(f.opts.TTL, s.opts.TTL),
		Accepts: func(r *model.Record) bool {
			scopes, isInside := s.parseScopes(r)
			return isInside && len(scopes) > len(s.scopes) && scopes[len(scopes)-1] == f.name
		},
		Run: func(ctx context.Context, run *flow.Run) (result flow.Result) {
			ctx, call := s.observeCall(ctx, "Recover")
			var err error
			defer call.end(&err)
			_, result, err = f.runAttempt(ctx, call, run)
			return result
		},
		OnAbandoned: func(ctx context.Context, r *model.Record, j *flow.Journal) {
			_, call := s.observeCall(ctx, "Recover")
			call.outcome = OutcomeAbandoned
			call.reportFlow(f.name, r, j, 0)
			call.end(new(ErrAbandoned))
		},
	}, f.checkRunnable(ctx, s.Scope(f.name))
}

// wakeRecover tells this store's Recover that a flow is due, or will be when s's transaction commits.
func (s *Store) wakeRecover(flowName string) {
	wake := func() { s.flows.recoverers.Wake(flowName) }
	if !s.engine.AfterCommit(wake) {
		wake()
	}
}
