package idemhttp

import (
	"encoding/binary"
	"mime"
	"net/http"
	"net/url"
	"strings"

	"github.com/idempotency/idempotency/internal/canon"
)

// Payload is the default rule for what a retry must repeat: the method, path,
// query and body, however its client serialises them. The order of JSON members
// and of differently named query, form and multipart fields does not count, nor do
// escapes or a multipart boundary. Any other body must match byte for byte.
//
// It returns an error for a multipart body of more than 11,000 parts and part headers.
func Payload(r *http.Request, body []byte) (any, error) {
	target := sentURL(r)
	p := appendSized(make([]byte, 0, 128), r.Method)
	segments := strings.Split(target.EscapedPath(), "/")
	p = binary.AppendUvarint(p, uint64(len(segments)))
	for _, segment := range segments {
		decoded, _ := url.PathUnescape(segment) // EscapedPath is always valid.
		p = appendSized(p, decoded)
	}
	p = appendSized(p, sortedForm(target.RawQuery))
	sum, err := hashBody(r.Header.Get("Content-Type"), body)
	if err != nil {
		return nil, err
	}
	return append(p, sum[:]...), nil
}

// appendSized appends s after its length, so that neighbouring strings cannot run together.
func appendSized(b []byte, s string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(s))), s...)
}

// sortedForm returns a query or a form with its fields sorted and escaped in one way.
func sortedForm(form string) string {
	if values, err := url.ParseQuery(form); err == nil {
		return values.Encode()
	}
	return "?" + form // No valid form matches this, because Encode escapes question marks.
}

// hashBody hashes a body by its meaning if its type is known, and by its bytes otherwise.
func hashBody(contentType string, body []byte) ([32]byte, error) {
	const form = "application/x-www-form-urlencoded"
	mediaType, params, _ := mime.ParseMediaType(contentType)
	// curl and others label JSON as a form, or not at all.
	if isJSON(mediaType) || mediaType == form || mediaType == "" {
		if sum, ok := canon.JSON(body); ok {
			return sum, nil
		}
	}
	switch {
	case mediaType == form:
		return canon.Bytes([]byte(sortedForm(string(body)))), nil
	case strings.HasPrefix(mediaType, "multipart/"):
		return hashMultipart(body, params["boundary"])
	}
	return canon.Bytes(body), nil
}

func isJSON(mediaType string) bool {
	return mediaType == "application/json" || strings.HasSuffix(mediaType, "+json")
}
