package idemtest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

type batchResult = idempotency.BatchResult[string]

// doBatch runs a batch whose fn adds a row for its key, and then returns what then does.
func (l ledger) doBatch(ctx context.Context, s *idempotency.Store, requests []request, then func(context.Context, *gorm.DB, string) (string, error)) ([]batchResult, error) {
	return idempotency.DoBatchTx(ctx, s, requests, func(ctx context.Context, tx *gorm.DB, index int) (string, error) {
		if err := l.add(tx, requests[index].Key); err != nil {
			return "", err
		}
		return then(ctx, tx, requests[index].Key)
	})
}

func returnKey(_ context.Context, _ *gorm.DB, key string) (string, error) { return key, nil }

func newRequests(keys ...string) []request {
	requests := make([]request, len(keys))
	for i, key := range keys {
		requests[i].Key = key
	}
	return requests
}

func doBatchTxTests() ledgerTests {
	return ledgerTests{
		"DoBatchTx_EachRequestHasItsOwnOutcome": func(t *testing.T, l ledger) {
			l.configure(idempotency.Options{MaxResult: 1000})
			l.gets(l.a, request{Key: "done"}, ran("again"))
			l.hold(l.a, request{Key: "running"})
			for _, key := range []string{"abandoned", "rerun", "rerun fails"} {
				l.abandon(key)
			}
			cases := []struct {
				request  request
				expected result
				err      error
			}{
				{request{Key: "new"}, ran("new"), nil},
				{request{Key: "fails"}, result{}, errWork},
				{request{Key: "final"}, result{Stored: true}, errWork},
				{request{Key: ""}, result{}, idempotency.ErrInvalidKey},
				{request{Key: "payload", Payload: "\xff"}, result{}, idempotency.ErrInvalidPayload},
				{request{Key: "too large"}, result{}, idempotency.ErrResultTooLarge},
				{request{Key: "done", Payload: 1}, result{}, idempotency.ErrMismatch},
				{request{Key: "done"}, replayed("again"), nil},
				{request{Key: "running"}, result{}, idempotency.ErrInProgress},
				{request{Key: "abandoned"}, result{}, idempotency.ErrAbandoned},
				{request{Key: "rerun", Rerun: true}, ran("rerun"), nil},
				{request{Key: "rerun fails", Rerun: true}, result{}, errWork},
				{request{Key: "new"}, replayed("new"), nil},
				{request{Key: "new", Payload: 1}, result{}, idempotency.ErrMismatch},
				{request{Key: "fails"}, result{}, errWork},
				{request{Key: "final"}, result{Stored: true, Replayed: true}, errWork},
			}
			var requests []request
			for _, c := range cases {
				requests = append(requests, c.request)
			}
			var called []string
			results, err := l.doBatch(l.ctx, l.a, requests, func(ctx context.Context, _ *gorm.DB, key string) (string, error) {
				called = append(called, key)
				switch key {
				case "fails", "rerun fails":
					return "", errWork
				case "final":
					return "", idempotency.Final(errWork)
				case "too large":
					return strings.Repeat("x", 1000), nil
				}
				_, err := l.a.TryReserve(ctx, "final")
				assert.Error(t, err, "a nested call must not wait for another key of the batch")
				return key, nil
			})
			require.NoError(t, err)
			for i, c := range cases {
				assert.Equal(t, c.expected, results[i].Result, "request %d", i)
				assert.ErrorIs(t, results[i].Err, c.err, "request %d", i)
				assert.Equal(t, c.expected.Stored, idempotency.ActionFor(results[i].Err) == idempotency.Ack, "request %d", i)
			}
			assert.Equal(t, []string{"new", "fails", "final", "too large", "rerun", "rerun fails"}, called)
			l.holds("new", "rerun")

			l.getsTx(l.b, request{Key: "new"}, replayed("new"))
			l.getsTx(l.b, request{Key: "fails"}, ran("again"))
			l.getsTx(l.b, request{Key: "too large"}, ran("again"))
			l.refused(l.b, request{Key: "rerun fails"}, idempotency.ErrAbandoned)
			assert.Equal(t, errWork.Error(), l.record("final").Err.Message)
		},
		"DoBatchTx_SQLErrorAffectsOnlyItsRequest": func(t *testing.T, l ledger) {
			results, err := l.doBatch(l.ctx, l.a, newRequests("before", "returned", "ignored", "after"), func(_ context.Context, tx *gorm.DB, key string) (string, error) {
				switch key {
				case "returned":
					return "", tx.Exec("INSERT INTO no_such_table VALUES (1)").Error
				case "ignored":
					tx.Exec("INSERT INTO no_such_table VALUES (1)")
				}
				return key, nil
			})
			require.NoError(t, err)
			require.NoError(t, errors.Join(results[0].Err, results[3].Err))
			require.ErrorContains(t, results[1].Err, "no_such_table")
			assert.False(t, l.exists(l.b, "returned"))
			// After an ignored error, some databases reject the savepoint's other rows too.
			assert.Equal(t, results[2].Err == nil, l.exists(l.b, "ignored"))
			if results[2].Err == nil {
				l.holds("before", "ignored", "after")
			} else {
				l.holds("before", "after")
			}
		},
		"DoBatchTx_PanicOrCancellationCommitsNothing": func(t *testing.T, l ledger) {
			requests := newRequests("first", "second", "third")
			onSecond := func(action func() error) func(context.Context, *gorm.DB, string) (string, error) {
				return func(_ context.Context, _ *gorm.DB, key string) (string, error) {
					if key == "second" {
						return "", action()
					}
					return key, nil
				}
			}
			require.Panics(t, func() { _, _ = l.doBatch(l.ctx, l.a, requests, onSecond(func() error { panic("boom") })) })
			for _, failure := range []error{nil, errWork} {
				ctx, cancel := context.WithCancel(l.ctx)
				results, err := l.doBatch(ctx, l.a, requests, onSecond(func() error { cancel(); return failure }))
				cancel()
				require.ErrorIs(t, err, context.Canceled)
				assert.Nil(t, results)
			}
			l.holds()
			assert.Empty(t, l.listed(l.b))
		},
		"DoBatchTx_OverlappingBatchesRunEachKeyOnce": func(t *testing.T, l ledger) {
			keys := numbered(60)
			var runCount atomic.Int32
			l.race(6, func(i int, s *idempotency.Store) {
				requests := newRequests(keys[i*4 : i*4+40]...)
				if i%3 == 0 {
					slices.Reverse(requests)
				}
				var results []idempotency.BatchResult[string]
				var err error
				var attemptRunCount int32
				for isFirst := true; isFirst || isSerializationFailure(err); isFirst = false {
					attemptRunCount = 0
					results, err = l.doBatch(l.ctx, s, requests, func(_ context.Context, _ *gorm.DB, key string) (string, error) {
						attemptRunCount++
						return key, nil
					})
				}
				assert.NoError(t, err)
				runCount.Add(attemptRunCount)
				for i, r := range results {
					assert.NoError(t, r.Err)
					assert.Equal(t, requests[i].Key, r.Value)
				}
			})
			assert.EqualValues(t, len(keys), runCount.Load())
			l.holds(keys...)
		},
		"DoBatchTx_JoinsTheCallersTransaction": func(t *testing.T, l ledger) {
			for _, failure := range []error{errWork, nil} {
				err := l.db.Transaction(func(tx *gorm.DB) error {
					results, err := l.doBatch(l.ctx, l.a.WithTx(tx), newRequests("a", "b"), returnKey)
					require.NoError(t, err)
					assert.Equal(t, []batchResult{{Result: ran("a")}, {Result: ran("b")}}, results)
					return failure
				})
				require.ErrorIs(t, err, failure)
			}
			l.holds("a", "b")
		},
		"DoBatchTx_ConfirmsCommitWhoseReplyIsLost": func(t *testing.T, l ledger) {
			s, err := idempotency.New(lostReplies{l.transactor(0), func() bool { return false }}, nil)
			require.NoError(t, err)
			results, err := l.doBatch(l.ctx, s, newRequests("a"), returnKey)
			require.NoError(t, err)
			assert.Equal(t, []batchResult{{Result: ran("a")}}, results)
			l.holds("a")
		},
		"DoBatchTx_DeadlockRerunsTheBatch": func(t *testing.T, l ledger) {
			if l.db.Name() == "sqlite" {
				t.Skip("SQLite has one writer, so transactions cannot deadlock")
			}
			l.configure(idempotency.Options{MaxTxRetries: 10})
			var firstLocks sync.WaitGroup
			firstLocks.Add(2)
			var runCount atomic.Int32
			l.race(2, func(i int, s *idempotency.Store) {
				// Each batch locks one key of another scope, and then the key that the other has locked.
				rendezvous := sync.OnceFunc(func() { firstLocks.Done(); firstLocks.Wait() })
				requests := newRequests(fmt.Sprint(i, " first"), fmt.Sprint(i, " second"))
				results, err := idempotency.DoBatchTx(l.ctx, s, requests, func(ctx context.Context, tx *gorm.DB, index int) (string, error) {
					runCount.Add(1)
					defer rendezvous()
					return "", errors.Join(l.add(tx, requests[index].Key), s.Scope("locks").WithTx(tx).Store(ctx, fmt.Sprint((i+index)%2)))
				})
				assert.NoError(t, err)
				assert.Equal(t, []batchResult{{Result: ran("")}, {Result: ran("")}}, results)
			})
			assert.Greater(t, runCount.Load(), int32(4))
			l.holds("0 first", "0 second", "1 first", "1 second")
		},
		"DoBatchTx_TakesUpToMaxBatchSize": func(t *testing.T, l ledger) {
			requests := newRequests(numbered(idempotency.MaxBatchSize + 1)...)
			succeed := func(context.Context, *gorm.DB, int) (string, error) { return "", nil }
			_, err := idempotency.DoBatchTx(l.ctx, l.a, requests, succeed)
			require.ErrorContains(t, err, "up to 1000 requests, got 1001")
			for _, requests := range [][]request{nil, requests[1:]} {
				results, err := idempotency.DoBatchTx(l.ctx, l.a, requests, succeed)
				require.NoError(t, err)
				assert.Len(t, results, len(requests))
			}
			assert.Len(t, l.listed(l.b, idempotency.StatusDone), idempotency.MaxBatchSize)
		},
	}
}

// isSerializationFailure recognizes the error with which PostgreSQL may reject any commit at
// SERIALIZABLE. It does not accept a deadlock, which ErrTxAborted also covers.
func isSerializationFailure(err error) bool {
	return errors.Is(err, idempotency.ErrTxAborted) && strings.Contains(err.Error(), "could not serialize")
}
