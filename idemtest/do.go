package idemtest

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func doTests() tests {
	k := request{Key: "k"}
	return tests{
		"RunsOnceAndReplays": func(t *testing.T, e *env) {
			e.configure(idempotency.Options{Wait: time.Minute})
			var runs, replays atomic.Int32
			e.race(40, func(_ int, s *idempotency.Store) {
				got, err := idempotency.Do(e.ctx, s, k, func(context.Context) (string, error) {
					time.Sleep(20 * time.Millisecond)
					return fmt.Sprint("run ", runs.Add(1)), nil
				})
				assert.NoError(t, err)
				assert.Equal(t, "run 1", got.Value)
				if got.Replayed {
					replays.Add(1)
				}
			})
			assert.EqualValues(t, 39, replays.Load())
		},
		"ResultsKeepEveryByte": func(t *testing.T, e *env) {
			every := make([]byte, 256)
			for i := range every {
				every[i] = byte(i)
			}
			results := []idempotency.Raw{{}, {0}, []byte("12"), every, bytes.Repeat(every, 40), bytes.Repeat(every, 4096)}
			e.race(len(results), func(i int, _ *idempotency.Store) {
				for n, s := range []*idempotency.Store{e.a, e.b} {
					got, err := idempotency.Do(e.ctx, s, request{Key: fmt.Sprint(i)},
						func(context.Context) (idempotency.Raw, error) { return results[i], nil })
					assert.NoError(t, err)
					assert.True(t, got.Stored && got.Replayed == (n == 1) && bytes.Equal(results[i], got.Value), "result %d", i)
				}
			})
		},
		"AnotherPayloadIsAMismatch": func(_ *testing.T, e *env) {
			ten, eleven := request{Key: "k", Payload: map[string]int{"amount": 10}}, request{Key: "k", Payload: map[string]int{"amount": 11}}
			end := e.hold(e.a, ten)
			e.refused(e.b, eleven, idempotency.ErrMismatch)
			e.succeeds(end, "v")
			e.refused(e.b, eleven, idempotency.ErrMismatch)
			e.refused(e.b, k, idempotency.ErrMismatch)
			e.gets(e.b, ten, replayed("v"))
			e.abandon("lost")
			e.refused(e.b, request{Key: "lost", Payload: 1, Rerun: true}, idempotency.ErrMismatch)
		},
		"ARunningKeyIsInProgress": func(t *testing.T, e *env) {
			e.hold(e.a, k)
			e.refused(e.b, k, idempotency.ErrInProgress)
			e.refused(e.store(1, idempotency.Options{Wait: 30 * time.Millisecond}), k, idempotency.ErrInProgress)
			assert.False(t, e.reserve(e.b, "k"))
			require.NoError(t, e.b.Store(e.ctx, "k"))
			_, err := idempotency.Intercept(e.b, func(context.Context, command) (int, error) { return 0, errWork })(e.ctx, "k")
			require.ErrorIs(t, err, idempotency.ErrInProgress)
			require.NotErrorIs(t, err, idempotency.ErrConflict)
		},
		"AWaiterRunsIfTheHolderFails": func(_ *testing.T, e *env) {
			end := e.hold(e.a, k)
			time.AfterFunc(50*time.Millisecond, func() { _, _ = end("", idempotency.Retryable(errWork)) })
			e.gets(e.store(1, idempotency.Options{Wait: time.Minute}), k, ran("again"))
		},
		"AReservedKeyHasNoResult": func(_ *testing.T, e *env) {
			e.reserve(e.a, "k")
			e.refused(e.b, request{Key: "k", Payload: 1}, idempotency.ErrNoResult)
			e.refused(e.b, k, idempotency.ErrConflict)
		},
		"ARetryableFailureFreesTheKey": func(t *testing.T, e *env) {
			for _, failure := range []error{errWork, context.DeadlineExceeded} {
				_, err := e.do(e.a, request{Key: "k", Payload: failure.Error()}, "", idempotency.Retryable(failure))
				require.ErrorIs(t, err, failure)
				require.EqualError(t, err, failure.Error())
				assert.False(t, e.exists(e.b, "k"))
			}
			e.gets(e.b, k, ran("again"))
		},
		"AnyOtherFailureAbandonsIt": func(t *testing.T, e *env) {
			for i, failure := range []error{errWork, context.Canceled, fmt.Errorf("charge: %w", context.DeadlineExceeded), idempotency.Unknown(errWork)} {
				r := request{Key: fmt.Sprint(i)}
				_, err := e.do(e.a, r, "", failure)
				require.Equal(t, failure, err)
				e.refused(e.b, r, idempotency.ErrAbandoned)
			}
		},
		"APanicGoesOnAndAbandonsIt": func(t *testing.T, e *env) {
			require.PanicsWithValue(t, "boom", func() {
				_, _ = idempotency.Do(e.ctx, e.a, k, func(context.Context) (string, error) { panic("boom") })
			})
			e.refused(e.b, k, idempotency.ErrAbandoned)
		},
		"AFinalErrorIsReplayed": func(t *testing.T, e *env) {
			failure := fmt.Errorf("card: %w", &idempotency.FinalError{Message: "declined", Detail: []byte{0, 51}})
			for i, s := range []*idempotency.Store{e.a, e.b} {
				got, err := e.do(s, k, "ignored", failure)
				var final *idempotency.FinalError
				require.ErrorAs(t, err, &final)
				assert.Equal(t, idempotency.Ack, idempotency.ActionFor(err))
				assert.Equal(t, "card: declined", final.Message)
				assert.Equal(t, []byte{0, 51}, final.Detail)
				assert.Equal(t, result{Stored: true, Replayed: i == 1}, got)
			}
		},
		"ACancelledRequestEndsAsItsWorkDoes": func(t *testing.T, e *env) {
			for key, failure := range map[string]error{"done": nil, "failed": idempotency.Retryable(errWork)} {
				ctx, cancel := context.WithCancel(e.ctx)
				_, err := idempotency.Do(ctx, e.a, request{Key: key}, func(context.Context) (string, error) {
					cancel()
					return "v", failure
				})
				require.ErrorIs(t, err, failure)
			}
			e.gets(e.b, request{Key: "done"}, replayed("v"))
			e.gets(e.b, request{Key: "failed"}, ran("again"))
		},
		"AResultThatCannotBeStoredKeepsTheKey": func(t *testing.T, e *env) {
			huge := strings.Repeat("x", 1<<20)
			got, err := e.do(e.a, k, huge, nil)
			require.NoError(t, err)
			assert.True(t, got == result{Value: huge}) //nolint:testifylint // A difference would print a megabyte.
			e.refused(e.b, k, idempotency.ErrNoResult)

			channel := make(chan int)
			unencodable, err := idempotency.Do(e.ctx, e.a, request{Key: "chan"}, func(context.Context) (chan int, error) { return channel, nil })
			require.NoError(t, err)
			assert.Equal(t, idempotency.Result[chan int]{Value: channel}, unencodable)
			e.refused(e.b, request{Key: "chan", Rerun: true}, idempotency.ErrNoResult)
		},
	}
}
