package idempotency_test

import (
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
)

// codedError wraps its cause without quoting it.
type codedError struct{ cause error }

func (codedError) Error() string   { return "code 51" }
func (e codedError) Unwrap() error { return e.cause }

// textError has any text, and wraps nothing.
type textError string

func (e textError) Error() string { return string(e) }

var errDeclined, errFraud = errors.New("card declined"), errors.New("fraud")

func TestFinal_ReplayMatchesOnlyTheFirstErrorsCauses(t *testing.T) {
	others := []error{errFraud, errors.New("declined"), errors.New("card"), errFn, errors.New("")}
	s := newStore(t, newSpy(), idempotency.Options{})
	for i, failure := range []error{
		idempotency.Final(errDeclined),
		fmt.Errorf("charge: %w", idempotency.Final(fmt.Errorf("%w (code 51)", errDeclined))),
		idempotency.Final(fmt.Errorf("the bank says %w today", errDeclined)),
		idempotency.Final(errors.Join(io.EOF, codedError{errDeclined})),
		idempotency.Final(fmt.Errorf("%w: %q", errDeclined, "fraud")),
		idempotency.Final(errors.Join(errDeclined, textError("fraud"))),
	} {
		var err error
		for range 2 {
			_, err = doReturning(t, s, fmt.Sprint(i), 0, failure)
			require.ErrorIs(t, err, errDeclined, i)
			require.EqualError(t, err, failure.Error())
		}
		for range 2 { // A replay that is stored again keeps its causes.
			for _, other := range others {
				require.NotErrorIs(t, err, other, i)
			}
			_, err = doReturning(t, s, fmt.Sprint("outer", i), 0, err)
			require.ErrorIs(t, err, errDeclined, i)
		}
	}
}

func TestFinal_MessageCannotAddCause(t *testing.T) {
	repo := newSpy()
	s := newStore(t, repo, idempotency.Options{})
	_, _ = doReturning(t, s, "fraud", 0, idempotency.Final(errFraud))
	entries, err := repo.Get(t.Context(), []model.ID{model.NewID(nil, "fraud")})
	require.NoError(t, err)

	failure := idempotency.Final(fmt.Errorf("%w: %s", errDeclined, entries[0].Result))
	_, first := doReturning(t, s, "k", 0, failure)
	_, replay := doReturning(t, s, "k", 0, failure)
	require.NotErrorIs(t, replay, errFraud)
	assert.EqualError(t, replay, first.Error())
}

func TestFinal_ReleasedRecordMatchesQuotedText(t *testing.T) {
	repo := newSpy()
	const message = "charge: card declined"
	_, err := repo.Put(t.Context(), []*model.Record{{
		ID: model.NewID(nil, "k"), State: model.Done, Outcome: model.FinalError, Version: model.Format1, ExpiresAt: model.Never,
		Result: append([]byte{byte(len(message))}, message...),
	}})
	require.NoError(t, err)
	s := newStore(t, repo, idempotency.Options{})
	_, err = doReturning(t, s, "k", 0, nil)
	for range 3 { // It keeps its matching when it is stored again.
		require.ErrorIs(t, err, errDeclined)
		require.NotErrorIs(t, err, errFraud)
		_, err = doReturning(t, s, "outer", 0, err)
	}
}
