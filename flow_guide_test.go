package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

func ExampleFlow_Start() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	db, store := open(ctx)
	must(0, db.AutoMigrate(&Order{}))
	events := make(chan string, 1)
	publish := func(_ context.Context, _ string, orderID uint) error {
		events <- fmt.Sprint("published order ", orderID)
		return nil
	}

	orderPaid := idempotency.NewFlow("order paid", func(ctx context.Context, orderID uint) (bool, error) {
		return idempotency.Step(ctx, "publish", func(ctx context.Context, key string) (bool, error) {
			return true, publish(ctx, key, orderID)
		})
	})
	go func() { must(0, store.Recover(ctx, orderPaid)) }()

	err := db.Transaction(func(tx *gorm.DB) error {
		order := Order{Cents: 500, Status: "paid"}
		if err := tx.Create(&order).Error; err != nil {
			return err
		}
		_, err := orderPaid.Start(ctx, store.WithTx(tx), fmt.Sprint(order.ID), order.ID)
		return err
	})
	fmt.Println(<-events, err)
	// Output: published order 1 <nil>
}

func ExamplePatched() {
	ctx := context.Background()
	_, store := open(ctx)
	screen := func(context.Context, string) (bool, error) {
		fmt.Println("screened")
		return true, nil
	}
	checkout := idempotency.NewFlow("checkout", func(ctx context.Context, cents int) (int, error) {
		if idempotency.Patched(ctx, "fraud screening") {
			if _, err := idempotency.Step(ctx, "screen", screen); err != nil {
				return 0, err
			}
		}
		return cents, nil
	})
	must(checkout.Do(ctx, store.Scope("ann"), "order-42", 500))
	// Output: screened
}

func ExampleAwait() {
	ctx := context.Background()
	_, store := open(ctx)
	transfer := idempotency.NewFlow("transfer", func(ctx context.Context, _ int) (string, error) {
		reference, err := idempotency.Await[string](ctx, "confirm", 72*time.Hour)
		if errors.Is(err, idempotency.ErrAwaitTimeout) {
			return "expired", nil
		}
		return reference, err
	})
	_, err := transfer.Do(ctx, store.Scope("ann"), "order-42", 500)
	fmt.Println("waiting:", errors.Is(err, idempotency.ErrWaiting))

	must(0, transfer.CompleteStep(ctx, store.Scope("ann"), "order-42", "confirm", "REF-7"))
	fmt.Println(must(transfer.Do(ctx, store.Scope("ann"), "order-42", 500)).Value)
	// Output:
	// waiting: true
	// REF-7
}

type tenantKey struct{}

type tenantPropagator struct{}

func (tenantPropagator) Inject(ctx context.Context, values map[string]string) {
	values["tenant"], _ = ctx.Value(tenantKey{}).(string)
}

func (tenantPropagator) Extract(ctx context.Context, values map[string]string) context.Context {
	return context.WithValue(ctx, tenantKey{}, values["tenant"])
}

func ExamplePropagator() {
	ctx := context.Background()
	db, _ := open(ctx)
	store := must(idempotency.Open(ctx, db, &idempotency.Options{Propagators: []idempotency.Propagator{tenantPropagator{}}}))
	invoice := idempotency.NewFlow("invoice", func(ctx context.Context, _ int) (string, error) {
		return fmt.Sprint("tenant ", ctx.Value(tenantKey{})), nil
	})
	must(invoice.Start(context.WithValue(ctx, tenantKey{}, "acme"), store, "invoice-1", 500))
	fmt.Println(must(invoice.Do(ctx, store, "invoice-1", 500)).Value)
	// Output: tenant acme
}
