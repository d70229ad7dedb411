package idemhttp

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/response"
)

// Response is an HTTP response as the middleware stores and replays it.
type Response struct {
	Status int
	Header http.Header
	Body   []byte
}

// EncodeResponse returns r as the result of one of the middleware's keys, for
// Store.MarkDone, Store.ReplaceResult or ResolveDone. A retry then replays r.
//
// Content-Type defaults to application/json if r.Body is JSON. It is an error if r cannot
// be sent, or has a header that a replay omits, such as Set-Cookie.
func EncodeResponse(r Response) (idempotency.Raw, error) {
	switch {
	case r.Status < http.StatusOK || r.Status > 599:
		return nil, fmt.Errorf("idemhttp: Response.Status must be between 200 and 599, got %d", r.Status)
	case len(r.Body) > 0 && (r.Status == http.StatusNoContent || r.Status == http.StatusNotModified):
		return nil, fmt.Errorf("idemhttp: a response with status %d must have no body, got %d bytes", r.Status, len(r.Body))
	}
	header := http.Header{}
	for _, name := range slices.Sorted(maps.Keys(r.Header)) {
		for _, value := range r.Header[name] {
			if err := r.checkHeader(name, value); err != nil {
				return nil, fmt.Errorf("idemhttp: the header %q %w", name, err)
			}
			header.Add(name, value)
		}
	}
	if header["Content-Type"] == nil && json.Valid(r.Body) {
		header.Set("Content-Type", "application/json")
	}
	return (&response.Stored{Code: r.Status, Fields: storedFields(nil, header), Body: r.Body}).Encode(), nil
}

var (
	headerNamePattern = regexp.MustCompile("^[-0-9A-Za-z!#$%&'*+.^_`|~]+$")
	controlPattern    = regexp.MustCompile(`[^\t[:^cntrl:]]`) // A header's value may contain a tab.
)

// checkHeader returns an error if a replay of r cannot have this header.
func (r Response) checkHeader(name, value string) error {
	switch {
	case !headerNamePattern.MatchString(name) || controlPattern.MatchString(value):
		return errors.New("has an invalid name or value")
	case unreplayable(r.Header, name):
		return errors.New("is never replayed: remove it")
	case http.CanonicalHeaderKey(name) == "Content-Length" && value != strconv.Itoa(len(r.Body)):
		return fmt.Errorf("is %q, but the body has %d bytes", value, len(r.Body))
	}
	return nil
}

// DecodeResponse decodes the result of one of the middleware's keys. That is Record.Result,
// or Record.Err.Detail for a 4xx in transaction mode. The body keeps its Content-Encoding.
func DecodeResponse(data []byte) (Response, error) {
	stored, err := response.Decode(data)
	if err != nil || !stored.IsHTTP() {
		return Response{}, errors.New("idemhttp: the result is not an HTTP response")
	}
	header := http.Header{}
	for _, f := range stored.Fields {
		if len(f.Values) > 0 {
			applyField(header, f)
		}
	}
	return Response{Status: stored.Code, Header: header, Body: bytes.Clone(stored.Body)}, nil
}
