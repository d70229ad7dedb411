package dialect

import "strings"

// This engine follows CockroachDB's documentation, and has not been run.
func init() {
	engines["cockroachdb"] = engine{
		database: "postgres",
		matches:  func(s Settings) bool { return strings.HasPrefix(s["version"], "CockroachDB") },
		adapt: func(d *Dialect) {
			removePostgresInternals(d)
			d.hasNoCollations = true // A column cannot have the collation "C". Text is compared by its bytes anyway.
		},
	}
}
