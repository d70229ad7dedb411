package idemtest

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// encrypting returns a store with one AES key for each of the given bytes.
func (e *env) encrypting(instance int, fills ...byte) *idempotency.Store {
	var keys [][]byte
	for _, fill := range fills {
		keys = append(keys, bytes.Repeat([]byte{fill}, 32))
	}
	cipher, err := idempotency.AESGCM(keys...)
	require.NoError(e.t, err)
	return e.store(instance, idempotency.Options{Cipher: cipher})
}

// tamper changes a stored record directly, without going through a store.
func (e *env) tamper(key string, change func(*model.Record)) {
	next := *e.stored(nil, key)
	expect := repository.Expect{Owner: next.Owner, State: next.State}
	next.Key, next.Result, next.LeaseUntil = model.Text(key), slices.Clone(next.Result), 0
	change(&next)
	_, err := e.on[0].Repository.Swap(e.ctx, []repository.Change{{Expect: expect, Next: &next}})
	require.NoError(e.t, err)
}

func cipherTests() tests {
	k := request{Key: "k"}
	return tests{
		"KeysRotateAndPlaintextStillReplays": func(t *testing.T, e *env) {
			e.gets(e.a, request{Key: "plain"}, ran("again"))
			old, added, moved := e.encrypting(0, 1), e.encrypting(1, 1, 2), e.encrypting(0, 2, 1)
			e.gets(old, request{Key: "plain"}, replayed("again"))
			e.gets(old, request{Key: "old"}, ran("again"))
			e.gets(moved, request{Key: "old"}, replayed("again"))
			e.gets(moved, k, ran("again"))
			e.gets(added, k, replayed("again"))
			assert.NotContains(t, string(e.stored(nil, "k").Result), "again")
		},
		"AValueThatDoesNotDecryptChangesNothing": func(t *testing.T, e *env) {
			s := e.encrypting(0, 1)
			e.gets(s, k, ran("again"))
			_, _ = e.do(s, request{Key: "lost"}, "", errWork)
			for _, other := range []*idempotency.Store{e.b, e.encrypting(1, 2)} {
				for _, key := range []string{"k", "lost"} {
					before := e.stored(nil, key)
					e.refused(other, request{Key: key, Rerun: true}, idempotency.ErrUnavailable)
					require.ErrorIs(t, other.Free(e.ctx, key), idempotency.ErrUnavailable)
					assert.Equal(t, before, e.stored(nil, key))
				}
				for r, err := range other.List(e.ctx) {
					require.NoError(t, err)
					assert.Equal(t, r.Key == "lost", r.Encrypted)
				}
			}
			e.gets(s, k, replayed("again"))
		},
		"AnAlteredOrMovedValueDoesNotReplay": func(_ *testing.T, e *env) {
			s := e.encrypting(0, 1)
			e.gets(s, k, ran("again"))
			moved := e.stored(nil, "k").Result
			for key, change := range map[string]func(*model.Record){
				"moved":   func(r *model.Record) { r.Result = moved },
				"altered": func(r *model.Record) { r.Result[len(r.Result)/2] ^= 1 },
				"cut":     func(r *model.Record) { r.Result = r.Result[:5] },
				"no flag": func(r *model.Record) { r.Result[0] = 0 },
				"flagged": func(r *model.Record) { r.Result[0] = 2 },
				"kind":    func(r *model.Record) { r.Outcome = model.FinalError },
			} {
				e.gets(s, request{Key: key}, ran("again"))
				e.tamper(key, change)
				e.refused(s, request{Key: key}, idempotency.ErrUnavailable)
			}
		},
	}
}
