package idemtest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

type command string

func (c command) IdempotencyKey() string { return string(c) }

var errWork = errors.New("the work failed")

func numbered(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprint("key-", i)
	}
	return keys
}

// oneWins requires that of 20 parallel reservations of key, one succeeds.
func (e *env) oneWins(key string) {
	e.t.Helper()
	var wins atomic.Int32
	e.race(20, func(_ int, s *idempotency.Store) {
		won, err := s.TryReserve(e.ctx, key)
		assert.NoError(e.t, err)
		if won {
			wins.Add(1)
		}
	})
	require.EqualValues(e.t, 1, wins.Load())
}

func (e *env) listed(s *idempotency.Store, only ...idempotency.Status) (keys []string) {
	e.t.Helper()
	for r, err := range s.List(e.ctx, only...) {
		require.NoError(e.t, err)
		keys = append(keys, strings.Join(append(r.Scopes, r.Key), "|"))
	}
	return keys
}

func keyTests() tests {
	return tests{
		"CaseMatters": func(t *testing.T, e *env) {
			require.NoError(t, e.a.Store(e.ctx, "aBc123"))
			assert.True(t, e.exists(e.b, "aBc123"))
			assert.False(t, e.exists(e.b, "ABC123"))
		},
		"501CharactersAreRefused": func(t *testing.T, e *env) {
			key := strings.Repeat("k", 501)
			require.ErrorIs(t, e.a.Store(e.ctx, key), idempotency.ErrInvalidKey)
			_, err := e.a.Exists(e.ctx, key)
			require.ErrorIs(t, err, idempotency.ErrInvalidKey)
			_, err = e.a.TryReserve(e.ctx, key)
			require.ErrorIs(t, err, idempotency.ErrInvalidKey)
			assert.False(t, e.exists(e.b, key[:500]))
			assert.Empty(t, e.listed(e.b))
		},
		"LookAlikesDifferAndAreKeptWhole": func(t *testing.T, e *env) {
			long := strings.Repeat("😀", 499)
			keys := []string{
				"k", "K", "k ", " k", "k  ", "k\t", "k\n", "ｋ", "e", "\u00e9", "e\u0301", "ss", "ß", "😀", "😁", "\ufffd", "k\u200b",
				"1", "01", "1.0", "1e0", "NULL", "' OR 1=1 --", `"{a,b}"`, `\`, `\x41`, "%", "?", "$1", "@p1", "{now}",
				long + "😀", long + "😁", long + " ", long,
			}
			for _, key := range keys {
				assert.True(t, e.reserve(e.a, key), "%q", key)
			}
			for _, key := range keys {
				assert.False(t, e.reserve(e.b, key), "%q", key)
			}
			assert.ElementsMatch(t, keys, e.listed(e.b))

			// The same keys are sent again in one statement, under the longest scope.
			name := strings.Repeat("😀", idempotency.MaxScopeLength)
			outcomes, err := e.a.Scope(name).ReserveAll(e.ctx, keys)
			require.NoError(t, err)
			for i := range keys {
				assert.Equal(t, idempotency.OutcomeNew, outcomes[i])
				keys[i] = name + "|" + keys[i]
			}
			assert.ElementsMatch(t, keys, e.listed(e.b.Scope(name)))
		},
		"ScopesAreApart": func(t *testing.T, e *env) {
			deep := e.a
			for range idempotency.MaxScopeLength {
				deep = deep.Scope("😀")
			}
			stores := []*idempotency.Store{
				e.a, e.a.Scope("a"), e.a.Scope("A"), e.a.Scope("a "), e.a.Scope("a:b"), e.a.Scope("ab"),
				e.a.Scope("a").Scope("b"), e.a.Scope("a\x1fb"), e.a.Scope("b").Scope("a"), deep,
			}
			for i, s := range stores {
				for _, key := range []string{"c", "b:c", "bc"} {
					assert.True(t, e.reserve(s, key), "store %d, key %s", i, key)
					assert.False(t, e.reserve(s, key), "store %d, key %s", i, key)
				}
			}
		},
		"OneOf20Wins": func(_ *testing.T, e *env) {
			for _, key := range numbered(10) {
				e.oneWins(key)
			}
		},
		"OneOf20CommandsRuns": func(t *testing.T, e *env) {
			var runs, conflicts atomic.Int32
			e.race(20, func(_ int, s *idempotency.Store) {
				_, err := idempotency.Intercept(s, func(context.Context, command) (int32, error) { return runs.Add(1), nil })(e.ctx, "pay")
				var keyErr *idempotency.KeyError
				if errors.Is(err, idempotency.ErrConflict) && errors.As(err, &keyErr) && keyErr.Key == "pay" {
					conflicts.Add(1)
				}
			})
			assert.EqualValues(t, 1, runs.Load())
			assert.EqualValues(t, 19, conflicts.Load())
		},
		"AFailedHandlerKeepsItsKey": func(t *testing.T, e *env) {
			handler := idempotency.Intercept(e.a, func(context.Context, command) (int, error) { return 0, errWork })
			_, err := handler(e.ctx, "k")
			require.ErrorIs(t, err, errWork)
			_, err = handler(e.ctx, "k")
			require.ErrorIs(t, err, idempotency.ErrConflict)
		},
		"ACancelledCallerLeavesNoKey": func(t *testing.T, e *env) {
			keys := numbered(60)
			won := make([]bool, len(keys))
			e.race(len(keys), func(i int, s *idempotency.Store) {
				ctx, cancel := context.WithTimeout(e.ctx, time.Duration(i*i)*5*time.Microsecond)
				defer cancel()
				var err error
				if won[i], err = s.TryReserve(ctx, keys[i]); !won[i] {
					assert.ErrorIs(t, err, context.DeadlineExceeded)
				}
			})
			require.EventuallyWithT(t, func(c *assert.CollectT) {
				for i, key := range keys {
					found, err := e.a.Exists(e.ctx, key)
					require.NoError(c, err)
					require.Equal(c, won[i], found, key)
				}
			}, time.Minute, 20*time.Millisecond)
		},
		"AListGetsAnOutcomePerKey": func(t *testing.T, e *env) {
			e.reserve(e.b, "old")
			e.abandon("lost")
			e.hold(e.b, request{Key: "busy"})
			got, err := e.a.ReserveAll(e.ctx, []string{"x", "old", "x", "busy", "lost", "y", "busy"})
			require.NoError(t, err)
			assert.Equal(t, []idempotency.Outcome{"new", "conflict", "conflict", "in_progress", "abandoned", "new", "in_progress"}, got)

			_, err = e.a.ReserveAll(e.ctx, []string{"z", ""})
			require.ErrorIs(t, err, idempotency.ErrInvalidKey)
			assert.False(t, e.exists(e.b, "z"))
		},
		"OverlappingListsShareOutTheKeys": func(t *testing.T, e *env) {
			keys := numbered(1200)
			wins := make([]atomic.Int32, len(keys))
			e.race(4, func(i int, s *idempotency.Store) {
				from := i * 100
				outcomes, err := s.ReserveAll(e.ctx, append(keys[from:len(keys):len(keys)], keys[:from]...))
				assert.NoError(t, err)
				for n, outcome := range outcomes {
					if outcome == idempotency.OutcomeNew {
						wins[(from+n)%len(keys)].Add(1)
					}
				}
			})
			for i := range wins {
				require.EqualValues(t, 1, wins[i].Load(), keys[i])
			}
		},
	}
}
