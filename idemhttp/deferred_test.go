package idemhttp_test

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/idemhttp"
)

func TestDeferResponse_LaterResponseDecidesDisposition(t *testing.T) {
	for _, c := range []struct {
		name          string
		status        int // 0 makes wait panic.
		settle        idemhttp.Disposition
		expectedRetry string
	}{
		{name: "400 is stored", status: 400, expectedRetry: "rendered"},
		{name: "429 is freed", status: 429, expectedRetry: "second run"},
		{name: "500 is abandoned", status: 500, expectedRetry: idemhttp.TypeAbandoned},
		{name: "Settle overrides", status: 500, settle: idemhttp.Free, expectedRetry: "second run"},
		{name: "panic is abandoned", expectedRetry: idemhttp.TypeAbandoned},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				runCount := 0
				handler := guardInMemory(t, func(w http.ResponseWriter, r *http.Request) {
					if runCount++; runCount > 1 {
						http.Error(w, "second run", http.StatusConflict)
						return
					}
					idemhttp.Settle(r, c.settle)
					idemhttp.DeferResponse(w, func(context.Context) idemhttp.Response {
						time.Sleep(time.Second)
						if c.status == 0 {
							panic("in wait")
						}
						return idemhttp.Response{Status: c.status, Body: []byte("rendered")}
					})
				})
				assert.Empty(t, postForm(handler, "k", "").Body.String())
				assert.Contains(t, postForm(handler, "k", "").Body.String(), c.expectedRetry)
			})
		})
	}
}
