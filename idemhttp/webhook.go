package idemhttp

import (
	"cmp"
	"errors"
	"net/http"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/middleware"
)

// NewWebhook returns middleware that commits each event of a sender that redelivers exactly
// once. It is [New] in transaction mode, so the handler writes through [Tx], with these
// differences:
//   - The key is the result of eventID. A request for which that is empty or an error gets 400.
//   - Only a 2xx is stored. Any other status rolls back, so that the redelivery runs.
//   - A redelivery has to repeat only the path, unless o sets Payload.
//
// The scope function names the endpoint and its sender, such as "stripe". Endpoints need
// different scopes, because each may receive the same event. Verify the sender's signature in
// outer middleware, so that a forged event cannot take an ID.
func NewWebhook(
	s *idempotency.Store, scope func(*http.Request) (string, error),
	eventID func(r *http.Request, body []byte) (string, error), o *Options,
) (func(http.Handler) http.Handler, error) {
	g := &guard{Options: *cmp.Or(o, &Options{}), scope: scope, keyName: "event ID", isWebhook: true}
	switch {
	case eventID == nil:
		return nil, errors.New("idemhttp: NewWebhook needs an eventID function, got nil")
	case g.Key != nil || g.Header != "":
		return nil, errors.New("idemhttp: NewWebhook takes the key from eventID, so Options.Key and Options.Header must not be set")
	}
	g.Key, g.Required, g.Transaction = eventID, true, true
	if g.Payload == nil {
		g.Payload = webhookPayload
	}
	return g.build(s)
}

// webhookPayload is the request's path. If two endpoints share a scope by mistake, the second
// then answers 422, where a replay would acknowledge an event that it never handled.
func webhookPayload(r *http.Request, _ []byte) (any, error) { return []byte(sentURL(r).Path), nil }

// requireSuccess returns o, changed to roll back and free the key unless its status is 2xx.
func requireSuccess(o middleware.Outcome) middleware.Outcome {
	if o.Reply != nil && o.Reply.Code/100 != 2 {
		o.Disposition, o.Failure = Free, newStatusError(o.Reply.Code)
	}
	return o
}
