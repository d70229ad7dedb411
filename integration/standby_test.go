package integration

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/integration/internal/proxy"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// reserveAndFinish reserves a key, and returns the record that completes it.
func reserveAndFinish(t *testing.T, repo repository.Repository, key string) *model.Record {
	records := plainRecords(key, 1)
	_, err := repo.Put(t.Context(), records)
	require.NoError(t, err)
	done := *records[0]
	done.State, done.Outcome, done.Result = model.Done, model.Value, []byte("paid")
	return &done
}

// Commits wait here until the standby has applied them, so that pausing it delays no other test.
func TestNoResultIsShownBeforeTheStandbyHasIt(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "standby")
	repo := p.Repository(t, p.With("synchronous_commit=remote_apply").Connect(t), nil).(repository.Transactor)
	p.URL = strings.Replace(p.URL, "target_session_attrs=primary", "target_session_attrs=standby", 1)
	standby := p.Connect(t).DB
	put, committed := reserveAndFinish(t, repo, "put"), reserveAndFinish(t, repo, "committed")
	states := func() (states []model.State) {
		found, err := repo.Get(t.Context(), []model.ID{put.ID, committed.ID})
		assert.NoError(t, err)
		for _, e := range found {
			states = append(states, e.State)
		}
		return states
	}
	runScript(t, standby, "SELECT pg_wal_replay_pause()")
	defer runScript(t, standby, "SELECT pg_wal_replay_resume()")
	waitUntil(t, func() bool {
		return standby.Exec("SELECT 1 WHERE pg_get_wal_replay_pause_state()='paused'").RowsAffected == 1
	})

	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := repo.Put(ctx, []*model.Record{put})
	require.ErrorIs(t, err, context.DeadlineExceeded)

	ctx, cancel = context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	tx, err := repo.Begin(ctx, repository.TxOptions{})
	require.NoError(t, err)
	change := repository.Change{Expect: repository.Expect{Owner: committed.Owner, State: model.Running}, Next: committed}
	require.ErrorIs(t, tx.Commit(ctx, change), repository.ErrUnavailable)

	time.Sleep(2500 * time.Millisecond) // The server is asked twice meanwhile.
	require.Equal(t, []model.State{model.Running, model.Running}, states())
	runScript(t, standby, "SELECT pg_wal_replay_resume()")
	assert.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.Equal(t, []model.State{model.Done, model.Done}, states())
	}, 10*time.Second, 20*time.Millisecond)
}

func TestAResultOnADeadConnectionGivesItUp(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "postgres")
	link, err := proxy.Start(p.URL)
	require.NoError(t, err)
	defer link.Stop()
	p.URL = link.URL
	b := p.Connect(t)
	repo := p.Repository(t, b, nil)
	done := reserveAndFinish(t, repo, "k")

	require.NoError(t, link.Swallow(proxy.Requests))
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err = repo.Put(ctx, []*model.Record{done})
	require.ErrorIs(t, err, context.DeadlineExceeded)
	link.Toxics.ResetToxics(t.Context())
	assert.Eventually(t, func() bool { return poolOf(t, b.DB).Stats().InUse == 0 }, 20*time.Second, 20*time.Millisecond)
}
