package integration

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/proxy"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/repository"
)

var remote = append([]string{"redis"}, testdb.Servers...)

// proxied returns a repository behind a proxy, and a store that goes straight to the server.
func proxied(t *testing.T, p testdb.Place) (*proxy.Proxy, repository.Repository, *idempotency.Store) {
	direct, _ := p.Store(t, idempotency.Options{})
	via, err := proxy.Start(p.URL)
	require.NoError(t, err)
	t.Cleanup(via.Stop)
	p.URL = via.URL
	return via, p.Repository(t, p.Connect(t), nil), direct
}

// cutOnce cuts the connections once the server has done what cond looks for.
func cutOnce(t *testing.T, via *proxy.Proxy, cond func() bool) {
	assert.Eventually(t, cond, time.Minute, 2*time.Millisecond)
	via.Toxics.ResetToxics(context.Background()) // This closes the connections whose data was dropped.
}

func TestAWinnerWhoseReplyWasLostIsToldSo(t *testing.T) {
	t.Parallel()
	testdb.Each(t, remote, func(t *testing.T, p testdb.Place) {
		via, repo, direct := proxied(t, p)
		s := testdb.Wrap(t, repo, idempotency.Options{})
		for _, key := range numbered("warm", 5) { // After these, a write takes one round trip.
			require.True(t, reserve(t, s, key))
		}
		require.NoError(t, via.Swallow(proxy.Replies))
		began := time.Now()
		// A driver that checks an idle connection first never gets to send the write.
		go cutOnce(t, via, func() bool {
			found, _ := direct.Exists(t.Context(), "k")
			return found || time.Since(began) > 2*time.Second
		})
		assert.True(t, reserve(t, s, "k"))
		assert.False(t, reserve(t, direct, "k"))
	})
}

func TestACallerLeavesAStalledServerAndBurnsNoKey(t *testing.T) {
	t.Parallel()
	testdb.Each(t, remote, func(t *testing.T, p testdb.Place) {
		via, repo, direct := proxied(t, p)
		s := testdb.Wrap(t, repo, idempotency.Options{})
		require.True(t, reserve(t, s, "warm"))
		require.NoError(t, via.Swallow(proxy.Replies))
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(200*time.Millisecond, cancel)
		_, err := s.TryReserve(ctx, "k")
		require.ErrorIs(t, err, context.Canceled)
		via.Toxics.ResetToxics(t.Context())
		require.EventuallyWithT(t, func(c *assert.CollectT) {
			counts, err := direct.Stats(t.Context())
			require.NoError(c, err)
			require.EqualValues(c, 1, counts[idempotency.StatusReleased])
		}, time.Minute, 10*time.Millisecond)
		assert.True(t, reserve(t, direct, "k"))
	})
}

func TestDoTxLeavesAServerThatStallsAfterTheWork(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.Servers, func(t *testing.T, p testdb.Place) {
		via, repo, direct := proxied(t, p)
		ctx, cancel := context.WithCancel(t.Context())
		_, err := idempotency.DoTx(ctx, testdb.Wrap(t, repo, idempotency.Options{}), idempotency.Request{Key: "k"},
			func(context.Context, *gorm.DB) (int, error) {
				cancel()
				return 1, via.Swallow(proxy.Requests)
			})
		require.ErrorIs(t, err, context.Canceled)
		via.Toxics.ResetToxics(t.Context())
		assert.True(t, reserve(t, direct, "k"))
	})
}

func TestDoTxFindsOutWhetherALostCommitHappened(t *testing.T) {
	t.Parallel()
	testdb.Each(t, proxy.SeesCommits, func(t *testing.T, p testdb.Place) {
		via, _, direct := proxied(t, p)
		relay, err := proxy.StartRelay(via.URL)
		require.NoError(t, err)
		defer relay.Stop()
		p.URL = relay.URL
		s, _ := p.Store(t, idempotency.Options{ManualPurge: true})
		for direction, committed := range map[string]bool{proxy.Requests: false, proxy.Replies: true} {
			relay.OnNextCommit(func() bool {
				assert.NoError(t, via.Swallow(direction))
				go cutOnce(t, via, func() bool {
					time.Sleep(50 * time.Millisecond)
					found, _ := direct.Exists(t.Context(), direction)
					return found == committed
				})
				return false
			})
			got, err := idempotency.DoTx(t.Context(), s, idempotency.Request{Key: direction}, func(context.Context, *gorm.DB) (int, error) {
				time.Sleep(100 * time.Millisecond) // Meanwhile the store restores the connection of its last write.
				return 1, nil
			})
			if !committed {
				require.ErrorContains(t, err, "nothing was committed")
			}
			assert.Equal(t, committed, got.Stored, err)
			assert.Equal(t, committed, exists(t, direct, direction))
		}
	})
}
