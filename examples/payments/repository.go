package main

import (
	"cmp"
	"context"

	"gorm.io/gorm"
)

// Payment is a payment that the service has accepted.
type Payment struct {
	ID      uint   `json:"id"`
	Account string `json:"account" gorm:"size:255;index"`
	Cents   int64  `json:"cents"`
}

// LedgerEntry is one side of a payment. The entries of a payment sum to zero.
type LedgerEntry struct {
	ID        uint
	PaymentID uint
	Account   string `gorm:"size:255"`
	Cents     int64
}

type txKey struct{}

func bindTx(ctx context.Context, tx *gorm.DB) context.Context {
	return context.WithValue(ctx, txKey{}, tx)
}

func findTx(ctx context.Context) *gorm.DB {
	tx, _ := ctx.Value(txKey{}).(*gorm.DB)
	return tx
}

// repository stores payments. It does not depend on the idempotency package.
type repository struct{ db *gorm.DB }

// selectDB returns the transaction in ctx, or else the pool.
func (r repository) selectDB(ctx context.Context) *gorm.DB {
	return cmp.Or(findTx(ctx), r.db).WithContext(ctx)
}

// runInTx calls fn in a transaction, or in a savepoint if ctx has a transaction.
func (r repository) runInTx(ctx context.Context, fn func(context.Context) error) error {
	return r.selectDB(ctx).Transaction(func(tx *gorm.DB) error { return fn(bindTx(ctx, tx)) })
}

func (r repository) createPayment(ctx context.Context, payment *Payment) error {
	return r.selectDB(ctx).Create(payment).Error
}

func (r repository) createEntries(ctx context.Context, entries ...LedgerEntry) error {
	return r.selectDB(ctx).Create(&entries).Error
}

func (r repository) listPayments(ctx context.Context, account string) (payments []Payment, err error) {
	err = r.selectDB(ctx).Where("account = ?", account).Order("id DESC").Limit(100).Find(&payments).Error
	return payments, err
}
