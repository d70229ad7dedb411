package idemtest

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

const (
	running  = model.Running
	done     = model.Done
	released = model.Released
	forever  = model.Never
)

// write returns a record with a lease of a minute and a life of an hour.
func write(key string, state model.State, owner byte) *model.Record {
	return &model.Record{
		ID: model.NewID(nil, key), Key: model.Text(key), State: state, Owner: model.Token{owner}, Attempt: 1,
		Version: model.Format1, LeaseUntil: time.Minute.Microseconds(), ExpiresAt: time.Hour.Microseconds(),
	}
}

func (e *env) put(records ...*model.Record) []repository.Entry {
	e.t.Helper()
	entries, err := e.on[0].Repository.Put(e.ctx, records)
	require.NoError(e.t, err)
	return entries
}

func (e *env) scan(filter repository.Filter) map[model.ID]*model.Record {
	e.t.Helper()
	records := map[model.ID]*model.Record{}
	for found, err := range e.on[1].Repository.Scan(e.ctx, filter) {
		require.NoError(e.t, err)
		records[found.ID] = found.Record
	}
	return records
}

// stored returns a key's record as the repository has it.
func (e *env) stored(scopes []string, key string) *model.Record {
	e.t.Helper()
	entries, err := e.on[1].Repository.Get(e.ctx, []model.ID{model.NewID(scopes, key)})
	require.NoError(e.t, err)
	require.NotNil(e.t, entries[0].Record)
	return entries[0].Record
}

// isStored requires got, and the record that the other instance reads, to be want.
func (e *env) isStored(want *model.Record, got repository.Entry) {
	e.t.Helper()
	stored, err := e.on[1].Repository.Get(e.ctx, []model.ID{want.ID})
	require.NoError(e.t, err)
	assert.True(e.t, got.Is(want), "%s: returned %+v", want.Key, got.Record)
	assert.True(e.t, stored[0].Is(want), "%s: stored %+v", want.Key, stored[0].Record)
}

// writeTests check the two conditional writes, as late and repeated ones meet them.
func writeTests() tests {
	const me, other = 1, 2
	return tests{
		"PutFollowsTheRule": func(_ *testing.T, e *env) {
			// Each case says whether this owner's write in each state replaces the stored record.
			cases := []struct {
				state   model.State
				owner   byte
				written [3]bool // The states are running, done and released.
			}{
				{running, me, [3]bool{false, true, true}},
				{done, me, [3]bool{false, false, true}},
				{released, me, [3]bool{false, false, false}},
				{running, other, [3]bool{false, false, false}},
				{done, other, [3]bool{false, false, false}},
				{released, other, [3]bool{true, true, true}},
			}
			for _, mode := range []string{"alone", "together", "expired"} {
				var stored, writes, want []*model.Record
				for _, c := range cases {
					for i, written := range c.written {
						key := fmt.Sprint(mode, c, i)
						old, next := write(key, c.state, c.owner), write(key, model.State(i+1), me)
						stored, writes = append(stored, old), append(writes, next)
						if written || mode == "expired" && c.state != running {
							old = next
						}
						want = append(want, old)
					}
				}
				e.put(stored...)
				if mode == "expired" {
					e.clock.Advance(time.Hour + time.Microsecond)
				}
				var got []repository.Entry
				if mode == "alone" {
					for _, w := range writes {
						e.put(write(string(w.Key)+" is new", done, me)) // Otherwise a backend may read first and not write.
						got = append(got, e.put(w)...)
					}
				} else {
					e.put(write(mode, done, me))
					got = e.put(writes...)
				}
				for i := range want {
					e.isStored(want[i], got[i])
				}
			}
		},
		"ARepeatedPutChangesNothing": func(t *testing.T, e *env) {
			w := write("k", done, me)
			e.put(w)
			before := e.record("k")
			e.clock.Advance(time.Second)
			e.isStored(w, e.put(w)[0])
			assert.Equal(t, before, e.record("k"))
		},
		"ARepeatedPutReplacesItsOwnExpiredRecord": func(t *testing.T, e *env) {
			e.put(write("k", done, me))
			e.clock.Advance(2 * time.Hour)
			e.put(write("taken", done, other))
			e.put(write("taken", done, me)) // After a duplicate, a backend may read first.
			e.put(write("k", done, me))
			assert.True(t, e.exists(e.b, "k"))
		},
		"SwapChangesEachRecordOfABatchByItsOwnCondition": func(t *testing.T, e *env) {
			var changes []repository.Change
			var want []*model.Record
			for i, key := range numbered(300) {
				stored, next := write(key, running, byte(me+i%2)), write(key, done, 3)
				next.Key, next.Scope, next.PayloadHash = model.Text("é😀'"+key), "s", []byte{byte(i)}
				next.Outcome, next.Result, next.Attempt = model.Value, []byte{0, 255, byte(i)}, int64(i)
				next.ExpiresAt = []int64{forever, model.Unfinished, 5e6}[i%3]
				changes = append(changes, repository.Change{Expect: repository.Expect{Owner: model.Token{me}, State: running}, Next: next})
				want = append(want, stored)
			}
			e.put(want...)
			created := e.clock.Now().UnixMicro()
			e.clock.Advance(time.Second)
			got, err := e.on[0].Repository.Swap(e.ctx, changes)
			require.NoError(t, err)
			scanned := e.scan(repository.All)
			for i, c := range changes {
				if i%2 == 1 {
					e.isStored(want[i], got[i])
					continue
				}
				stored, err := e.on[1].Repository.Get(e.ctx, []model.ID{c.Next.ID})
				require.NoError(t, err)
				next, whole := c.Next.At(e.clock.Now().UnixMicro()), *scanned[c.Next.ID]
				next.CreatedAt, whole.Result = created, stored[0].Result
				require.Equal(t, next, whole)
				assert.True(t, got[i].Is(c.Next))
			}
			assert.Len(t, e.scan(repository.Running), 150)
			assert.Len(t, e.scan(repository.Unfinished), 50)
		},
		"PurgeKeepsRunningRecords": func(t *testing.T, e *env) {
			unfinished := write("unfinished", running, me)
			unfinished.ExpiresAt = model.Unfinished
			e.put(write("running", running, me), write("done", done, me), write("released", released, me), unfinished)
			e.clock.Advance(year)
			var deleted int64
			for batch, err := range e.on[1].Repository.Purge(e.ctx) {
				require.NoError(t, err)
				deleted += batch.Deleted
			}
			assert.EqualValues(t, 2, deleted)
			assert.Len(t, e.scan(repository.Running), 2)
		},
		"SwapNeedsTheOwnerTheStateAndALiveRecord": func(t *testing.T, e *env) {
			swap := func(x repository.Expect, next *model.Record) repository.Entry {
				got, err := e.on[0].Repository.Swap(e.ctx, []repository.Change{{Expect: x, Next: next}})
				require.NoError(t, err)
				return got[0]
			}
			mine := repository.Expect{Owner: model.Token{me}, State: running}
			assert.Nil(t, swap(mine, write("absent", running, me)).Record)
			assert.False(t, e.exists(e.b, "absent"))

			for _, stored := range []*model.Record{write("released", released, me), write("done", done, me), write("taken", running, other)} {
				e.put(stored)
				e.isStored(stored, swap(mine, write(string(stored.Key), running, me))) // This is a late renewal.
			}

			held, takeover, lapsed := write("k", running, me), write("k", running, other), mine
			lapsed.Lapsed = true
			e.put(held, write("expires", done, me), write("abandoned", running, me))
			e.clock.Advance(time.Minute)
			e.isStored(held, swap(lapsed, takeover))
			e.isStored(held, swap(mine, held))
			assert.Equal(t, e.clock.Now().Add(time.Minute), e.record("k").LeaseUntil)
			e.clock.Advance(time.Minute + time.Microsecond)
			e.isStored(takeover, swap(lapsed, takeover))
			e.isStored(takeover, swap(lapsed, takeover)) // It is sent again, as after a lost reply.
			e.isStored(takeover, e.put(write("k", done, me))[0])

			e.clock.Advance(time.Hour)
			e.isStored(write("abandoned", done, other), swap(lapsed, write("abandoned", done, other)))
			assert.False(t, swap(repository.Expect{Owner: model.Token{me}, State: done}, write("expires", running, me)).Live())
			assert.False(t, e.exists(e.b, "expires"))
		},
	}
}
