package dialect

import "strings"

// This engine follows YugabyteDB's documentation, and has not been run.
func init() {
	engines["yugabytedb"] = engine{
		database: "postgres",
		matches:  func(s Settings) bool { return strings.Contains(s["version"], "-YB-") },
		adapt: func(d *Dialect) {
			removePostgresInternals(d)
			// Without ASC an index is hashed, and listing and purging would scan the table for each page.
			d.indexOrder = " ASC"
		},
	}
}
