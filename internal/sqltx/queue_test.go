package sqltx

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestQueue_GrantsSlotsInOrderUpToCurrentPoolSize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q queue
		release, err := q.acquire(t.Context(), 1)
		require.NoError(t, err)
		order := make(chan int, 20)
		for i := range cap(order) {
			go func() {
				release, err := q.acquire(t.Context(), 1)
				assert.NoError(t, err)
				order <- i
				release()
			}()
			synctest.Wait()
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = q.acquire(ctx, 1)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.Empty(t, order)

		release()
		for i := range cap(order) {
			assert.Equal(t, i, <-order)
		}
		for _, size := range []int{1, 2, 0} { // Each would wait under the size before it.
			_, err = q.acquire(t.Context(), size)
			require.NoError(t, err)
		}
	})
}

func TestQueue_ReservesSlotAfterRejectedNestedCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q queue
		_, _ = q.acquire(t.Context(), 2)
		release, _ := q.acquire(t.Context(), 2)
		acquiredAt := make(chan time.Time, 1)
		go func() {
			_, _ = q.acquire(t.Context(), 2)
			acquiredAt <- time.Now()
		}()
		synctest.Wait()
		_, ok := q.acquireNested(2, false, false)
		require.False(t, ok)

		release()
		first, ok := q.acquireNested(2, false, false)
		require.True(t, ok, "the waiting transaction must not take the slot")
		second, ok := q.acquireNested(2, true, false)
		require.True(t, ok, "nested calls share it")
		_, ok = q.acquireNested(2, false, true)
		require.False(t, ok, "the nested transaction itself is using it")

		time.Sleep(time.Minute)
		require.Empty(t, acquiredAt)
		first()
		second()
		releasedAt := time.Now()
		assert.Equal(t, reservationPeriod, (<-acquiredAt).Sub(releasedAt))
	})
}
