package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"

	"github.com/stripe/stripe-go/v87"
)

// The payment methods that do not succeed at once.
const (
	declinedCard = "pm_card_chargeDeclined"
	pendingCard  = "pm_card_authenticationRequired"
)

// fakeProvider is a fake of Stripe's payment intents, an event broker and a mail service.
type fakeProvider struct {
	// afterRequest is called when a request has been processed, before its response is sent.
	afterRequest func(path string)

	mu                       sync.Mutex
	responses                map[string]cachedResponse // The index is the idempotency key.
	intents                  map[string]*paymentIntent // The index is the ID.
	eventCount, receiptCount int
}

type paymentIntent struct {
	ID       string            `json:"id"`
	Status   string            `json:"status"`
	Metadata map[string]string `json:"metadata"`
}

// cachedResponse is a response that the provider repeats for the same key and request.
type cachedResponse struct {
	request string
	status  int
	body    string
}

func newFakeProvider(afterRequest func(path string)) *fakeProvider {
	return &fakeProvider{afterRequest: afterRequest, responses: map[string]cachedResponse{}, intents: map[string]*paymentIntent{}}
}

func (p *fakeProvider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	r.Body = http.MaxBytesReader(w, r.Body, 4096)
	if err := r.ParseForm(); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	status, body := p.processOnce(r)
	p.afterRequest(r.URL.Path)
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = io.WriteString(w, body) //nolint:gosec // The body is JSON, and is served as that.
}

// processOnce processes r, unless it has seen r's idempotency key before.
func (p *fakeProvider) processOnce(r *http.Request) (status int, body string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	key, request := r.Header.Get("Idempotency-Key"), r.URL.Path+"?"+r.Form.Encode()
	if cached, ok := p.responses[key]; ok && key != "" {
		if cached.request != request {
			return http.StatusBadRequest, `{"error":{"type":"idempotency_error"}}`
		}
		return cached.status, cached.body
	}
	status, body = p.process(r.URL.Path, r.Form)
	p.responses[key] = cachedResponse{request, status, body}
	return status, body
}

func (p *fakeProvider) process(path string, form url.Values) (status int, body string) {
	switch path {
	case "/events":
		p.eventCount++
		return http.StatusOK, "{}"
	case "/mail":
		p.receiptCount++
		return http.StatusOK, "{}"
	case "/v1/payment_intents":
		return p.createIntent(form)
	}
	id, isCancel := strings.CutSuffix(strings.TrimPrefix(path, "/v1/payment_intents/"), "/cancel")
	intent := p.intents[id]
	switch {
	case intent == nil:
		return http.StatusNotFound, `{"error":{"type":"invalid_request_error","code":"resource_missing"}}`
	case isCancel && intent.Status != "requires_action":
		return http.StatusBadRequest, `{"error":{"type":"invalid_request_error","code":"payment_intent_unexpected_state"}}`
	case isCancel:
		intent.Status = "canceled"
	}
	return http.StatusOK, intent.encode()
}

func (p *fakeProvider) createIntent(form url.Values) (status int, body string) {
	intent := &paymentIntent{
		ID: fmt.Sprint("pi_", len(p.intents)+1), Status: "succeeded",
		Metadata: map[string]string{"customer": form.Get("metadata[customer]"), "key": form.Get("metadata[key]")},
	}
	switch form.Get("payment_method") {
	case declinedCard:
		return http.StatusPaymentRequired, `{"error":{"type":"card_error","code":"card_declined"}}`
	case pendingCard:
		intent.Status = "requires_action"
	}
	p.intents[intent.ID] = intent
	return http.StatusOK, intent.encode()
}

func (i *paymentIntent) encode() string {
	data, _ := json.Marshal(i) // Strings always encode.
	return string(data)
}

// confirmIntent makes a pending payment succeed, and returns the webhook event that reports it.
func (p *fakeProvider) confirmIntent(id string) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.intents[id].Status = "succeeded"
	return fmt.Appendf(nil, `{"object":"event","api_version":%q,"type":"payment_intent.succeeded","data":{"object":%s}}`,
		stripe.APIVersion, p.intents[id].encode())
}

// formatCounts returns the numbers of charges, published events and receipts.
func (p *fakeProvider) formatCounts() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	chargeCount := 0
	for _, intent := range p.intents {
		if intent.Status == "succeeded" {
			chargeCount++
		}
	}
	return fmt.Sprintf("charges %d, events %d, receipts %d", chargeCount, p.eventCount, p.receiptCount)
}
