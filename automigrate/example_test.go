package automigrate_test

import (
	"context"
	"errors"
	"fmt"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency/automigrate"
	"github.com/idempotency/idempotency/repository"
)

func Example() {
	ctx := context.Background()
	db, _ := gorm.Open(sqlite.Open("file:example?mode=memory&cache=shared"))
	o := &automigrate.Options{Table: "payment_keys"}

	if drift, ok := errors.AsType[*automigrate.DriftError](automigrate.Verify(ctx, db, o)); ok {
		fmt.Println(drift.Problems[0].What)
	}
	fmt.Println(automigrate.Run(ctx, db, o))
	_, err := repository.New(ctx, db, &repository.Options{Table: o.Table})
	fmt.Println(err)
	// Output:
	// the table does not exist
	// <nil>
	// <nil>
}
