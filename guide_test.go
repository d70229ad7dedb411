package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

// The examples in this file are the code of the guides in docs/.

var (
	ErrDeclined  = errors.New("card declined")
	ErrThrottled = errors.New("too many requests")
	ErrTooLittle = errors.New("the smallest payment is 50 cents")
)

// bank stands in for a payment provider that deduplicates by key. Each call charges and
// then returns the next of its failures, until there are none.
type bank struct {
	failures []error
	charges  map[string]int64
}

func newBank(failures ...error) *bank { return &bank{failures, map[string]int64{}} }

func (b *bank) Charge(_ context.Context, key string, cents int64) (receipt string, err error) {
	if len(b.failures) > 0 {
		err, b.failures = b.failures[0], b.failures[1:]
	}
	if !errors.Is(err, ErrDeclined) && !errors.Is(err, ErrThrottled) {
		b.charges[key] = cents
	}
	return "receipt-1", err
}

func pay(ctx context.Context, store *idempotency.Store, user, key string, cents int64) (Payment, error) {
	request := idempotency.Request{Key: key, Payload: cents}
	r, err := idempotency.DoTx(ctx, store.Scope(user).Scope("pay"), request, func(_ context.Context, tx *gorm.DB) (Payment, error) {
		if cents < 50 {
			return Payment{}, idempotency.Final(ErrTooLittle) // This is stored, so a retry gets it too.
		}
		payment := Payment{Cents: cents}
		err := tx.Create(&payment).Error // Any other error rolls back, so a retry runs.
		return payment, err
	})
	return r.Value, err
}

func Example_transaction() {
	ctx := context.Background()
	_, store := open(ctx)
	for range 2 {
		fmt.Println(pay(ctx, store, "ann", "order-42", 500))
		_, err := pay(ctx, store, "ann", "order-43", 5)
		fmt.Println(errors.Is(err, ErrTooLittle))
	}
	// Output:
	// {1 500} <nil>
	// true
	// {1 500} <nil>
	// true
}

func Example_ownTransaction() {
	ctx := context.Background()
	db, store := open(ctx)
	for range 2 {
		err := db.Transaction(func(tx *gorm.DB) error {
			isNew, err := store.WithTx(tx).Scope("ann").Scope("pay").TryReserve(ctx, "order-42")
			if err != nil || !isNew {
				return err
			}
			return tx.Create(&Payment{Cents: 500}).Error
		})
		fmt.Println(db.Find(&[]Payment{}).RowsAffected, err)
	}
	// Output:
	// 1 <nil>
	// 1 <nil>
}

func charge(ctx context.Context, store *idempotency.Store, provider *bank, user string, request idempotency.Request, cents int64) (string, error) {
	r, err := idempotency.Do(ctx, store.Scope(user).Scope("charge"), request, func(ctx context.Context) (string, error) {
		receipt, err := provider.Charge(ctx, idempotency.DeriveKey(ctx, "charge"), cents)
		switch {
		case errors.Is(err, ErrThrottled): // The provider did nothing.
			return "", idempotency.Retryable(err)
		case errors.Is(err, ErrDeclined): // This outcome is permanent.
			return "", idempotency.Final(err)
		}
		return receipt, idempotency.Unknown(err) // A nil error stays nil.
	})
	return r.Value, err
}

func Example_provider() {
	ctx := context.Background()
	_, store := open(ctx)
	provider := newBank(ErrThrottled, context.DeadlineExceeded)
	for range 3 {
		_, err := charge(ctx, store, provider, "ann", idempotency.Request{Key: "order-42", Payload: 500}, 500)
		fmt.Println(idempotency.ActionFor(err), err)
	}
	request := idempotency.Request{Key: "order-42", Payload: 500, Rerun: true, Label: "charge"}
	fmt.Println(charge(ctx, store, provider, "ann", request, 500))
	fmt.Println(len(provider.charges), "charge")

	// At shutdown, after the last call has returned:
	drainCtx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	if err := store.Drain(drainCtx); err != nil {
		log.Print(err)
	}
	// Output:
	// Redeliver too many requests
	// Redeliver context deadline exceeded
	// DeadLetter idempotency: the key's work was abandoned, and may or may not have happened: "order-42"
	// receipt-1 <nil>
	// 1 charge
}

type Order struct {
	ID     uint
	Cents  int64
	Status string
}

func newCheckout(provider *bank) *idempotency.Flow[int64, uint] {
	return idempotency.NewFlow("checkout", func(ctx context.Context, cents int64) (uint, error) {
		order, err := idempotency.StepTx(ctx, "order", func(_ context.Context, tx *gorm.DB) (Order, error) {
			order := Order{Cents: cents, Status: "pending"}
			err := tx.Create(&order).Error
			return order, err
		})
		if err != nil {
			return 0, err
		}
		_, chargeErr := idempotency.Step(ctx, "charge", func(ctx context.Context, key string) (string, error) {
			receipt, err := provider.Charge(ctx, key, cents)
			if errors.Is(err, ErrDeclined) {
				err = idempotency.Final(err)
			}
			return receipt, err
		})
		status := "paid"
		if chargeErr != nil { // The next step runs only if this error is Final.
			status = "cancelled"
		}
		_, err = idempotency.StepTx(ctx, "record", func(_ context.Context, tx *gorm.DB) (bool, error) {
			return true, tx.Model(&order).Update("status", status).Error
		})
		if err != nil {
			return 0, err
		}
		return order.ID, chargeErr
	})
}

// The provider's reply is lost, and the flow finishes without a retry from its client.
func ExampleNewFlow() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	db, store := open(ctx)
	must(0, db.AutoMigrate(&Order{}))
	provider := newBank(ErrDeclined, context.DeadlineExceeded)

	checkout := newCheckout(provider)
	_, err := checkout.Do(ctx, store.Scope("bob"), "order-41", 900)
	fmt.Println("declined:", errors.Is(err, ErrDeclined))

	_, err = checkout.Do(ctx, store.Scope("ann"), "order-42", 500)
	if errors.Is(err, idempotency.ErrInProgress) {
		fmt.Println("the payment is pending, and may still go through")
	}

	go func() {
		if err := store.Recover(ctx, checkout); err != nil {
			log.Print(err)
		}
	}()

	for must(store.Scope("ann").Scope("checkout").Get(ctx, "order-42")).Status != idempotency.StatusDone {
		time.Sleep(10 * time.Millisecond)
	}
	var orders []Order
	must(0, db.Find(&orders).Error)
	fmt.Println(orders, len(provider.charges), "charge")
	// Output:
	// declined: true
	// the payment is pending, and may still go through
	// [{1 900 cancelled} {2 500 paid}] 1 charge
}

func ExampleStepOnce() {
	ctx := context.Background()
	_, store := open(ctx)
	sendMail := func(context.Context) (string, error) { return "", context.DeadlineExceeded }
	welcome := idempotency.NewFlow("welcome", func(ctx context.Context, _ string) (string, error) {
		id, err := idempotency.StepOnce(ctx, "mail", sendMail)
		if errors.Is(err, idempotency.ErrAbandoned) {
			return "the mail may not have been sent", nil // That is better than sending it twice.
		}
		return id, err
	})
	fmt.Println(must(welcome.Do(ctx, store, "ann", "ann@example.com")).Value)
	// Output: the mail may not have been sent
}
