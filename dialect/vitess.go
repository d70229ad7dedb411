package dialect

import (
	"fmt"
	"strings"

	"github.com/idempotency/idempotency/model"
)

// This engine follows Vitess's documentation and source, and has not been run.
func init() {
	engines["vitess"] = engine{
		database: "mysql",
		matches:  func(s Settings) bool { return strings.Contains(s["version"], "Vitess") },
		adapt: func(d *Dialect) {
			d.Prepared = nil // A literal ID routes a statement to its shard.
			d.update = nil   // The planner cannot join a derived table to a sharded one in an UPDATE.
			d.locate = nil   // DATABASE() names a target, such as keyspace@primary, and not a schema.
			// Each shard commits by itself, which every transaction_mode allows.
			d.CannotSkipLocked = true
			d.deleteUnlocked = func(b *builder, ids []model.ID) {
				b.sql("DELETE /*vt+ MULTI_SHARD_AUTOCOMMIT=1 */ FROM ", b.t.quoted).whereExpired(ids)
			}
		},
		configure: vitessConfigure,
	}
}

func vitessConfigure(d *Dialect, _ Settings, query SettingsQuery) error {
	shards, err := query("SHOW VITESS_SHARDS")
	if err != nil || len(shards) <= 1 {
		return err
	}
	settings, err := query("SELECT 'transaction_mode',@@transaction_mode")
	if err != nil {
		return err
	}
	switch mode := strings.ToUpper(settings["transaction_mode"]); mode {
	case "TWOPC":
	case "SINGLE": // A statement or a transaction that reaches a second shard fails.
		d.MaxRows = 1
	default:
		d.TxError = fmt.Errorf("with %d shards and transaction_mode %s, Vitess can commit a key without its rows, "+
			"or rows without their key: set transaction_mode to TWOPC, or use Do", len(shards), mode)
	}
	return nil
}
