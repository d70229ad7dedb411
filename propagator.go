package idempotency

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/idempotency/idempotency/internal/flow"
	"github.com/idempotency/idempotency/internal/sqltx"
)

// Propagator carries context values, such as a tenant, from a flow's first caller to each of its
// attempts. A flow's context has no other values, because Recover would not have them.
//
// The context that an Observer returns for a call is also used as a Propagator, if it is one.
type Propagator interface {
	// Inject adds what it needs from ctx to values, which is stored with the flow's input. The
	// strings must be valid UTF-8.
	Inject(ctx context.Context, values map[string]string)
	// Extract returns a context that derives from ctx and has the values that Inject read. values
	// lacks those strings if the flow began before the propagator was added.
	Extract(ctx context.Context, values map[string]string) context.Context
}

// listPropagators returns the propagators for the call for which observeCall returned callCtx.
func (s *Store) listPropagators(callCtx context.Context) []Propagator {
	if observer, ok := callCtx.(Propagator); ok && s.opts.Observer != nil {
		return append(slices.Clip(s.opts.Propagators), observer)
	}
	return s.opts.Propagators
}

// injectValues returns the strings that the propagators take from callCtx.
func (s *Store) injectValues(callCtx context.Context) (map[string]string, error) {
	values := map[string]string{}
	for _, propagator := range s.listPropagators(callCtx) {
		propagator.Inject(callCtx, values)
	}
	size := 0
	for name, value := range values {
		if !utf8.ValidString(name) || !utf8.ValidString(value) {
			return nil, fmt.Errorf("idempotency: the propagated value %.100q is not valid UTF-8", name)
		}
		size += len(name) + len(value)
	}
	if size > s.opts.MaxResult {
		return nil, fmt.Errorf("%w: the propagated values have %d bytes, and Options.MaxResult is %d", ErrResultTooLarge, size, s.opts.MaxResult)
	}
	return values, nil
}

// newFlowContext returns the context for a flow's function. It has the cancellation of run's
// context, and the values that the propagators restore from the journal. It rejects GORM writes,
// which a resumed flow would repeat.
func (s *Store) newFlowContext(callCtx context.Context, flowName string, run *flow.Run) context.Context {
	ctx := flow.WithoutValues(run.Context(), func(key any) {
		if keyType := reflect.TypeOf(key); !isOwnContextKey(keyType) {
			s.warnOnce(callCtx, keyType, "idempotency: a flow read a context value that only its caller has, and got nil: "+
				"if the flow needs it, add a Propagator to Options.Propagators", "flow", flowName, "key_type", fmt.Sprint(keyType))
		}
	})
	values := map[string]string{}
	maps.Copy(values, run.Journal().Values)
	for _, propagator := range s.listPropagators(callCtx) {
		ctx = propagator.Extract(ctx, values)
	}
	return context.WithValue(sqltx.ForbidWrites(ctx), currentFlowKey{}, &currentFlow{store: s, name: flowName, run: run})
}

// isOwnContextKey reports whether keyType belongs to this package or to an internal one.
func isOwnContextKey(keyType reflect.Type) bool {
	ownPath := reflect.TypeFor[Store]().PkgPath()
	return keyType != nil && (keyType.PkgPath() == ownPath || strings.HasPrefix(keyType.PkgPath(), ownPath+"/internal/"))
}
