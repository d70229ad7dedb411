package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestDo_UnmarkedErrorAbandonsKey(t *testing.T) {
	disconnect := func(linger int, text string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			conn, _, err := http.NewResponseController(w).Hijack()
			if assert.NoError(t, err) {
				fmt.Fprint(conn, text)
				assert.NoError(t, errors.Join(conn.(*net.TCPConn).SetLinger(linger), conn.Close()))
			}
		}
	}
	for name, fail := range map[string]http.HandlerFunc{
		"closes": disconnect(-1, ""), "resets": disconnect(0, ""), "cuts its body": disconnect(-1, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nre"),
		"answers 500": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) },
	} {
		var charges atomic.Int32
		provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			charges.Add(1)
			fail(w, r)
		}))
		defer provider.Close()
		var log logBuffer
		s := newStore(t, newSpy(), idempotency.Options{Logger: log.logger()})
		var failure error
		charge := func(context.Context) ([]byte, error) {
			response, err := provider.Client().Post(provider.URL, "", nil)
			if failure = err; err == nil {
				defer response.Body.Close()
				if _, failure = io.ReadAll(response.Body); failure == nil {
					failure = errors.New(response.Status)
				}
			}
			return nil, failure
		}
		_, err := idempotency.Do(t.Context(), s, idempotency.Request{Key: "secret"}, charge)
		assert.Equal(t, failure, err, "the caller gets the error as it was")
		for range 2 {
			_, err = idempotency.Do(t.Context(), s, idempotency.Request{Key: "secret"}, charge)
			assert.ErrorIs(t, err, idempotency.ErrAbandoned, name)
		}
		assert.EqualValues(t, 1, charges.Load(), name)
		assert.Regexp(t, "WARN.*abandoned.*Retryable.*Final.*Rerun", log.String())
		assert.NotContains(t, log.String(), "secret")
	}
}

func TestDo_ErrorMarkDecidesStatus(t *testing.T) {
	const free, abandoned, done = "", idempotency.StatusAbandoned, idempotency.StatusDone
	timeout := &url.Error{Op: "Post", Err: &net.DNSError{IsTimeout: true}}
	retryable, final := idempotency.Retryable(errFn), idempotency.Final(errFn)
	s := newStore(t, newSpy(), idempotency.Options{})
	for i, c := range []struct {
		err      error
		expected idempotency.Status
	}{
		{errFn, abandoned},
		{timeout, abandoned},
		{&url.Error{Op: "Post"}, abandoned},
		{fmt.Errorf("dial: %w", idempotency.Retryable(timeout)), free},
		{errors.Join(retryable, retryable), free},
		{errors.Join(retryable, errFn), abandoned},
		{errors.Join(final, timeout), abandoned},
		{errors.Join(retryable, final), done},
		{idempotency.Retryable(final), free},
		{idempotency.Unknown(retryable), abandoned},
		{idempotency.Unknown(final), abandoned},
		{idempotency.Final(timeout), done},
	} {
		_, err := doReturning(t, s, fmt.Sprint(i), 0, c.err)
		require.ErrorIs(t, err, c.err)
		assert.Equal(t, c.expected, getStatus(t, s, fmt.Sprint(i)), "%d: %v", i, c.err)
		var stored *idempotency.FinalError
		assert.Equal(t, c.expected == done, errors.As(err, &stored), "%d: %v", i, c.err)
		assert.Equal(t, c.expected == done, idempotency.ActionFor(err) == idempotency.Ack, "%d: %v", i, c.err)
	}
	require.NoError(t, errors.Join(idempotency.Final(nil), idempotency.Retryable(nil), idempotency.Unknown(nil)))
}

type command string

func (c command) IdempotencyKey() string { return string(c) }

func TestDo_FnErrorMatchesNoSentinelOfTheCall(t *testing.T) {
	s := newStore(t, newSpy(), idempotency.Options{})
	for i, inner := range []error{
		idempotency.ErrConflict, idempotency.ErrNoResult, idempotency.ErrMismatch, idempotency.ErrInProgress, idempotency.ErrAbandoned,
		idempotency.ErrInvalidKey, idempotency.ErrNotFound, idempotency.ErrLeaseLost, idempotency.ErrUnavailable, idempotency.ErrResultTooLarge,
	} {
		failure := errors.Join(&idempotency.KeyError{Key: "inner", Err: inner}, &net.DNSError{}, errFn)
		_, unmarked := doReturning(t, s, fmt.Sprint("unmarked", i), 0, failure)
		_, retryable := doReturning(t, s, fmt.Sprint("retryable", i), 0, idempotency.Retryable(failure))
		_, final := doReturning(t, s, fmt.Sprint("final", i), 0, idempotency.Final(failure))
		_, intercepted := idempotency.Intercept(s, func(context.Context, command) (int, error) { return 0, failure })(t.Context(), command(fmt.Sprint(i)))
		for _, err := range []error{unmarked, retryable, final, intercepted} {
			require.NotErrorIs(t, err, inner)
			require.NotErrorAs(t, err, new(*idempotency.KeyError))
			require.EqualError(t, err, failure.Error())
			require.ErrorIs(t, err, errFn)
			require.ErrorAs(t, err, new(*net.DNSError))
		}
		_, replayed := doReturning(t, s, fmt.Sprint("final", i), 0, nil)
		require.NotErrorIs(t, replayed, inner)
		require.ErrorIs(t, replayed, errFn)
		assert.Equal(t, idempotency.Redeliver, idempotency.ActionFor(unmarked))
	}
}

func TestRetryable_ReleasesOnlyInnerKey(t *testing.T) {
	s := newStore(t, newSpy(), idempotency.Options{})
	_, err := idempotency.Do(t.Context(), s, idempotency.Request{Key: "outer"}, func(context.Context) (int, error) {
		_, err := doReturning(t, s, "inner", 0, idempotency.Retryable(errFn)) // The inner call's context is unrelated to the work's.
		return 0, fmt.Errorf("mail: %w", err)
	})
	require.ErrorIs(t, err, errFn)
	assert.Empty(t, getStatus(t, s, "inner"))
	assert.Equal(t, idempotency.StatusAbandoned, getStatus(t, s, "outer"))
}

func TestDo_RerunsStopAfterRerunWindow(t *testing.T) {
	for window, expected := range map[time.Duration]int{0: 24, 90 * time.Minute: 2, idempotency.Forever: 48} {
		synctest.Test(t, func(t *testing.T) {
			s, runs := newStore(t, newSpy(), idempotency.Options{RerunWindow: window}), 0
			var err error
			for range 48 {
				_, err = idempotency.Do(t.Context(), s, idempotency.Request{Key: "k", Rerun: true}, func(context.Context) (int, error) {
					runs++
					return 0, context.DeadlineExceeded
				})
				time.Sleep(time.Hour)
			}
			assert.Equal(t, expected, runs)
			assert.Equal(t, window != idempotency.Forever, errors.Is(err, idempotency.ErrAbandoned))
		})
	}
}
