package engine

import (
	"context"
	"time"
)

// CancelAfter calls cancel once ctx has been cancelled for grace, unless stop is called first.
func CancelAfter(ctx context.Context, grace time.Duration, cancel func()) (stop func()) {
	if ctx.Done() == nil {
		return func() {}
	}
	stopped := make(chan struct{})
	unregister := context.AfterFunc(ctx, func() {
		select {
		case <-time.After(grace):
			cancel()
		case <-stopped:
		}
	})
	return func() {
		unregister()
		close(stopped)
	}
}
