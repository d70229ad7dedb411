package idemtest

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// batchTests check that only the writes which took effect are reported as written. A backend
// that infers this from a row count fails them on a server that counts the rows sent.
func batchTests() tests {
	const firstOwner, secondOwner = 1, 2
	// forEachBatch stores the keys that are duplicates, and calls check with every key of the batch.
	forEachBatch := func(e *env, check func(keys []string, isDuplicate func(index int) bool)) {
		for _, pattern := range []struct {
			name        string
			isDuplicate func(index int) bool
		}{
			{"all", func(int) bool { return true }},
			{"first", func(index int) bool { return index == 0 }},
			{"all but the first", func(index int) bool { return index > 0 }},
			{"alternate", func(index int) bool { return index%2 == 1 }},
		} {
			for _, size := range []int{1, 2, 16} {
				keys := make([]string, size)
				// A backend may read first after it has seen a duplicate. A Put of new keys resets that.
				stored := []*model.Record{write(fmt.Sprint("new ", pattern.name, size), done, firstOwner)}
				for i := range keys {
					keys[i] = fmt.Sprint(pattern.name, size, " ", i)
					if pattern.isDuplicate(i) {
						stored = append(stored, write(keys[i], running, firstOwner))
					}
				}
				e.put(stored...)
				check(keys, pattern.isDuplicate)
			}
		}
	}
	return tests{
		"Put_DuplicatesNeverWin": func(t *testing.T, e *env) {
			forEachBatch(e, func(keys []string, isDuplicate func(int) bool) {
				records := make([]*model.Record, len(keys))
				for i, key := range keys {
					records[i] = write(key, running, secondOwner)
				}
				for i, entry := range e.put(records...) {
					require.Equal(t, !isDuplicate(i), entry.Is(records[i]), keys[i])
				}
			})
		},
		"Swap_UnmatchedChangesNeverWin": func(t *testing.T, e *env) {
			forEachBatch(e, func(keys []string, isStored func(int) bool) {
				changes := make([]repository.Change, len(keys))
				for i, key := range keys {
					changes[i].Expect = repository.Expect{Owner: model.Token{firstOwner}, State: running}
					changes[i].Next = write(key, done, firstOwner)
				}
				entries, err := e.on[0].Repository.Swap(e.ctx, changes)
				require.NoError(t, err)
				for i, entry := range entries {
					require.Equal(t, isStored(i), entry.Is(changes[i].Next), keys[i])
				}
			})
		},
	}
}
