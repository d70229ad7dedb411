package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/repository/memrepo"
)

type Payment struct {
	ID    uint
	Cents int64
}

type Refund struct{ Key string }

func (r Refund) IdempotencyKey() string { return r.Key }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// open returns a new database with a table of payments, and a store on it.
func open(ctx context.Context) (*gorm.DB, *idempotency.Store) {
	db := must(gorm.Open(sqlite.Open(":memory:")))
	must(db.DB()).SetMaxOpenConns(1)
	must(0, db.AutoMigrate(&Payment{}))
	return db, must(idempotency.Open(ctx, db, &idempotency.Options{TTL: 24 * time.Hour}))
}

func ExampleDoTx() {
	ctx := context.Background()
	_, store := open(ctx)
	for range 2 {
		r, err := idempotency.DoTx(ctx, store.Scope("ann").Scope("pay"), idempotency.Request{Key: "order-42", Payload: 500},
			func(_ context.Context, tx *gorm.DB) (Payment, error) {
				p := Payment{Cents: 500}
				err := tx.Create(&p).Error
				return p, err
			})
		fmt.Println(r.Value.ID, r.Replayed, err)
	}
	// Output:
	// 1 false <nil>
	// 1 true <nil>
}

func ExampleDo() {
	ctx := context.Background()
	_, store := open(ctx)
	for _, cents := range []int{500, 500, 900} {
		r, err := idempotency.Do(ctx, store.Scope("ann").Scope("charge"), idempotency.Request{Key: "order-42", Payload: cents},
			func(context.Context) (string, error) { return "receipt-1", nil })
		fmt.Printf("%q, replayed: %t, mismatch: %t\n", r.Value, r.Replayed, errors.Is(err, idempotency.ErrMismatch))
	}
	// Output:
	// "receipt-1", replayed: false, mismatch: false
	// "receipt-1", replayed: true, mismatch: false
	// "", replayed: false, mismatch: true
}

// A rerun is safe when the downstream API is given the same key on each attempt.
func ExampleDeriveKey() {
	ctx := context.Background()
	_, store := open(ctx)
	for _, failure := range []error{context.DeadlineExceeded, nil} {
		_, err := idempotency.Do(ctx, store, idempotency.Request{Key: "order-42", Rerun: true},
			func(ctx context.Context) (bool, error) {
				fmt.Println("attempt", idempotency.Attempt(ctx), "sends", idempotency.DeriveKey(ctx, "charge")[:8])
				return true, idempotency.Unknown(failure)
			})
		fmt.Println(err)
	}
	// Output:
	// attempt 1 sends b8ca2dc8
	// context deadline exceeded
	// attempt 2 sends b8ca2dc8
	// <nil>
}

func ExampleFinal() {
	ctx := context.Background()
	_, store := open(ctx)
	for range 2 {
		r, err := idempotency.Do(ctx, store.Scope("ann").Scope("charge"), idempotency.Request{Key: "order-42"},
			func(context.Context) (string, error) { return "", idempotency.Final(errors.New("card declined")) })
		fmt.Println(r.Replayed, err)
	}
	// Output:
	// false card declined
	// true card declined
}

func ExampleIntercept() {
	ctx := context.Background()
	_, store := open(ctx)
	refund := idempotency.Intercept(store.Scope("ann").Scope("refund"), func(context.Context, Refund) (string, error) { return "refunded", nil })
	fmt.Println(refund(ctx, Refund{Key: "r-1"}))
	_, err := refund(ctx, Refund{Key: "r-1"})
	fmt.Println(errors.Is(err, idempotency.ErrConflict))
	// Output:
	// refunded <nil>
	// true
}

// A store in memory suits unit tests.
func ExampleNew() {
	ctx := context.Background()
	store := must(idempotency.New(memrepo.New(nil), nil))
	fmt.Println(store.Store(ctx, "aBc123"))
	fmt.Println(store.Exists(ctx, "aBc123"))
	fmt.Println(store.Exists(ctx, "ABC123"))
	// Output:
	// <nil>
	// true <nil>
	// false <nil>
}

// Each user and each operation has its own keys, so a refund cannot replay a payment.
func ExampleStore_Scope() {
	ctx := context.Background()
	_, store := open(ctx)
	for _, user := range []string{"ann", "bob", "ann"} {
		fmt.Println(store.Scope(user).Scope("pay").TryReserve(ctx, "order-42"))
	}
	fmt.Println(store.Scope("ann").Scope("refund").TryReserve(ctx, "order-42"))
	// Output:
	// true <nil>
	// true <nil>
	// false <nil>
	// true <nil>
}

func ExampleStore_WithTx() {
	ctx := context.Background()
	db, store := open(ctx)
	for _, failure := range []error{errors.New("rolled back"), nil, nil} {
		_ = db.Transaction(func(tx *gorm.DB) error {
			fmt.Println(store.WithTx(tx).TryReserve(ctx, "order-42"))
			return failure
		})
	}
	// Output:
	// true <nil>
	// true <nil>
	// false <nil>
}

func ExampleStore_ReserveAll() {
	ctx := context.Background()
	_, store := open(ctx)
	fmt.Println(store.ReserveAll(ctx, []string{"m1", "m2", "m1"}))
	// Output: [new new conflict] <nil>
}

// An operator finds the abandoned keys, learns what happened, and ends them.
func ExampleStore_MarkDone() {
	ctx := context.Background()
	_, store := open(ctx)
	charge := func(context.Context) (string, error) { return "", idempotency.Unknown(context.DeadlineExceeded) }
	_, _ = idempotency.Do(ctx, store, idempotency.Request{Key: "order-42"}, charge)

	for r, err := range store.List(ctx, idempotency.StatusAbandoned) {
		fmt.Println(r.Key, err, store.MarkDone(ctx, r.Key, idempotency.Raw(`"receipt-1"`)))
	}
	fmt.Println(must(store.Get(ctx, "order-42")).Status)
	fmt.Println(must(idempotency.Do(ctx, store, idempotency.Request{Key: "order-42"}, charge)).Value)
	// Output:
	// order-42 <nil> <nil>
	// done
	// receipt-1
}

func ExampleStore_Purge() {
	ctx, now := context.Background(), time.Now()
	repo := memrepo.New(&memrepo.Options{Clock: func() time.Time { return now }})
	store := must(idempotency.New(repo, &idempotency.Options{TTL: time.Hour}))
	must(store.ReserveAll(ctx, []string{"m1", "m2"}))
	now = now.Add(2 * time.Hour)
	fmt.Println(store.Purge(ctx)) // A store that is being written to also does this by itself.
	// Output: 2 <nil>
}

func ExampleObserver() {
	store := must(idempotency.New(memrepo.New(nil), &idempotency.Options{
		Observer: func(ctx context.Context, call string) (context.Context, func(idempotency.Outcome)) {
			return ctx, func(o idempotency.Outcome) { fmt.Println(call, o) }
		},
	}))
	for range 2 {
		must(store.TryReserve(context.Background(), "order-42"))
	}
	// Output:
	// TryReserve new
	// TryReserve conflict
}
