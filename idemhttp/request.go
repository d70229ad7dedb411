package idemhttp

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"reflect"
	"runtime"
	"strings"

	"github.com/dunglas/httpsfv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/middleware"
	"github.com/idempotency/idempotency/internal/response"
)

// Key returns the key in r's Idempotency-Key header, for a handler that calls the
// store or a flow itself. A quoted key and a bare one are the same key.
//
// If the key is missing or invalid, the error is [idempotency.ErrInvalidKey], and
// [Error] turns it into a 400 that tells the client what is wrong.
func Key(r *http.Request) (string, error) { return keyIn(r.Header, DefaultHeader) }

func keyIn(h http.Header, name string) (string, error) {
	values := h[name]
	if len(values) == 0 {
		return "", problemMissingKey.withDetail("Send one in the " + name + " header.").
			causedBy(fmt.Errorf("%w: the request has no %s header", idempotency.ErrInvalidKey, name))
	}
	key := values[0]
	quoted := strings.HasPrefix(key, `"`)
	// A proxy may have joined repeated headers with a comma.
	if len(values) > 1 || !quoted && strings.Contains(key, ",") {
		return "", newInvalidKeyError(name, "there is more than one; quote a key that has a comma")
	}
	if quoted {
		item, err := httpsfv.UnmarshalItem(values)
		if err != nil {
			return "", newInvalidKeyError(name, "it is not one quoted string of printable ASCII")
		}
		key, _ = item.Value.(string)
	}
	if err := checkKey(name, key); err != nil {
		return "", err
	}
	return key, nil
}

// checkKey is idempotency.CheckKey with an error that tells the client what is wrong in source.
func checkKey(source, key string) error {
	if err := idempotency.CheckKey(key); err != nil {
		return newInvalidKeyError(source, strings.TrimPrefix(err.Error(), idempotency.ErrInvalidKey.Error()+": "))
	}
	return nil
}

func newInvalidKeyError(source, reason string) error {
	return problemInvalidKey.withDetail(source + ": " + reason).causedBy(fmt.Errorf("%w: %s", idempotency.ErrInvalidKey, reason))
}

// callKeyFunc returns the result of Options.Key, which is empty if r has no key and needs none.
func (g *guard) callKeyFunc(r *http.Request, body []byte) (string, error) {
	// Without a readable body, FormValue would find no key and the request would pass through.
	readable := r.WithContext(r.Context())
	readable.Body = newBody(body)
	defer removeUploads(r, readable)
	key, err := g.Key(readable, body)
	switch {
	case err != nil:
		return "", problemInvalidKey.withDetail("The " + g.keyName + " cannot be read.").
			causedBy(fmt.Errorf("%w: %w", idempotency.ErrInvalidKey, err))
	case key != "":
		return key, checkKey(g.keyName, key)
	case g.Required:
		return "", problemMissingKey.withDetail("The request has no " + g.keyName + ".").
			causedBy(fmt.Errorf("%w: the request has no %s", idempotency.ErrInvalidKey, g.keyName))
	}
	return "", nil
}

// admission is a request that has passed every check that needs no database.
type admission struct {
	middleware.Request
	config middleware.Config // It has the client's scope.
	body   io.ReadCloser     // The handler reads this in place of the request's body.
}

// admit checks r's key, scope and body. It reads the body, so that a slow upload holds
// neither a key nor a transaction. The admission's Key is empty if r has none.
func (g *guard) admit(w http.ResponseWriter, r *http.Request) (a admission, err error) {
	a = admission{config: g.config}
	a.Kind, a.Label, a.Traceparent = response.KindHTTP, label(r), r.Header.Get("Traceparent")
	if !g.mayHaveKey(r) {
		a.body, err = bufferBody(w, r, g.MaxBody)
		return a, err
	}
	if g.Key == nil {
		if a.Key, err = keyIn(r.Header, g.Header); err != nil {
			return a, err
		}
	}
	if isRPC(r.Header) {
		return a, problemRPC.causedBy(errRPC)
	}
	scoped, scopeErr := g.config.Scoped(g.scope(r))
	if scopeErr != nil && (a.Key != "" || g.Required) {
		return a, scopeErr
	}
	unread, whole, err := readBody(w, r, g.MaxBody)
	if err != nil {
		return a, err
	}
	a.body = newBody(unread)
	if g.Key != nil {
		if a.Key, err = g.callKeyFunc(r, whole); err != nil || a.Key == "" {
			return a, err
		}
	}
	if scopeErr != nil {
		return a, scopeErr
	}
	a.config = scoped
	a.Payload, err = g.Payload(r, whole)
	return a, bodyError(err)
}

// sentURL returns r's URL as the client sent it, before a router stripped any prefix.
func sentURL(r *http.Request) *url.URL {
	if sent, err := url.ParseRequestURI(r.RequestURI); err == nil {
		return sent
	}
	return r.URL
}

// label describes r without its query, which may hold secrets.
func label(r *http.Request) string {
	const maxPath = 200
	path, _, _ := strings.Cut(r.RequestURI, "?")
	if !strings.HasPrefix(path, "/") { // An absolute URL may hold a password.
		path = r.URL.EscapedPath()
	}
	return response.HTTPLabelPrefix + r.Method + " " + strings.ToValidUTF8(path[:min(len(path), maxPath)], "")
}

var errRPC = errors.New("idemhttp cannot guard a gRPC, gRPC-Web or Connect call: " +
	"use idemgrpc, which docs/gateways.md also applies to connect-go")

// isRPC recognises gRPC, gRPC-Web and Connect calls. Equal protobuf messages can differ
// in their bytes, and the status may be in trailers, so neither comparing nor
// replaying such a call as plain HTTP would be right.
func isRPC(h http.Header) bool {
	mediaType, _, _ := strings.Cut(strings.ToLower(h.Get("Content-Type")), ";")
	return strings.HasPrefix(mediaType, "application/grpc") || strings.HasPrefix(mediaType, "application/connect+") ||
		mediaType == "application/proto" || len(h["Connect-Protocol-Version"]) > 0
}

// checkMount returns an error if next was made by echo.WrapMiddleware or by Fiber's
// adaptor.HTTPMiddleware. The first renders a handler's error, and the second runs the
// whole handler, only after this middleware has returned. It would store an empty 200.
//
// Nothing in a request tells these from a handler that really answers with an empty
// 200, so they are recognised by the function's name.
func checkMount(next http.Handler) error {
	handler, ok := next.(http.HandlerFunc)
	if !ok || handler == nil {
		return nil
	}
	fn := runtime.FuncForPC(reflect.ValueOf(handler).Pointer())
	file, _ := fn.FileLine(fn.Entry())
	switch {
	case strings.Contains(fn.Name(), ".WrapMiddleware.") && strings.Contains(file, "labstack/echo"):
		return problemMisconfigured.causedBy(errors.New("echo.WrapMiddleware hides a handler's errors from idemhttp: use idemecho, or the recipe for echo v4"))
	case strings.Contains(fn.Name(), ".HTTPMiddleware.") && strings.Contains(file, "gofiber/"):
		return problemMisconfigured.causedBy(errors.New("adaptor.HTTPMiddleware hides a handler's response from idemhttp: use idemfiber"))
	}
	return nil
}
