package idemhttp

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/response"
)

// storedFields returns the handler's changes to the headers that outer middleware had
// set. On a replay, outer middleware sets its own headers again.
func storedFields(outer, final http.Header) (fields []response.Field) {
	for name, values := range final {
		before, wasSet := outer[name]
		switch {
		case unreplayable(final, name), wasSet && slices.Equal(before, values):
		case wasSet && len(before) < len(values) && slices.Equal(before, values[:len(before)]):
			fields = append(fields, response.Field{Kind: response.Add, Name: name, Values: values[len(before):]})
		default:
			fields = append(fields, response.Field{Kind: response.Set, Name: name, Values: values})
		}
	}
	for name := range outer {
		if _, kept := final[name]; !kept {
			fields = append(fields, response.Field{Kind: response.Set, Name: name})
		}
	}
	return fields
}

// unreplayable reports whether a header belongs to one connection, moment or session.
func unreplayable(h http.Header, name string) bool {
	switch http.CanonicalHeaderKey(name) {
	case "Set-Cookie", "Set-Cookie2", "Date", "Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization",
		"Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade":
		return true
	}
	return lists(h["Connection"], name) || isTrailer(h, name)
}

func isTrailer(h http.Header, name string) bool {
	return strings.HasPrefix(name, http.TrailerPrefix) || lists(h["Trailer"], name)
}

// elements splits a header's values at commas.
func elements(values []string) []string {
	return strings.FieldsFunc(strings.ToLower(strings.ReplaceAll(strings.Join(values, ","), " ", "")),
		func(r rune) bool { return r == ',' })
}

// lists reports whether a comma-separated header has name among its values.
func lists(values []string, name string) bool {
	return len(values) > 0 && slices.Contains(elements(values), strings.ToLower(name))
}

// accepts reports whether a request's headers ask for a content coding.
func accepts(h http.Header, coding string) bool {
	wildcard := false
	for _, element := range elements(h["Accept-Encoding"]) {
		name, weight, _ := strings.Cut(element, ";q=")
		q, err := strconv.ParseFloat(weight, 64)
		wanted := weight == "" || err == nil && q > 0
		if name == coding {
			return wanted
		}
		wildcard = wildcard || name == "*" && wanted
	}
	return wildcard || coding == "identity"
}

// withDecodableEncodings returns h with no accepted encoding but gzip, so that a replay
// can be decompressed for a retry that does not accept the first request's encoding.
func withDecodableEncodings(h http.Header) http.Header {
	offered := h["Accept-Encoding"]
	if len(offered) == 0 || slices.Equal(offered, []string{"gzip"}) {
		return h
	}
	narrowed := h.Clone()
	narrowed.Set("Accept-Encoding", "identity")
	if accepts(h, "gzip") {
		narrowed.Set("Accept-Encoding", "gzip")
	}
	return narrowed
}

// replay sends a stored response. If it returns an error, it has sent nothing.
func replay(w http.ResponseWriter, r *http.Request, reply *response.Stored) error {
	if !reply.IsHTTP() {
		return fmt.Errorf("%w: what it holds is not an HTTP response", idempotency.ErrNoResult)
	}
	var body io.Reader = bytes.NewReader(reply.Body)
	decoded := slices.ContainsFunc(contentCodings(reply), func(coding string) bool { return !accepts(r.Header, coding) })
	if decoded && len(reply.Body) > 0 {
		var err error
		if body, err = decodedBody(reply); err != nil {
			return problemNotAcceptable.causedBy(err)
		}
	}
	h := w.Header()
	for _, f := range reply.Fields {
		if !decoded || !lists([]string{"Content-Encoding,Content-Length,Content-Digest,Repr-Digest,ETag"}, f.Name) {
			applyField(h, f)
		}
	}
	h.Set("Idempotent-Replayed", "true")
	w.WriteHeader(reply.Code)
	_, _ = io.Copy(w, body) // The status has been sent, so a failure cannot be reported.
	return nil
}

// applyField applies one of the handler's stored header changes to h.
func applyField(h http.Header, f response.Field) {
	if f.Kind == response.Add {
		h[f.Name] = slices.Concat(h[f.Name], f.Values)
	} else {
		h[f.Name] = f.Values
	}
}

// fieldValues returns the values that the handler gave a header.
func fieldValues(reply *response.Stored, name string) []string {
	for _, f := range reply.Fields {
		if strings.EqualFold(f.Name, name) {
			return f.Values
		}
	}
	return nil
}

func contentCodings(reply *response.Stored) []string {
	return elements(fieldValues(reply, "Content-Encoding"))
}

// decodedBody returns the reply's body without its content codings.
func decodedBody(reply *response.Stored) (body io.Reader, err error) {
	body = bytes.NewReader(reply.Body)
	for _, coding := range slices.Backward(contentCodings(reply)) {
		switch coding {
		case "identity":
		case "gzip", "x-gzip":
			body, err = gzip.NewReader(body)
		case "deflate":
			body, err = zlib.NewReader(body)
		default:
			err = fmt.Errorf("the stored response has the encoding %q, which cannot be decoded", coding)
		}
		if err != nil {
			return nil, err
		}
	}
	return body, nil
}
