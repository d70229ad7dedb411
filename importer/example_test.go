package importer_test

import (
	"context"
	"fmt"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/importer"
)

func ExampleRun() {
	ctx := context.Background()
	db, _ := gorm.Open(sqlite.Open("file:example?mode=memory&cache=shared"))
	db.Exec("CREATE TABLE seen (id text, at text); INSERT INTO seen VALUES ('order-42', '2025-01-01T10:00:00Z')")
	store, _ := idempotency.Open(ctx, db, nil)

	report, err := importer.Run(ctx, db, store, &importer.Options{Table: "seen", KeyColumn: "id", TimeColumn: "at"})
	fmt.Println(report.Imported, report.Rejected, err)
	fmt.Println(store.TryReserve(ctx, "order-42"))
	// Output:
	// 1 [] <nil>
	// false <nil>
}
