package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

// Purchase is what a customer asks for. It is stored, so that the flow can resume without them.
type Purchase struct {
	Customer      string `json:"customer"`
	Key           string `json:"key"` // The provider's webhook returns it, to identify the flow.
	Cents         int64  `json:"cents"`
	PaymentMethod string `json:"payment_method"`
}

// Order is a row in the shop's database.
type Order struct {
	ID       uint   `json:"id"`
	Customer string `json:"customer"`
	Cents    int64  `json:"cents"`
	Status   string `json:"status"` // It is "pending", and then "paid" or "cancelled".
	Payment  string `json:"payment"`
}

// errNotPaid is the result of a checkout whose payment was declined, cancelled or never confirmed.
var errNotPaid = errors.New("the payment did not succeed")

type service struct {
	store          *idempotency.Store
	client         *providerClient
	confirmTimeout time.Duration

	checkout  *idempotency.Flow[Purchase, Order]
	orderPaid *idempotency.Flow[Order, struct{}]
}

func newService(store *idempotency.Store, client *providerClient, confirmTimeout time.Duration) *service {
	s := &service{store: store, client: client, confirmTimeout: confirmTimeout}
	s.checkout = idempotency.NewFlow("checkout", s.runCheckout)
	s.orderPaid = idempotency.NewFlow("order paid", s.announceOrder)
	return s
}

// runCheckout is the checkout flow. After a crash it runs again from the top, and each
// completed step returns what it returned before. So every effect is inside a step.
func (s *service) runCheckout(ctx context.Context, p Purchase) (Order, error) {
	order, err := idempotency.StepTx(ctx, "create order", func(_ context.Context, tx *gorm.DB) (Order, error) {
		order := Order{Customer: p.Customer, Cents: p.Cents, Status: "pending"}
		err := tx.Create(&order).Error
		return order, err
	})
	if err != nil {
		return Order{}, err
	}

	payment, err := idempotency.Step(ctx, "charge", func(ctx context.Context, key string) (Payment, error) {
		return s.client.createPayment(ctx, key, p)
	})
	if err == nil && !payment.Succeeded {
		payment, err = s.awaitConfirmation(ctx, payment.ID)
	}
	// A step after an error runs only if that error is Final. So an order is never cancelled
	// while the flow waits, or while the outcome of its charge is unknown.
	if err != nil {
		return Order{}, s.cancelOrder(ctx, order)
	}

	order.Status, order.Payment = "paid", payment.ID
	return idempotency.StepTx(ctx, "mark paid", func(ctx context.Context, tx *gorm.DB) (Order, error) {
		if err := tx.Save(&order).Error; err != nil {
			return Order{}, err
		}
		_, err := s.orderPaid.Start(ctx, s.store.Scope(order.Customer), fmt.Sprint(order.ID), order)
		return order, err
	})
}

// awaitConfirmation waits for the provider's webhook. If none arrives in time, or if the step
// is failed, it cancels the payment, which may have succeeded in the meantime.
func (s *service) awaitConfirmation(ctx context.Context, paymentID string) (Payment, error) {
	payment, err := idempotency.Await[Payment](ctx, "confirm", s.confirmTimeout)
	if err == nil {
		return payment, nil
	}
	return idempotency.Step(ctx, "cancel payment", func(ctx context.Context, key string) (Payment, error) {
		return s.client.cancelPayment(ctx, key, paymentID)
	})
}

// cancelOrder compensates for "create order", and returns the flow's error.
func (s *service) cancelOrder(ctx context.Context, order Order) error {
	_, err := idempotency.StepTx(ctx, "cancel order", func(_ context.Context, tx *gorm.DB) (struct{}, error) {
		return struct{}{}, tx.Model(&order).Update("status", "cancelled").Error
	})
	if err != nil {
		return err
	}
	return idempotency.Final(errNotPaid)
}

// announceOrder is the flow that runs after a paid order has been committed.
func (s *service) announceOrder(ctx context.Context, order Order) (struct{}, error) {
	_, err := idempotency.Step(ctx, "publish", func(ctx context.Context, key string) (struct{}, error) {
		return struct{}{}, s.client.post(ctx, "/events", key, fmt.Sprintf("order %d paid", order.ID))
	})
	if err != nil {
		return struct{}{}, err
	}
	// The mail service cannot recognise a duplicate, so it is called at most once.
	_, err = idempotency.StepOnce(ctx, "send receipt", func(ctx context.Context) (struct{}, error) {
		return struct{}{}, s.client.post(ctx, "/mail", "", fmt.Sprintf("Thank you for order %d.", order.ID))
	})
	if errors.Is(err, idempotency.ErrAbandoned) {
		log.Printf("order %d may have no receipt", order.ID)
		return struct{}{}, nil
	}
	return struct{}{}, err
}
