package main

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"github.com/stripe/stripe-go/v87"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
)

// webhookSecret signs the fake provider's webhooks. A real service reads it from its configuration.
const webhookSecret = "whsec_fake"

// handleCheckout serves POST /checkout. It is not behind idemhttp's middleware, because the flow has the key.
func (s *service) handleCheckout(w http.ResponseWriter, r *http.Request) {
	customer, _, _ := r.BasicAuth() // This stands in for authentication: it trusts the name.
	if customer == "" {
		w.Header().Set("WWW-Authenticate", `Basic realm="shop"`)
		http.Error(w, "send a user name", http.StatusUnauthorized)
		return
	}
	key, err := idemhttp.Key(r)
	if err != nil {
		idemhttp.Error(w, r, err)
		return
	}
	var p Purchase
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 4096)).Decode(&p); err != nil || p.Cents <= 0 || p.PaymentMethod == "" {
		http.Error(w, `send {"cents": a positive whole number, "payment_method": its ID}`, http.StatusBadRequest)
		return
	}
	p.Customer, p.Key = customer, key

	result, err := s.checkout.Do(r.Context(), s.store.Scope(customer), key, p)
	if result.Replayed {
		w.Header().Set("Idempotent-Replayed", "true")
	}
	switch {
	case errors.Is(err, idempotency.ErrWaiting):
		http.Error(w, "the payment is pending", http.StatusAccepted)
	case errors.Is(err, errNotPaid):
		http.Error(w, errNotPaid.Error(), http.StatusPaymentRequired)
	case err != nil:
		idemhttp.Error(w, r, err)
	default:
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusCreated)
		_ = json.NewEncoder(w).Encode(result.Value) // This fails only if the client has disconnected.
	}
}

// handleWebhook serves POST /webhook, where the provider reports the outcome of a payment.
func (s *service) handleWebhook(w http.ResponseWriter, r *http.Request) {
	event, intent, err := readSignedEvent(w, r)
	if err != nil {
		http.Error(w, "the event or its signature is invalid", http.StatusBadRequest)
		return
	}
	if intent.Metadata["key"] == "" {
		return // The event is not about a checkout.
	}
	store, key := s.store.Scope(intent.Metadata["customer"]), intent.Metadata["key"]
	switch event.Type {
	case stripe.EventTypePaymentIntentSucceeded:
		err = s.checkout.CompleteStep(r.Context(), store, key, "confirm", Payment{ID: intent.ID, Succeeded: true})
	case stripe.EventTypePaymentIntentPaymentFailed:
		err = s.checkout.FailStep(r.Context(), store, key, "confirm", errNotPaid)
	}
	if err != nil && !errors.Is(err, idempotency.ErrConflict) {
		idemhttp.Error(w, r, err) // The provider sends the event again.
	}
}

// readSignedEvent verifies the request's signature, and decodes its event and payment.
func readSignedEvent(w http.ResponseWriter, r *http.Request) (event stripe.Event, intent stripe.PaymentIntent, err error) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 64<<10))
	if err != nil {
		return event, intent, err
	}
	event, err = stripe.ConstructEvent(body, r.Header.Get("Stripe-Signature"), webhookSecret)
	if err != nil || event.Data == nil {
		return event, intent, err
	}
	err = json.Unmarshal(event.Data.Raw, &intent)
	return event, intent, err
}
