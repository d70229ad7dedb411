package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/stripe/stripe-go/v87"

	"github.com/idempotency/idempotency"
)

var httpClient = &http.Client{Timeout: 30 * time.Second}

// Payment is the state of a payment at the provider. One that has not succeeded is pending.
type Payment struct {
	ID        string `json:"id"`
	Succeeded bool   `json:"succeeded"`
}

// providerClient calls Stripe, an event broker and a mail service. It marks an error Final
// only if that error proves that the customer was not charged.
type providerClient struct {
	stripe  *stripe.Client
	baseURL string
}

func newProviderClient(baseURL string) *providerClient {
	// For Stripe itself, stripe.NewClient(secretKey) is enough.
	backends := stripe.NewBackendsWithConfig(&stripe.BackendConfig{
		URL: new(baseURL), HTTPClient: httpClient, LeveledLogger: &stripe.LeveledLogger{Level: stripe.LevelNull},
	})
	return &providerClient{stripe: stripe.NewClient("sk_test_fake", stripe.WithBackends(backends)), baseURL: baseURL}
}

// createPayment charges the customer. Stripe charges once for each key, however often it is called.
func (c *providerClient) createPayment(ctx context.Context, key string, p Purchase) (Payment, error) {
	params := &stripe.PaymentIntentCreateParams{
		Amount:                    new(p.Cents),
		Currency:                  new("usd"),
		PaymentMethod:             new(p.PaymentMethod),
		AllowedPaymentMethodTypes: stripe.StringSlice([]string{"card"}),
		Confirm:                   new(true),
		Metadata:                  map[string]string{"customer": p.Customer, "key": p.Key},
	}
	params.SetIdempotencyKey(key)
	intent, err := c.stripe.V1PaymentIntents.Create(ctx, params)
	if stripeErr, ok := errors.AsType[*stripe.Error](err); ok && isDecline(stripeErr) {
		return Payment{}, idempotency.Final(errNotPaid)
	}
	if err != nil {
		return Payment{}, err // It is not marked, so the step is retried with the same key.
	}
	return Payment{ID: intent.ID, Succeeded: intent.Status == stripe.PaymentIntentStatusSucceeded}, nil
}

// isDecline reports whether Stripe has permanently rejected the payment.
func isDecline(e *stripe.Error) bool {
	return e.Type == stripe.ErrorTypeCard || e.Code == stripe.ErrorCodeResourceMissing ||
		e.Code == stripe.ErrorCodeAmountTooSmall || e.Code == stripe.ErrorCodeAmountTooLarge
}

// cancelPayment cancels a pending payment and returns errNotPaid. If the payment has already
// succeeded, it returns that payment.
func (c *providerClient) cancelPayment(ctx context.Context, key, paymentID string) (Payment, error) {
	params := &stripe.PaymentIntentCancelParams{}
	params.SetIdempotencyKey(key)
	intent, err := c.stripe.V1PaymentIntents.Cancel(ctx, paymentID, params)
	if stripeErr, ok := errors.AsType[*stripe.Error](err); ok && stripeErr.Code == stripe.ErrorCodePaymentIntentUnexpectedState {
		intent, err = c.stripe.V1PaymentIntents.Retrieve(ctx, paymentID, nil)
	}
	if err != nil {
		return Payment{}, err
	}
	switch intent.Status {
	case stripe.PaymentIntentStatusSucceeded:
		return Payment{ID: paymentID, Succeeded: true}, nil
	case stripe.PaymentIntentStatusCanceled:
		return Payment{}, idempotency.Final(errNotPaid)
	default:
		return Payment{}, fmt.Errorf("payment %s cannot be cancelled in status %s", paymentID, intent.Status)
	}
}

// post sends text to path, with key as its idempotency key unless key is empty.
func (c *providerClient) post(ctx context.Context, path, key, text string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.baseURL+path, strings.NewReader(text))
	if err != nil {
		return idempotency.Retryable(err)
	}
	if key != "" {
		request.Header.Set("Idempotency-Key", key)
	}
	response, err := httpClient.Do(request)
	if err != nil {
		return err // The request may have been processed.
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK {
		return nil
	}
	err = fmt.Errorf("POST %s returned %s", path, response.Status)
	if response.StatusCode == http.StatusTooManyRequests {
		return idempotency.Retryable(err) // The request was not processed.
	}
	return err
}
