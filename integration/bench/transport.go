package main

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/httptest"

	"github.com/idempotency/idempotency/idemhttp"
)

// compareTransports posts to a handler that uses no store, with and without idemhttp's transport.
func compareTransports(r *rig) (ours, baseline op) {
	server := httptest.NewServer(http.HandlerFunc(r.pay))
	r.later(server.Close)
	newBase := func() *http.Transport { return &http.Transport{MaxIdleConnsPerHost: 64} }
	postThrough := func(transport http.RoundTripper) op {
		client := &http.Client{Transport: transport}
		return func(ctx context.Context) error {
			response, err := client.Do(must(http.NewRequestWithContext(ctx, http.MethodPost, server.URL, bytes.NewReader(r.request))))
			if err != nil {
				return err
			}
			defer response.Body.Close()
			body, err := io.ReadAll(response.Body)
			return expect(bytes.Equal(body, r.response), err)
		}
	}
	return postThrough(idemhttp.NewTransport(newBase(), nil)), postThrough(newBase())
}
