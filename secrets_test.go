package idempotency_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/repository"
)

func TestDo_CauseHoldsNoCredentials(t *testing.T) {
	s := newStore(t, newSpy(), idempotency.Options{})
	padding := strings.Repeat("x", 480)
	for i, c := range []struct{ text, expected string }{
		{`Post "https://ann:hunter2@bank.test/pay?token=hunter2": EOF`, `Post "https://bank.test/pay": EOF`},
		{"dial amqp://hunter2@broker.test failed", "dial amqp://broker.test failed"},
		{"postgres://ann:hun/ter@2@db.test/shop", "postgres://db.test/shop"},
		{"open ann:hunter2@tcp(db.test)/shop", "open tcp(db.test)/shop"},
		{"host=db.test password='hunter 2' user=ann", "host=db.test password= user=ann"},
		{padding + " http://ann:hunter2hunter2@b", padding + " http://b"},
		{"no mailbox ann@shop.test at https://mail.test/u/@ann", "no mailbox ann@shop.test at https://mail.test/u/@ann"},
	} {
		_, _ = doReturning(t, s, fmt.Sprint(i), 0, errors.New(c.text))
		r, err := s.Get(t.Context(), fmt.Sprint(i))
		require.NoError(t, err)
		assert.Equal(t, c.expected, r.Cause)
	}
}

func TestRedact_LaterResolutionRestoresNoIdentity(t *testing.T) {
	repo := newSpy()
	ann := newStore(t, repo, idempotency.Options{}).Scope("ann")
	requireBlank := func() {
		for entry, err := range repo.Scan(t.Context(), repository.All) {
			require.NoError(t, err)
			require.Empty(t, entry.Key+entry.Scope)
		}
	}
	_, err := doReturning(t, ann, "k", 7, nil)
	require.NoError(t, err)
	_, err = ann.Redact(t.Context())
	require.NoError(t, err)

	err = ann.ReplaceResult(t.Context(), "k", idempotency.Raw("8"))
	requireBlank()
	require.ErrorContains(t, err, "redacted")
	require.NoError(t, ann.Free(t.Context(), "k"))
	requireBlank()
}
