package main

import (
	"context"
	"log"
	"time"
)

// revenueAccount is credited with every payment.
const revenueAccount = "revenue"

// service holds the business rules. It depends on neither GORM nor the idempotency package.
type service struct {
	repository repository
	delay      time.Duration
}

// createPayment records a payment together with its ledger entries.
func (s service) createPayment(ctx context.Context, account string, cents int64) (Payment, error) {
	payment := Payment{Account: account, Cents: cents}
	err := s.repository.runInTx(ctx, func(ctx context.Context) error {
		if err := s.repository.createPayment(ctx, &payment); err != nil {
			return err
		}
		log.Printf("payment %d is waiting for its commit", payment.ID)
		time.Sleep(s.delay)
		return s.repository.createEntries(ctx,
			LedgerEntry{PaymentID: payment.ID, Account: account, Cents: -cents},
			LedgerEntry{PaymentID: payment.ID, Account: revenueAccount, Cents: cents})
	})
	return payment, err
}

func (s service) listPayments(ctx context.Context, account string) ([]Payment, error) {
	return s.repository.listPayments(ctx, account)
}
