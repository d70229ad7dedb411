package web

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/gofiber/fiber/v3"
	fiberrecover "github.com/gofiber/fiber/v3/middleware/recover"
	"github.com/gofiber/fiber/v3/middleware/timeout"
	echo4 "github.com/labstack/echo/v4"
	middleware4 "github.com/labstack/echo/v4/middleware"
	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/contrib/idemecho"
	"github.com/idempotency/idempotency/contrib/idemfiber"
	"github.com/idempotency/idempotency/contrib/idemgin"
	"github.com/idempotency/idempotency/idemhttp"
)

// A stack serves an app at /pay/{id} in one framework, and returns the server's URL.
// Outside every layer it copies the request's Id header to the response, and takes the
// user from the User header.
type stack func(*testing.T, app) string

var stacks = map[string]stack{"mux": muxStack, "chi": chiStack, "gin": ginStack, "echo": echoStack, "echo4": echo4Stack, "fiber": fiberStack}

// app describes a service without naming a framework.
type app struct {
	store   *idempotency.Store
	options *idemhttp.Options
	layers  []layer // From the outermost to the innermost.
	handler func(call) (answer, error)
	eventID eventIDFunc // If it is set, the middleware is NewWebhook's.
}

type eventIDFunc = func(*http.Request, []byte) (string, error)

// newMiddleware returns a's middleware from one package's New or NewWebhook.
func newMiddleware[Scope, Middleware any](
	a app, scope Scope,
	newDefault func(*idempotency.Store, Scope, *idemhttp.Options) (Middleware, error),
	newWebhook func(*idempotency.Store, Scope, eventIDFunc, *idemhttp.Options) (Middleware, error),
) Middleware {
	if a.eventID != nil {
		return must(newWebhook(a.store, scope, a.eventID, a.options))
	}
	return must(newDefault(a.store, scope, a.options))
}

// layer is a middleware. Each framework uses its own for recovery and timeouts.
type layer int

const (
	once layer = iota
	recovery
	timeLimit
)

const limit = time.Second // It is the duration of a timeLimit layer.

// call is what a handler got from its framework's context.
type call struct {
	ctx        context.Context
	id, body   string
	header     func(string) string
	tx         *gorm.DB
	settle     func(idemhttp.Disposition)
	derivedKey string
	attempt    int
}

// answer is a handler's response. With a status of 0, the handler writes nothing.
type answer struct {
	status int
	body   string
	header http.Header
	stream bool
}

// statusError is an error that the framework's error handling answers with that status.
type statusError int

func (e statusError) Error() string { return http.StatusText(int(e)) }

func statusOf(err error) int {
	if status := statusError(0); errors.As(err, &status) {
		return int(status)
	}
	return http.StatusInternalServerError
}

func init() { gin.SetMode(gin.ReleaseMode) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func serve(t *testing.T, h http.Handler) string {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Id", r.Header.Get("Id"))
		h.ServeHTTP(w, r)
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Start()
	t.Cleanup(server.Close)
	return server.URL
}

func serveFiber(t *testing.T, f *fiber.App) string {
	listener := must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	go func() { _ = f.Listener(listener, fiber.ListenConfig{DisableStartupMessage: true}) }()
	t.Cleanup(func() { require.NoError(t, f.Shutdown()) })
	return "http://" + listener.Addr().String()
}

// httpCall returns what a handler gets from a plain request.
func httpCall(r *http.Request, id string) call {
	return call{
		ctx: r.Context(), id: id, body: string(must(io.ReadAll(r.Body))), header: r.Header.Get, tx: idemhttp.Tx(r),
		settle:     func(d idemhttp.Disposition) { idemhttp.Settle(r, d) },
		derivedKey: idempotency.DeriveKey(r.Context(), "charge"), attempt: idempotency.Attempt(r.Context()),
	}
}

func (a answer) writeTo(w http.ResponseWriter) {
	if a.status == 0 {
		return
	}
	maps.Copy(w.Header(), a.header)
	if w.WriteHeader(a.status); a.stream {
		w.(http.Flusher).Flush()
	}
	if a.body != "" {
		fmt.Fprint(w, a.body)
	}
}

func httpHandler(a app) http.Handler {
	var h http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		got, err := a.handler(httpCall(r, r.PathValue("id")))
		if err != nil {
			http.Error(w, err.Error(), statusOf(err))
			return
		}
		got.writeTo(w)
	})
	for i := range a.layers {
		switch next := h; a.layers[len(a.layers)-1-i] {
		case once:
			h = newMiddleware(a, func(r *http.Request) (string, error) { return r.Header.Get("User"), nil }, idemhttp.New, idemhttp.NewWebhook)(next)
		case timeLimit:
			h = http.TimeoutHandler(next, limit, "")
		case recovery:
			h = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				defer func() {
					if recover() != nil {
						w.WriteHeader(http.StatusInternalServerError)
					}
				}()
				next.ServeHTTP(w, r)
			})
		}
	}
	return h
}

func muxStack(t *testing.T, a app) string {
	mux := http.NewServeMux()
	mux.Handle("/pay/{id}", httpHandler(a))
	return serve(t, mux)
}

func chiStack(t *testing.T, a app) string {
	router := chi.NewRouter()
	router.Handle("/pay/{id}", httpHandler(a))
	return serve(t, router)
}

func ginStack(t *testing.T, a app) string {
	engine := gin.New()
	engine.Use(func(c *gin.Context) {
		c.Set("user", c.GetHeader("User"))
		if c.Next(); len(c.Errors) > 0 {
			c.JSON(statusOf(c.Errors.Last()), gin.H{"error": c.Errors.Last().Error()})
		}
	})
	group := engine.Group("/pay")
	for _, l := range a.layers {
		switch l {
		case once:
			group.Use(newMiddleware(a, func(c *gin.Context) (string, error) { return c.GetString("user"), nil }, idemgin.New, idemgin.NewWebhook))
		case recovery:
			group.Use(gin.RecoveryWithWriter(nil))
		case timeLimit: // gin has none of its own, and this is the usual one.
			group.Use(func(c *gin.Context) {
				ctx, cancel := context.WithTimeout(c.Request.Context(), limit)
				defer cancel()
				c.Request = c.Request.WithContext(ctx)
				if c.Next(); ctx.Err() != nil && len(c.Errors) > 0 {
					_ = c.Error(statusError(http.StatusServiceUnavailable))
				}
			})
		}
	}
	group.Any("/:id", func(c *gin.Context) {
		got, err := a.handler(call{
			ctx: c.Request.Context(), id: c.Param("id"), body: string(must(c.GetRawData())), header: c.GetHeader, tx: idemgin.Tx(c),
			settle:     func(d idemhttp.Disposition) { idemgin.Settle(c, d) },
			derivedKey: idemgin.DeriveKey(c, "charge"), attempt: idemgin.Attempt(c),
		})
		if err != nil {
			_ = c.Error(err)
			return
		}
		got.writeTo(c.Writer)
	})
	return serve(t, engine)
}

func echoStack(t *testing.T, a app) string {
	e := echo.New()
	e.Use(func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			c.Set("user", c.Request().Header.Get("User"))
			return next(c)
		}
	})
	group := e.Group("/pay")
	for _, l := range a.layers {
		switch l {
		case once:
			group.Use(newMiddleware(a, func(c *echo.Context) (string, error) { return echo.ContextGet[string](c, "user") }, idemecho.New, idemecho.NewWebhook))
		case recovery:
			group.Use(middleware.Recover())
		case timeLimit:
			group.Use(middleware.ContextTimeout(limit))
		}
	}
	group.Any("/:id", func(c *echo.Context) error {
		r := c.Request()
		got, err := a.handler(call{
			ctx: r.Context(), id: c.Param("id"), body: string(must(io.ReadAll(r.Body))), header: r.Header.Get, tx: idemecho.Tx(c),
			settle:     func(d idemhttp.Disposition) { idemecho.Settle(c, d) },
			derivedKey: idemecho.DeriveKey(c, "charge"), attempt: idemecho.Attempt(c),
		})
		if status := statusError(0); errors.As(err, &status) {
			return echo.NewHTTPError(int(status), err.Error())
		}
		got.writeTo(c.Response())
		return err
	})
	return serve(t, e)
}

func echo4Stack(t *testing.T, a app) string {
	e := echo4.New()
	e.Logger.SetOutput(io.Discard)
	e.Use(func(next echo4.HandlerFunc) echo4.HandlerFunc {
		return func(c echo4.Context) error {
			c.Set("user", c.Request().Header.Get("User"))
			return next(c)
		}
	})
	group := e.Group("/pay")
	for _, l := range a.layers {
		switch l {
		case once:
			group.Use(echoOnce(newMiddleware(a, user, idemhttp.New, idemhttp.NewWebhook)))
		case recovery:
			group.Use(middleware4.Recover())
		case timeLimit:
			group.Use(middleware4.ContextTimeout(limit))
		}
	}
	group.Any("/:id", func(c echo4.Context) error {
		got, err := a.handler(httpCall(c.Request(), c.Param("id")))
		if status := statusError(0); errors.As(err, &status) {
			return echo4.NewHTTPError(int(status), err.Error())
		}
		got.writeTo(c.Response())
		return err
	})
	return serve(t, e)
}

func fiberStack(t *testing.T, a app) string {
	f := fiber.New()
	f.Use(func(c fiber.Ctx) error {
		c.Set("Id", c.Get("Id"))
		c.Locals("user", c.Get("User"))
		return c.Next()
	})
	group := f.Group("/pay")
	for _, l := range a.layers {
		switch l {
		case once:
			group.Use(newMiddleware(a, func(c fiber.Ctx) (string, error) { return fiber.Locals[string](c, "user"), nil }, idemfiber.New, idemfiber.NewWebhook))
		case recovery:
			group.Use(fiberrecover.New())
		case timeLimit:
			group.Use(timeout.New(func(c fiber.Ctx) error { return c.Next() }, timeout.Config{Timeout: limit}))
		}
	}
	group.All("/:id", func(c fiber.Ctx) error {
		got, err := a.handler(call{
			ctx: c.Context(), id: c.Params("id"), body: string(c.Body()), header: func(name string) string { return c.Get(name) }, tx: idemfiber.Tx(c),
			settle:     func(d idemhttp.Disposition) { idemfiber.Settle(c, d) },
			derivedKey: idemfiber.DeriveKey(c, "charge"), attempt: idemfiber.Attempt(c),
		})
		if status := statusError(0); errors.As(err, &status) {
			return fiber.NewError(int(status), err.Error())
		}
		if err != nil || got.status == 0 {
			return err
		}
		for name, values := range got.header {
			for _, value := range values {
				c.Response().Header.Add(name, value)
			}
		}
		if c.Status(got.status); got.stream {
			return c.SendStream(strings.NewReader(got.body))
		}
		return c.SendString(got.body)
	})
	return serveFiber(t, f)
}
