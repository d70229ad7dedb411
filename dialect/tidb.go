package dialect

import "strings"

func init() {
	engines["tidb"] = engine{
		database: "mysql",
		matches:  func(s Settings) bool { return strings.Contains(s["version"], "-TiDB-") },
		adapt: func(d *Dialect) {
			d.Classify, d.IsTooLarge = tidbFailure, tidbIsTooLarge
			d.InTransaction = mysqlInTransaction(tidbFailure)
			// SKIP LOCKED is accepted, but takes no lock.
			d.CannotSkipLocked = true
			d.readHints = func(read readKind) (hint, suffix string) {
				if read == lockUnlocked {
					return "", " FOR UPDATE NOWAIT"
				}
				return mysqlReadHints(read)
			}
		},
	}
}

// tidbIsTooLarge also recognizes the limit on the size of one row, txn-entry-size-limit.
func tidbIsTooLarge(err error) bool { return mysqlErrorNumber(err) == 8025 || mysqlIsTooLarge(err) }

func tidbFailure(err error) Failure {
	switch mysqlErrorNumber(err) {
	case 1105: // These two have no number of their own.
		if strings.Contains(err.Error(), "lock wait timeout") { // The statement commits by itself.
			return Locked
		}
		if strings.Contains(err.Error(), "pessimistic lock retry limit reached") { // Many transactions contend for a row.
			return Rejected
		}
	case 3572, // NOWAIT found a lock.
		9004: // A lock could not be resolved in time.
		return Locked
	case 8002, 8005, 8022, 9007, // A write conflict.
		8028, // The schema changed during the transaction.
		8229: // The transaction's locks have expired.
		return Rejected
	case 9001, 9002, 9003, 9005, 9008, 9010, 9011, // PD, TiKV or a region is unreachable, busy or moving.
		8027: // The node's copy of the schema is out of date.
		return Disconnected
	}
	return mysqlFailure(err)
}
