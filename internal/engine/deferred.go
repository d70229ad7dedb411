package engine

import (
	"context"
	"sync"
)

// DeferCompletion makes the Do that ctx belongs to return as soon as fn does, and ignore
// what fn returned. The lease is renewed, and Drain waits, until complete is called. The caller
// must call it, from any goroutine, even after a panic. ok is false in any other context, and
// if the completion is already deferred.
func DeferCompletion(ctx context.Context) (complete func(Completion), ok bool) {
	call := CurrentCall(ctx)
	if call == nil || call.execution == nil {
		return nil, false
	}
	x := call.execution
	if x.request.Checkpoint.Resumable || x.finished.Load() || x.deferred.Swap(true) {
		return nil, false
	}
	x.watch(context.Background())
	remove := x.engine.background.add(0)
	var once sync.Once
	return func(c Completion) {
		once.Do(func() {
			defer remove()
			result := x.Finish(c)
			if x.OnDeferredFinish != nil {
				x.OnDeferredFinish(c, result)
			}
		})
	}, true
}

// Deferred reports whether fn has called DeferCompletion.
func (x *Execution) Deferred() bool { return x.deferred.Load() }
