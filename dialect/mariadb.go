package dialect

import "strings"

func init() {
	engines["mariadb"] = engine{
		database: "mysql",
		matches:  func(s Settings) bool { return strings.Contains(s["version"], "MariaDB") },
		adapt: func(d *Dialect) {
			d.countsRows = true
			d.Prepared = []int{1, 2, 4, 8, 16, 32, 64}
			// MariaDB can change a setting for one statement, so no session is changed.
			d.ShortenLockWait, d.RestoreLockWait = "", ""
			d.begin = mariadbBegin(false)
		},
		configure: func(d *Dialect, s Settings, _ SettingsQuery) error {
			d.begin = mariadbBegin(s["wsrep_on"] == "ON")
			return nil
		},
	}
}

// mariadbBegin returns a function that writes the settings of one statement.
func mariadbBegin(isGalera bool) func(b *builder, writes bool) {
	return func(b *builder, writes bool) {
		changed := make([]string, 0, 3)
		if writes {
			// The session's sql_mode may hold SIMULTANEOUS_ASSIGNMENT, under which the
			// conflict clause would leave every key expired.
			changed = append(changed, "sql_mode='STRICT_ALL_TABLES'")
		}
		if writes && !b.InTx {
			changed = append(changed, "innodb_lock_wait_timeout=1")
		}
		if isGalera {
			// The node first applies what the other nodes have committed, so nothing is stale.
			changed = append(changed, "wsrep_sync_wait=7")
		}
		if len(changed) > 0 {
			b.sql("SET STATEMENT ").each(len(changed), func(i int) { b.sql(changed[i]) }).sql(" FOR ")
		}
	}
}
