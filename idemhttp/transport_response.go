package idemhttp

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/outbound"
)

// maxPrefetch is the number of bytes of a response body that the transport reads itself.
const maxPrefetch = 1 << 20

// classifyResponse decides whether the request that got response is retried.
func classifyResponse(response *http.Response) outbound.Decision {
	var shouldRetry bool
	switch response.StatusCode {
	case http.StatusTooManyRequests, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		shouldRetry = true
	case http.StatusConflict:
		// A server with its own Options.Problem sends no type, but still sets Retry-After.
		problemType := readProblemType(response)
		shouldRetry = problemType == TypeInProgress || problemType == "" && response.Header.Get("Retry-After") != ""
	}
	if !shouldRetry || isReplay(response) { // Every retry would get the same replay.
		return outbound.Decision{}
	}
	return outbound.Decision{ShouldRetry: true, MinDelay: parseRetryAfter(response.Header)}
}

func isReplay(response *http.Response) bool {
	return response.Header.Get("Idempotent-Replayed") == "true"
}

// parseRetryAfter returns the delay in the Retry-After header, or 0. A date is compared with
// the Date header if there is one, so that clock skew does not change the delay.
func parseRetryAfter(header http.Header) time.Duration {
	value := header.Get("Retry-After")
	if delay, ok := outbound.ParseDelay(value, time.Second); ok {
		return delay
	}
	retryTime, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	if serverTime, err := http.ParseTime(header.Get("Date")); err == nil {
		return retryTime.Sub(serverTime)
	}
	return time.Until(retryTime)
}

// invalidRequestPattern matches net/http's errors for a malformed request, which have no type.
var invalidRequestPattern = regexp.MustCompile(
	`net/http: invalid (header|trailer|method) |unsupported protocol scheme |http: no Host in request URL|http: ContentLength=\d+ with Body length`)

// isPermanentError reports whether every retry would get the transport error err again.
func isPermanentError(err error) bool {
	_, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, isPlaintext := errors.AsType[tls.RecordHeaderError](err)
	return isUntrusted || isPlaintext || invalidRequestPattern.MatchString(err.Error())
}

// shouldPrefetch reports whether the transport reads response's body before it returns. A
// connection that breaks in the body is then retried too. A possible stream is not prefetched.
func shouldPrefetch(response *http.Response) bool {
	if response.StatusCode < http.StatusOK || response.ContentLength > maxPrefetch {
		return false
	}
	if response.StatusCode == http.StatusTooManyRequests || response.StatusCode >= http.StatusInternalServerError {
		return false // The status decides, so a body that stalls must not delay the retry.
	}
	mediaType, _, _ := strings.Cut(response.Header.Get("Content-Type"), ";")
	return response.ContentLength > 0 || mediaType == "application/json" || strings.HasSuffix(mediaType, "+json")
}

// prefetchedBody is a response body whose start is in memory.
type prefetchedBody struct {
	io.Reader
	io.Closer
	prefix []byte
}

// prefetchBody reads up to maxPrefetch bytes of response's body, and leaves the body readable
// from its start. It closes the body if it returns an error.
func prefetchBody(response *http.Response) error {
	prefix, err := io.ReadAll(io.LimitReader(response.Body, maxPrefetch))
	if err != nil {
		_ = response.Body.Close()
		return err
	}
	response.Body = &prefetchedBody{
		Reader: io.MultiReader(bytes.NewReader(prefix), response.Body), Closer: response.Body, prefix: prefix,
	}
	return nil
}

// readProblemType returns the type of the Problem in a prefetched response, or "" if the
// body is not a Problem of this package.
func readProblemType(response *http.Response) string {
	body, ok := response.Body.(*prefetchedBody)
	if !ok {
		return ""
	}
	var problem Problem
	if json.Unmarshal(body.prefix, &problem) != nil || !strings.HasPrefix(problem.Type, typePrefix) {
		return ""
	}
	return problem.Type
}
