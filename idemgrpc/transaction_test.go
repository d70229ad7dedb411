package idemgrpc_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemgrpc"
)

func TestTransaction_WriteIsInTransactionOrRejected(t *testing.T) {
	var r *rig
	r = newRig(t, &idemgrpc.Options{Transaction: true}, func(ctx context.Context) {
		assert.ErrorIs(t, r.db.WithContext(ctx).Create(&charge{}).Error, idempotency.ErrOutsideTx)
		assert.NoError(t, idempotency.Tx(ctx).Create(&charge{}).Error)
	})
	assert.Equal(t, "Internal HANDLER", r.send("k", "code", "13"))
	assert.Equal(t, "run 2", r.send("k"))
	assert.Equal(t, "run 2 again", r.send("k"))
	var rowCount int64
	require.NoError(t, r.db.Model(&charge{}).Count(&rowCount).Error)
	assert.EqualValues(t, 2, rowCount, "the rig inserts one row and the handler another")
}
