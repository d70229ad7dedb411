package web

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/stripe/stripe-go/v87"

	"github.com/idempotency/idempotency/idemhttp"
)

const webhookSecret = "whsec_test"

// webhookSender signs an event as one provider does, and returns the request line and headers.
type webhookSender func(secret, eventID, body string) (line string, headers []string)

func signAsStripe(secret, _, body string) (string, []string) {
	signed := stripe.GenerateTestSignedPayload(&stripe.UnsignedPayload{Payload: []byte(body), Secret: secret})
	return "POST /stripe", []string{"Stripe-Signature: " + signed.Header}
}

func signAsStandard(secret, eventID, body string) (string, []string) {
	now := time.Now()
	signature := must(must(standardwebhooks.NewWebhookRaw([]byte(secret))).Sign(eventID, now, []byte(body)))
	return "POST /billing", []string{"Webhook-Id: " + eventID, fmt.Sprint("Webhook-Timestamp: ", now.Unix()), "Webhook-Signature: " + signature}
}

func TestWebhook_SignedEventsCommitOnce(t *testing.T) {
	for _, sender := range []struct {
		name string
		sign webhookSender
	}{{"Stripe", signAsStripe}, {"Standard Webhooks", signAsStandard}} {
		t.Run(sender.name, func(t *testing.T) {
			r, mux := newRig(t), http.NewServeMux()
			require.NoError(t, r.db.AutoMigrate(&Payment{}))
			require.NoError(t, mountStripe(mux, r.store, webhookSecret))
			require.NoError(t, mountStandard(mux, r.store, must(standardwebhooks.NewWebhookRaw([]byte(webhookSecret)))))
			r.url = serve(t, mux)
			var attempt atomic.Int32
			deliver := func(secret, eventID string, cents int) response {
				body := fmt.Sprintf(`{"id":%q,"attempt":%d,"data":{"object":{"charge":"ch_1","amount":%d}}}`, eventID, attempt.Add(1), cents)
				line, headers := sender.sign(secret, eventID, body)
				return r.send(line, body, append(headers, "Idempotency-Key", "Content-Type: application/json")...)
			}
			requireRefunded := func(expected int64) {
				t.Helper()
				var payment Payment
				require.NoError(t, r.db.Take(&payment).Error)
				require.Equal(t, expected, payment.Refunded)
			}

			require.Equal(t, 404, deliver(webhookSecret, "evt_1", 100).status, "the refund arrives before its payment")
			require.NoError(t, r.db.Create(&Payment{ID: "ch_1"}).Error)
			require.Equal(t, 200, deliver(webhookSecret, "evt_2", 20).status)
			r.replays(deliver(webhookSecret, "evt_1", 100), deliver(webhookSecret, "evt_1", 100))
			requireRefunded(120)

			require.Equal(t, 400, deliver("another secret", "evt_3", 9000).status)
			var wg sync.WaitGroup
			for range 8 {
				wg.Go(func() { assert.Equal(t, 200, deliver(webhookSecret, "evt_3", 3).status) })
			}
			wg.Wait()
			require.Equal(t, 400, deliver(webhookSecret, "", 9000).status)
			requireRefunded(123)
		})
	}
}

func TestWebhook_OnlySuccessIsStored(t *testing.T) {
	eachStackInMode(t, true, func(r *rig) {
		r.eventID = parseEventID
		r.start(idemhttp.Options{}, obey, recovery, once)
		deliver := func(body, action string) response {
			return r.send("POST /pay/7", body, "Idempotency-Key", "Do: "+action)
		}
		for _, c := range []struct {
			action string
			status int
		}{{"fail", 500}, {"panic", 500}, {"answer 302", 302}, {"answer 400", 400}, {"answer 404", 404}, {"reject 409", 409}} {
			assert.Equal(r, c.status, deliver(`{"id":"evt_1"}`, c.action).status, c.action)
		}
		r.committed(0)
		r.replays(deliver(`{"id":"evt_1","attempt":7}`, ""), deliver(`{"id":"evt_1","attempt":8}`, ""))

		r.refuses(deliver(`{}`, ""), idemhttp.TypeMissingKey)
		r.refuses(deliver(`not JSON`, ""), idemhttp.TypeInvalidKey)
		r.refuses(deliver(`{"id":"`+strings.Repeat("x", 501)+`"}`, ""), idemhttp.TypeInvalidKey)
		assert.EqualValues(r, 7, r.runs.Load())
		r.committed(1)
	})
}
