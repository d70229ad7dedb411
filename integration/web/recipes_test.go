package web

import (
	"context"
	"net/http"
	"testing"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"
	"github.com/labstack/echo/v4"
	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
)

// The recipes of docs/frameworks.md. The one for echo v4 runs the whole behaviour suite.

type userKey struct{}

func user(r *http.Request) (string, error) {
	name, _ := r.Context().Value(userKey{}).(string)
	return name, nil
}

func echoOnce(once func(http.Handler) http.Handler) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error {
			w, r := c.Response(), c.Request()
			defer func() { c.SetResponse(w); c.SetRequest(r) }()
			once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				c.SetRequest(r)
				c.SetResponse(echo.NewResponse(w, c.Echo()))
				if err := next(c); err != nil {
					c.Error(err) // Render it here, so that its response is the one stored.
				}
			})).ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), userKey{}, c.Get("user"))))
			return nil
		}
	}
}

func humaOnce(once func(http.Handler) http.Handler) func(huma.Context, func(huma.Context)) {
	return func(ctx huma.Context, next func(huma.Context)) {
		r, w := humago.Unwrap(ctx)
		once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			next(humago.NewContext(ctx.Operation(), r, w))
		})).ServeHTTP(w, r.WithContext(ctx.Context()))
	}
}

func TestHuma(t *testing.T) {
	type payment struct {
		Body struct {
			Cents int `json:"cents" minimum:"1"`
		}
	}
	for _, inTx := range []bool{false, true} {
		r := newRig(t)
		r.inTx = inTx
		mux := http.NewServeMux()
		api := humago.New(mux, huma.DefaultConfig("Payments", "1"))
		auth := func(ctx huma.Context, next func(huma.Context)) {
			next(huma.WithValue(ctx, userKey{}, ctx.Header("User")))
		}
		once := must(idemhttp.New(r.store, user, &idemhttp.Options{Transaction: inTx}))
		api.UseMiddleware(auth, humaOnce(once))
		huma.Post(api, "/pay", func(ctx context.Context, in *payment) (*payment, error) {
			if r.runs.Add(1); inTx {
				assert.NoError(t, idempotency.Tx(ctx).Create(&charge{}).Error)
			}
			if in.Body.Cents == 13 {
				return nil, huma.Error502BadGateway("the provider hung up")
			}
			return in, nil
		})
		r.url = serve(t, mux)
		pay := func(cents string, headers ...string) response {
			return r.send("POST /pay", `{"cents":`+cents+`}`, append([]string{"Content-Type: application/json", "Idempotency-Key: " + cents}, headers...)...)
		}
		for cents, status := range map[string]int{"500": 200, "0": 422} {
			first := pay(cents)
			assert.Equal(t, status, first.status)
			r.replays(first, pay(cents))
		}
		assert.EqualValues(t, 1, r.runs.Load())
		r.refuses(pay("500", "User"), idemhttp.TypeNoScope)
		assert.Equal(t, 502, pay("13").status)
		assert.Equal(t, map[bool]int{false: 409, true: 502}[inTx], pay("13").status)
		r.committed(1)
	}
}
