package sqltx

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestClassifyStatement(t *testing.T) {
	for _, test := range []struct {
		query   string
		kind    statementKind
		isWrite bool
	}{
		{"select 1;", kindDML, false},
		{"(SELECT 1) UNION (SELECT 2)", kindDML, false},
		{"/* a; b */ -- c\n# d\n UPDATE t SET n=1", kindDML, true},
		{"WITH a AS (SELECT n FROM t FOR UPDATE) SELECT * FROM a", kindDML, false},
		{"WITH a AS (DELETE FROM t RETURNING n) SELECT * FROM a", kindDML, true},
		{"WITH a AS (SELECT 1)\nUPDATE t SET n=1 RETURNING n", kindDML, true},
		{"INSERT INTO t VALUES (1); COMMIT", kindOther, true},
		{"/*!50000 COMMIT */", kindOther, false},
		{"/* unterminated SELECT", kindOther, false},
		{"update_balances", kindOther, false},
		{"TRUNCATE t", kindOther, false},
		{"BEGIN NOT ATOMIC SELECT 1; END", kindOther, false},
		{"", kindOther, false},
		{"SAVEPOINT a", kindSavepoint, false},
		{"SAVE TRANSACTION a", kindSavepoint, false},
		{"RELEASE SAVEPOINT a", kindSavepoint, false},
		{"/* a */ ROLLBACK TO SAVEPOINT a", kindRollbackTo, false},
		{"ROLLBACK TRANSACTION a", kindRollbackTo, false},
		{"/* a */ commit", kindTxControl, false},
		{"ROLLBACK WORK;", kindTxControl, false},
		{"ROLLBACK AND CHAIN", kindTxControl, false},
		{"START TRANSACTION READ ONLY", kindTxControl, false},
	} {
		t.Run(test.query, func(t *testing.T) {
			assert.Equal(t, test.kind, classifyStatement(test.query))
			assert.Equal(t, test.isWrite, isWrite(test.query))
		})
	}
}

func TestIsDiagnostic_MatchesOnlyQueriesWithoutEffects(t *testing.T) {
	assert.True(t, isDiagnostic("/* a */ select row_count() AS n;"))
	assert.False(t, isDiagnostic("SELECT ROW_COUNT(), debit(1)"))
	assert.False(t, isDiagnostic("SELECT ROW_COUNT(); DELETE FROM t"))
}
