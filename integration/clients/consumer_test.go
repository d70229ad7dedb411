package clients

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/proxy"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

// The recipes of docs/consumers.md tell an outage in fn from a bad message by ErrTxAborted.
func TestDoTx_ErrTxAbortedIdentifiesOutageInFn(t *testing.T) {
	testdb.Each(t, testdb.Servers, func(t *testing.T, p testdb.Place) {
		link, err := proxy.Start(p.URL)
		require.NoError(t, err)
		defer link.Stop()
		p.URL = link.URL
		store, _ := p.Store(t, idempotency.Options{})
		apply := func(fn func(*gorm.DB) error) error {
			_, err := idempotency.DoTx(t.Context(), store, idempotency.Request{Key: "m1"},
				func(_ context.Context, tx *gorm.DB) (struct{}, error) { return struct{}{}, fn(tx) })
			require.Equal(t, idempotency.Redeliver, idempotency.ActionFor(err))
			return err
		}
		require.NotErrorIs(t, apply(func(tx *gorm.DB) error { return tx.Exec("DELETE FROM missing_table").Error }), idempotency.ErrTxAborted)
		require.ErrorIs(t, apply(func(tx *gorm.DB) error {
			link.Stop()
			require.NoError(t, link.Start())
			return tx.Raw("SELECT 1").Scan(new(int)).Error
		}), idempotency.ErrTxAborted)
	})
}
