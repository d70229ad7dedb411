package idempotency_test

import (
	"context"
	"fmt"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
)

func TestActionFor_MapsErrors(t *testing.T) {
	for _, c := range []struct {
		expected idempotency.Action
		errs     []error
	}{
		{idempotency.Ack, []error{nil, idempotency.ErrConflict, idempotency.ErrNoResult}},
		{idempotency.DeadLetter, []error{idempotency.ErrAbandoned, idempotency.ErrMismatch, idempotency.CheckKey("")}},
		{idempotency.Redeliver, []error{
			errFn, idempotency.Final(errFn), idempotency.Retryable(idempotency.Final(errFn)), idempotency.ErrInProgress,
			idempotency.ErrUnavailable, idempotency.ErrLeaseLost, idempotency.ErrTxAborted, context.Canceled,
		}},
	} {
		for _, err := range c.errs {
			assert.Equal(t, c.expected.String(), idempotency.ActionFor(err).String(), "%v", err)
		}
	}
}

func TestActionFor_AcksOnlyCommittedFinal(t *testing.T) {
	db, err := gorm.Open(sqlite.Open(filepath.Join(t.TempDir(), "keys.db")), &gorm.Config{Logger: logger.Discard})
	require.NoError(t, err)
	s, err := idempotency.Open(t.Context(), db, nil)
	require.NoError(t, err)
	decline := func(s *idempotency.Store) error {
		_, err := idempotency.DoTx(t.Context(), s, idempotency.Request{Key: "k"}, func(context.Context, *gorm.DB) (int, error) {
			return 0, idempotency.Final(errFn)
		})
		return fmt.Errorf("consume: %w", err)
	}
	rolledBack := db.Transaction(func(tx *gorm.DB) error { return decline(s.WithTx(tx)) })
	require.ErrorIs(t, rolledBack, errFn)
	assert.Equal(t, idempotency.Redeliver, idempotency.ActionFor(rolledBack))
	assert.Equal(t, idempotency.Ack, idempotency.ActionFor(decline(s)))
	assert.Equal(t, idempotency.Ack, idempotency.ActionFor(decline(s)), "a replay")
}

func TestActionFor_RedeliversFinalThatIsStillBeingWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStore(t, newOutage(0, time.Minute, func(r *model.Record) bool { return r.State == model.Done }), idempotency.Options{})
		_, err := doReturning(t, s, "k", 0, idempotency.Final(errFn))
		assert.Equal(t, idempotency.Redeliver, idempotency.ActionFor(err))
		require.NoError(t, s.Drain(t.Context()))
	})
}

func TestActionFor_DeadLettersInvalidPayload(t *testing.T) {
	s := newStore(t, newSpy(), idempotency.Options{})
	for _, payload := range []any{"a\xffb", struct{ cents int }{1}, func() {}} {
		_, err := idempotency.Do[int](t.Context(), s, idempotency.Request{Key: "k", Payload: payload}, nil)
		assert.Equal(t, idempotency.DeadLetter, idempotency.ActionFor(err), "%T", payload)
		require.ErrorIs(t, err, idempotency.ErrInvalidPayload)
	}
}
