package web

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stripe/stripe-go/v87"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
)

// This file holds the code of docs/webhooks.md.

type Payment struct {
	ID       string
	Refunded int64
}

func mountStripe(mux *http.ServeMux, store *idempotency.Store, secret string) error {
	scope := func(*http.Request) (string, error) { return "stripe-refunds", nil }
	once, err := idemhttp.NewWebhook(store, scope, parseEventID, nil)
	if err != nil {
		return err
	}
	verify := func(body []byte, h http.Header) error {
		return stripe.ValidatePayload(body, h.Get("Stripe-Signature"), secret)
	}
	mux.Handle("POST /stripe", requireSignature(verify, once(http.HandlerFunc(recordRefund))))
	return nil
}

func mountStandard(mux *http.ServeMux, store *idempotency.Store, webhook *standardwebhooks.Webhook) error {
	scope := func(*http.Request) (string, error) { return "billing-refunds", nil }
	eventID := func(r *http.Request, _ []byte) (string, error) { return r.Header.Get("Webhook-Id"), nil }
	once, err := idemhttp.NewWebhook(store, scope, eventID, nil)
	if err != nil {
		return err
	}
	mux.Handle("POST /billing", requireSignature(webhook.Verify, once(http.HandlerFunc(recordRefund))))
	return nil
}

func parseEventID(_ *http.Request, body []byte) (string, error) {
	var event struct{ ID string }
	err := json.Unmarshal(body, &event)
	return event.ID, err
}

func requireSignature(verify func([]byte, http.Header) error, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 1<<20))
		if err != nil || verify(body, r.Header) != nil {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		next.ServeHTTP(w, r)
	})
}

func recordRefund(w http.ResponseWriter, r *http.Request) {
	var event struct {
		Data struct{ Object stripe.Refund }
	}
	if err := json.NewDecoder(r.Body).Decode(&event); err != nil || event.Data.Object.Charge == nil {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	refund := event.Data.Object

	update := idemhttp.Tx(r).Model(&Payment{}).Where("id = ?", refund.Charge.ID).
		Update("refunded", gorm.Expr("refunded + ?", refund.Amount))
	switch {
	case update.Error != nil:
		w.WriteHeader(http.StatusInternalServerError)
	case update.RowsAffected == 0: // The payment's event has not arrived yet.
		w.WriteHeader(http.StatusNotFound)
	}
}
