package integration

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

// txFunc is an fn of DoTx or StepTx that has no result.
type txFunc = func(context.Context, *gorm.DB) error

// inStepTx runs fn as the only step of a flow under key, and returns the flow's error.
func inStepTx(ctx context.Context, s *idempotency.Store, key string, fn txFunc) error {
	_, err := idempotency.NewFlow("flow", func(ctx context.Context, _ int) (int, error) {
		return idempotency.StepTx(ctx, "step", func(ctx context.Context, tx *gorm.DB) (int, error) { return 1, fn(ctx, tx) })
	}).Do(ctx, s, key, 0)
	return err
}

// txCalls are the calls that run fn in a transaction which the store begins.
var txCalls = []struct {
	name string
	run  func(context.Context, *idempotency.Store, string, txFunc) error
}{{"DoTx", inDoTx}, {"StepTx", inStepTx}}

func selectIDs(t *testing.T, db *gorm.DB, table string) []int {
	ids := []int{}
	require.NoError(t, db.Table(table).Order("id").Pluck("id", &ids).Error)
	return ids
}

func TestDoTx_NestedTransactionRollsBackUnderCancelledContext(t *testing.T) {
	t.Parallel()
	testdb.Each(t, runnableSQL, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		for _, call := range txCalls {
			t.Run(call.name, func(t *testing.T) {
				const orderID, debitID, creditID = 1, 2, 3
				table := appTable(t, b.DB)
				insert := "INSERT INTO " + table + " VALUES (?,0)"
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				err := call.run(ctx, s, "k", func(_ context.Context, tx *gorm.DB) error {
					require.NoError(t, tx.Exec(insert, orderID).Error)
					require.NoError(t, tx.Raw("SELECT 1").Row().Scan(new(int)))
					require.ErrorIs(t, tx.Transaction(func(tx *gorm.DB) error {
						require.NoError(t, tx.Exec(insert, debitID).Error)
						cancel()
						return tx.Exec(insert, creditID).Error
					}), context.Canceled)
					return nil
				})
				assert.NoError(t, err)
				assert.Equal(t, []int{orderID}, selectIDs(t, b.DB, table))
			})
		}
	})
}

func TestDoTx_NothingCommitsAfterFailedRollbackToSavepoint(t *testing.T) {
	t.Parallel()
	testdb.Each(t, runnableSQL, func(t *testing.T, p testdb.Place) {
		s, b := p.Store(t, idempotency.Options{})
		for _, call := range txCalls {
			t.Run(call.name, func(t *testing.T) {
				table := appTable(t, b.DB)
				assert.Error(t, call.run(t.Context(), s, "k", func(_ context.Context, tx *gorm.DB) error {
					require.NoError(t, tx.Exec("INSERT INTO "+table+" VALUES (1,0)").Error)
					tx.Session(&gorm.Session{}).RollbackTo("missing")
					return nil
				}))
				assert.Empty(t, selectIDs(t, b.DB, table))
			})
		}
	})
}
