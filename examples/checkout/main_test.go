package main

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestMain lets the test binary be the service, when the demonstration starts it as one.
func TestMain(m *testing.M) {
	if slices.Contains(os.Args, "-provider") {
		main()
		return
	}
	m.Run()
}

const paidOrder = `201 {"id":1,"customer":"ann","cents":500,"status":"paid","payment":"pi_1"}`

func TestRunDemo_ChargesAndPublishesEachPaidOrderOnce(t *testing.T) {
	t.Parallel()
	var out strings.Builder
	require.NoError(t, runDemo(t.Context(), &out))
	assert.Equal(t, `a purchase gets: no response
killed in mid-payment: orders [pending], charges 1, events 0, receipts 0
restarted, with no retry: orders [paid], charges 1, events 1, receipts 1
a late retry gets: `+paidOrder+`
a declined card gets: 402 the payment did not succeed
a card with 3-D Secure gets: 202 the payment is pending
after another kill, its webhook gets: 200
a payment that is never confirmed gets: 202 the payment is pending
after its timeout: orders [paid cancelled paid cancelled], charges 2, events 2, receipts 2
`, out.String())
}

const onePaidOrder = "orders [paid], charges 1, events 1, receipts 1"

// startDemo starts the service, which is killed after its first request for killPath.
func startDemo(t *testing.T, killPath string) (context.Context, *demo) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	d, err := newDemo(ctx)
	require.NoError(t, err)
	t.Cleanup(d.close)
	require.NoError(t, d.startService(ctx, time.Hour, killPath))
	return ctx, d
}

func TestOrderPaid_KillRepeatsNoEventOrReceipt(t *testing.T) {
	t.Parallel()
	for _, path := range []string{"/events", "/mail"} {
		t.Run(path[1:], func(t *testing.T) {
			t.Parallel()
			ctx, d := startDemo(t, path)
			d.sendPurchase(ctx, "cart-1", "pm_card_visa")
			select {
			case <-d.killed:
			case <-ctx.Done():
				require.FailNow(t, "the service sent no request for "+path)
			}
			require.NoError(t, d.startService(ctx, time.Hour, ""))
			assert.Equal(t, onePaidOrder, d.waitForFinalState(ctx))
			assert.Equal(t, paidOrder, d.sendPurchase(ctx, "cart-1", "pm_card_visa"))
		})
	}
}

func TestCheckout_ReplaysDeclineAndRejectsReusedKey(t *testing.T) {
	t.Parallel()
	ctx, d := startDemo(t, "")
	for range 2 {
		assert.Equal(t, "402 the payment did not succeed", d.sendPurchase(ctx, "cart-1", declinedCard))
	}
	assert.Regexp(t, "^422 ", d.sendPurchase(ctx, "cart-1", "pm_card_visa"))
	assert.Regexp(t, "^400 ", d.sendPurchase(ctx, "", "pm_card_visa"))
	assert.Equal(t, "orders [cancelled], charges 0, events 0, receipts 0", d.formatState())
}

func TestWebhook_RejectsBadSignatureAndAcceptsDuplicate(t *testing.T) {
	t.Parallel()
	ctx, d := startDemo(t, "")
	require.Regexp(t, "^202 ", d.sendPurchase(ctx, "cart-1", pendingCard))
	event := d.provider.confirmIntent("pi_1")
	assert.Regexp(t, "^400 ", d.sendWebhook(ctx, event, "another secret"))
	assert.Regexp(t, "^202 ", d.sendPurchase(ctx, "cart-1", pendingCard))
	for range 2 {
		assert.Equal(t, "200", d.sendWebhook(ctx, event, webhookSecret))
	}
	assert.Equal(t, onePaidOrder, d.waitForFinalState(ctx))
}

func TestCheckout_CancellationKeepsPaymentThatHasSucceeded(t *testing.T) {
	t.Parallel()
	ctx, d := startDemo(t, "")
	require.Regexp(t, "^202 ", d.sendPurchase(ctx, "cart-1", pendingCard))
	d.provider.confirmIntent("pi_1") // Its webhook is lost.
	require.NoError(t, d.store.Scope("ann").Scope("checkout").FailStep(ctx, "cart-1", "confirm", errors.New("cancelled by support")))
	assert.Equal(t, onePaidOrder, d.waitForFinalState(ctx))
}
