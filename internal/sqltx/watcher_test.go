package sqltx

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestWatcher_ExpiresAfterGracePeriodOrTimeout(t *testing.T) {
	for _, test := range []struct {
		name                 string
		gracePeriod, timeout time.Duration
		// newGracePeriod, unless it is 0, is set one second after the parent is cancelled.
		newGracePeriod, expectedExpiry time.Duration
		expectedCause                  error
	}{
		{name: "no grace period", expectedExpiry: time.Minute, expectedCause: context.Canceled},
		{name: "grace period", gracePeriod: 30 * time.Second, expectedExpiry: 90 * time.Second, expectedCause: context.Canceled},
		{
			name: "new grace period", gracePeriod: 2 * time.Second, newGracePeriod: 5 * time.Second,
			expectedExpiry: 66 * time.Second, expectedCause: context.Canceled,
		},
		{name: "timeout", gracePeriod: time.Hour, timeout: time.Second, expectedExpiry: time.Second, expectedCause: context.DeadlineExceeded},
	} {
		t.Run(test.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				parent, cancel := context.WithCancel(t.Context())
				defer time.AfterFunc(time.Minute, cancel).Stop()
				start, expiry := time.Now(), make(chan time.Duration, 1)
				var w watcher
				w.start(parent, test.gracePeriod, test.timeout, func() { expiry <- time.Since(start) })
				defer w.stop()
				if test.newGracePeriod != 0 {
					time.AfterFunc(61*time.Second, func() { w.setGracePeriod(test.newGracePeriod) })
				}
				assert.Equal(t, test.expectedExpiry, <-expiry)
				assert.Equal(t, test.expectedCause, context.Cause(w.ctx))
			})
		})
	}
}

func TestWatcher_DoesNotExpireAfterStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		parent, cancel := context.WithCancel(t.Context())
		var w watcher
		w.start(parent, time.Second, time.Minute, func() { t.Error("onExpiry was called") })
		cancel()
		synctest.Wait()
		w.stop()
		time.Sleep(time.Hour)
	})
}
