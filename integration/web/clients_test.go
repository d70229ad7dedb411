package web

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-resty/resty/v2"
	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/stripe/stripe-go/v87"

	"github.com/idempotency/idempotency/idemhttp"
)

// A retryingClient posts to url with a key, retries in its own way, and returns the "id"
// of the last response.
type retryingClient func(t *testing.T, url string) (string, error)

func idOf(body []byte) (string, error) {
	var got struct{ ID string }
	if err := json.Unmarshal(body, &got); err != nil || got.ID == "" {
		return "", fmt.Errorf("the last response was %q", body)
	}
	return got.ID, nil
}

func postWith(ctx context.Context, c *http.Client, url string) (string, error) {
	request := must(http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader("amount=500")))
	request.Header.Set("Idempotency-Key", "k")
	got, err := c.Do(request)
	if err != nil {
		return "", err
	}
	defer got.Body.Close()
	return idOf(must(io.ReadAll(got.Body)))
}

var retryingClients = map[string]retryingClient{
	"retryablehttp": func(t *testing.T, url string) (string, error) {
		c := retryablehttp.NewClient()
		c.Logger, c.RetryWaitMin = nil, time.Millisecond
		return postWith(t.Context(), c.StandardClient(), url)
	},
	"resty": func(_ *testing.T, url string) (string, error) {
		got, err := resty.New().SetRetryCount(3).R().SetHeader("Idempotency-Key", "k").SetBody("amount=500").Post(url)
		if err != nil {
			return "", err
		}
		return idOf(got.Body())
	},
	"stripe": func(t *testing.T, url string) (string, error) {
		// It makes up its own key. It would also retry a 409, so it is given only one retry.
		backends := stripe.NewBackendsWithConfig(&stripe.BackendConfig{
			URL: &url, MaxNetworkRetries: new(int64(1)), HTTPClient: client, EnableTelemetry: new(false),
			LeveledLogger: &stripe.LeveledLogger{Level: stripe.LevelNull},
		})
		intent, err := stripe.NewClient("sk_test_none", stripe.WithBackends(backends)).
			V1PaymentIntents.Create(t.Context(), &stripe.PaymentIntentCreateParams{Amount: new(int64(500))})
		return intent.ID, err
	},
	"curl": func(t *testing.T, url string) (string, error) {
		if _, err := exec.LookPath("curl"); err != nil {
			t.Skip("curl is not installed")
		}
		body, err := exec.CommandContext(t.Context(), "curl", "-q", "--silent", "--noproxy", "*", "--retry", "3", "--retry-delay", "1",
			"--header", "Idempotency-Key: k", "--header", "Gateway: timeout", "--data", "amount=500", url).Output()
		if err != nil {
			return "", err
		}
		return idOf(body)
	},
	"http.Transport": func(t *testing.T, url string) (string, error) {
		// It resends a keyed request only if a connection that it has used before breaks.
		c := &http.Client{Transport: &http.Transport{}}
		defer c.CloseIdleConnections()
		must(c.Do(must(http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)))).Body.Close()
		return postWith(t.Context(), c, url)
	},
}

// retryDuringHandler serves a handler whose first caller is cut off, and which runs until
// a little after the retry has arrived. It returns what the client ends with.
func retryDuringHandler(t *testing.T, post retryingClient, o *idemhttp.Options) (string, error) {
	r := newRig(t)
	started, retried, finished := make(chan struct{}), make(chan struct{}), make(chan struct{})
	pay := must(idemhttp.New(r.store, idemhttp.SingleTenant, o))(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		run := r.runs.Add(1)
		close(started)
		select {
		case <-retried:
			time.Sleep(300 * time.Millisecond)
		case <-t.Context().Done():
		}
		fmt.Fprintf(w, `{"id":"run %d"}`, run)
	}))
	var posts atomic.Int32
	url := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodPost {
			return
		}
		if n := posts.Add(1); n > 1 {
			if n == 2 {
				close(retried)
			}
			pay.ServeHTTP(w, r)
			return
		}
		// This stands for a gateway that gives up on the first request while it still runs.
		go func() {
			defer close(finished)
			pay.ServeHTTP(httptest.NewRecorder(), r)
		}()
		if <-started; r.Header.Get("Gateway") == "timeout" { // curl does not retry a broken connection.
			w.WriteHeader(http.StatusGatewayTimeout)
			return
		}
		panic(http.ErrAbortHandler)
	}))
	t.Cleanup(func() {
		if posts.Load() > 0 {
			<-finished
			assert.EqualValues(t, 1, r.runs.Load())
		}
	})
	return post(t, url)
}

func TestEachClientEndsWithTheFirstResponse(t *testing.T) {
	for name, post := range retryingClients {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			id, err := retryDuringHandler(t, post, nil)
			require.NoError(t, err)
			assert.Equal(t, "run 1", id)
		})
	}
}
