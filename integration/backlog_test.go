package integration

import (
	"context"
	"iter"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// readCounter counts a repository's reads, and makes each full scan as slow as on a large table.
type readCounter struct {
	repository.Transactor
	fullScanCount, getCount atomic.Int64
}

func (c *readCounter) Scan(ctx context.Context, filter repository.Filter) iter.Seq2[repository.Entry, error] {
	if filter == repository.Running {
		c.fullScanCount.Add(1)
		time.Sleep(25 * time.Millisecond)
	}
	return c.Transactor.Scan(ctx, filter)
}

func (c *readCounter) Get(ctx context.Context, ids []model.ID) ([]repository.Entry, error) {
	c.getCount.Add(1)
	return c.Transactor.Get(ctx, ids)
}

func TestBacklog_UsesIndexOnLargeTableAndRescansWithBackoff(t *testing.T) {
	t.Parallel()
	testdb.Each(t, []string{"postgres", "mysql"}, func(t *testing.T, p testdb.Place) {
		clock := idemtest.NewClock()
		repo := &readCounter{Transactor: p.Repository(t, p.Connect(t), clock.Now).(repository.Transactor)}
		newStore := func() *idempotency.Store { return testdb.Wrap(t, repo, idempotency.Options{ManualPurge: true}) }
		requireBacklog := func(expectedAbandoned, expectedFullScans int64) {
			t.Helper()
			backlog, err := newStore().Backlog(t.Context()) // Each call is like a new process.
			require.NoError(t, err)
			require.Equal(t, []int64{expectedAbandoned, expectedFullScans}, []int64{backlog.Abandoned, repo.fullScanCount.Swap(0)})
		}
		putUnqueued := func(key string, lease time.Duration) { // This is how earlier releases write a running record.
			r := redisRecord(key, model.Running, 1)
			r.LeaseUntil = lease.Microseconds()
			_, err := repo.Put(t.Context(), []*model.Record{r})
			require.NoError(t, err)
		}
		requireBacklog(0, 1)
		requireBacklog(0, 1) // A small table gets no marker.

		_, err := newStore().ReserveAll(t.Context(), numbered("done", 10_000))
		require.NoError(t, err)
		putUnqueued("leased", time.Second)
		requireBacklog(0, 1)
		clock.Advance(2 * time.Second)
		requireBacklog(1, 1)
		requireBacklog(1, 0)
		for _, interval := range []time.Duration{1, 1, 2, 4} {
			clock.Advance(interval*time.Minute - time.Second)
			requireBacklog(1, 0)
			clock.Advance(time.Second)
			requireBacklog(1, 1)
		}

		putUnqueued("from an instance that was not upgraded", -time.Second)
		clock.Advance(8 * time.Minute)
		requireBacklog(2, 1)
		clock.Advance(time.Minute)
		requireBacklog(2, 1) // The interval has been reset.

		putUnqueued("found by Stats", -time.Second)
		counts, err := newStore().Stats(t.Context())
		require.NoError(t, err)
		assert.EqualValues(t, 10_000, counts[idempotency.StatusDone], "the marker is not a key")
		requireBacklog(3, 0)
	})
}

func TestList_ReadsNotesInBatches(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "sqlite")
	repo := &readCounter{Transactor: p.Repository(t, p.Connect(t), nil).(repository.Transactor)}
	var records []*model.Record
	for _, key := range numbered("k", 500) {
		r := redisRecord(key, model.Running, 1)
		r.Result = []byte(`{"label":"charge"}`)
		r.Stamp(model.Timing{Lease: -time.Second, Queue: model.KeyQueue})
		records = append(records, r)
	}
	_, err := repo.Put(t.Context(), records)
	require.NoError(t, err)
	labelCounts := map[string]int{}
	for r, err := range testdb.Wrap(t, repo, idempotency.Options{}).List(t.Context(), idempotency.StatusAbandoned) {
		require.NoError(t, err)
		labelCounts[r.Label]++
	}
	assert.Equal(t, map[string]int{"charge": 500}, labelCounts)
	assert.LessOrEqual(t, repo.getCount.Load(), int64(50))
}
