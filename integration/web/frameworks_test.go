package web

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"runtime/debug"
	"strings"
	"testing"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"github.com/gin-gonic/gin"
	"github.com/gofiber/fiber/v3"
	"github.com/gofiber/fiber/v3/middleware/adaptor"
	"github.com/gofiber/fiber/v3/middleware/compress"
	echo4 "github.com/labstack/echo/v4"
	"github.com/labstack/echo/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/contrib/idemecho"
	"github.com/idempotency/idempotency/contrib/idemfiber"
	"github.com/idempotency/idempotency/contrib/idemgin"
	"github.com/idempotency/idempotency/idemhttp"
)

// These tests cover what only one framework can do.

// ginRig serves handler at /pay/:id, behind outer and then the middleware.
func ginRig(t *testing.T, inTx bool, outer, handler gin.HandlerFunc) (*rig, *gin.Engine) {
	r, engine := newRig(t), gin.New()
	r.inTx = inTx
	once := must(idemgin.New(r.store, idemgin.SingleTenant, &idemgin.Options{Transaction: inTx}))
	engine.POST("/pay/:id", outer, once, func(c *gin.Context) {
		if r.runs.Add(1); inTx {
			assert.NoError(t, idemgin.Tx(c).Create(&charge{}).Error)
		}
		handler(c)
	})
	r.url = serve(t, engine)
	return r, engine
}

func TestGinReplaysWhatAnOuterRendererWrites(t *testing.T) {
	invalid := errors.New("cents is missing")
	handlers := map[string]gin.HandlerFunc{
		"Error":          func(c *gin.Context) { _ = c.Error(invalid) },
		"Status":         func(c *gin.Context) { c.Status(400); _ = c.Error(invalid) },
		"AbortWithError": func(c *gin.Context) { _ = c.AbortWithError(400, invalid) },
		"BindJSON":       func(c *gin.Context) { _ = c.BindJSON(new(any)) },
	}
	renderers := map[string]gin.HandlerFunc{
		"JSON":   func(c *gin.Context) { c.JSON(400, c.Errors.JSON()) },
		"status": func(c *gin.Context) { c.AbortWithStatus(400) },
		"pieces": func(c *gin.Context) { c.String(400, "invalid: "); _, _ = c.Writer.WriteString(c.Errors.String()) },
	}
	for handlerName, handler := range handlers {
		for rendererName, render := range renderers {
			t.Run(handlerName+"/"+rendererName, func(t *testing.T) {
				r, _ := ginRig(t, false, func(c *gin.Context) {
					if c.Next(); len(c.Errors) > 0 {
						render(c)
					}
				}, handler)
				first := r.post()
				assert.Equal(t, 400, first.status)
				r.replays(first, r.post())
			})
		}
	}
}

func TestGinWithNoRenderer(t *testing.T) {
	t.Parallel()
	for _, inTx := range []bool{false, true} {
		r, engine := ginRig(t, inTx, func(*gin.Context) {}, func(c *gin.Context) {
			switch {
			case c.GetHeader("Fail") != "":
				_ = c.Error(errors.New("the provider hung up"))
			case c.Param("id") == "bind":
				_ = c.BindJSON(new(any))
			default:
				c.Status(http.StatusCreated)
				_ = c.Error(errors.New("only for the log"))
			}
		})
		assert.Equal(t, 500, r.post("Fail: yes").status)
		r.committed(0)
		r.unknownOutcome(r.post())
		r.replays(r.send("POST /pay/bind", "", "Idempotency-Key: bind"), r.send("POST /pay/bind", "", "Idempotency-Key: bind"))
		r.replays(r.post("Idempotency-Key: logged"), r.post("Idempotency-Key: logged"))

		// A recorder's request never ends, so only the time limit ends the wait for a renderer.
		request := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/pay/7", nil)
		request.Header = http.Header{"Idempotency-Key": {"recorded"}, "Fail": {"yes"}}
		engine.ServeHTTP(httptest.NewRecorder(), request)
		r.unknownOutcome(r.post("Idempotency-Key: recorded"))
	}
}

func TestGinKeepsAPanicsValueAndStack(t *testing.T) {
	r, _ := ginRig(t, false, gin.CustomRecoveryWithWriter(nil, func(c *gin.Context, value any) {
		c.String(500, "%v %s", value, debug.Stack())
	}), panicInHandler)
	assert.Regexp(t, "(?s)^broken .*panicInHandler", r.post().body)

	engine := gin.New()
	engine.POST("/pay/7", gin.RecoveryWithWriter(nil), must(idemgin.New(r.store, func(*gin.Context) (string, error) { panic("in the scope") }, nil)))
	assert.Equal(t, 500, send(t, serve(t, engine), "POST /pay/7", "").status)
}

func panicInHandler(*gin.Context) { panic("broken") }

func TestGinComparesABodyThatOuterMiddlewareBound(t *testing.T) {
	for contentType, outer := range map[string]gin.HandlerFunc{
		"application/json":                  func(c *gin.Context) { _ = c.ShouldBindBodyWithJSON(new(any)) },
		"application/x-www-form-urlencoded": func(c *gin.Context) { c.PostForm("csrf") },
	} {
		r, _ := ginRig(t, false, outer, func(c *gin.Context) { c.String(201, idempotency.DeriveKey(c, "charge")) })
		post := func(body string) response { return r.send("POST /pay/7", body, "Content-Type: "+contentType) }
		r.replays(post("500"), post("500"))
		r.refuses(post("99900"), idemhttp.TypeMismatch)
	}
}

func TestFiberComparesStreamedAndMultipartBodies(t *testing.T) {
	for _, streamed := range []bool{false, true} {
		r, f := newRig(t), fiber.New(fiber.Config{StreamRequestBody: streamed})
		f.Post("/pay/7", must(idemfiber.New(r.store, idemfiber.SingleTenant, nil)), func(c fiber.Ctx) error {
			return c.SendString(c.FormValue("cents"))
		})
		r.url = serveFiber(t, f)
		asForm := func(cents string) response {
			return r.send("POST /pay/7", "pad="+strings.Repeat("x", 20_000)+"&cents="+cents, "Content-Type: application/x-www-form-urlencoded")
		}
		asMultipart := func(cents string) response {
			var body bytes.Buffer
			w := multipart.NewWriter(&body)
			require.NoError(t, errors.Join(w.WriteField("cents", cents), w.WriteField("a", "1"), w.WriteField("b", "2"), w.Close()))
			return r.send("POST /pay/7", body.String(), "Content-Type: "+w.FormDataContentType(), "Idempotency-Key: multipart")
		}
		for _, post := range []func(string) response{asForm, asMultipart} {
			first := post("500")
			assert.Equal(t, "500", first.body)
			r.replays(first, post("500"))
			r.refuses(post("99900"), idemhttp.TypeMismatch)
		}
	}
}

func TestFiber_OptionsKeyRestoresStreamedBodyWithoutKey(t *testing.T) {
	r, f := newRig(t), fiber.New(fiber.Config{StreamRequestBody: true})
	f.Post("/pay/7", must(idemfiber.New(r.store, idemfiber.SingleTenant, &idemfiber.Options{Key: parseEventID})), func(c fiber.Ctx) error {
		return c.Send(c.Body())
	})
	r.url = serveFiber(t, f)
	body := `{"padding":"` + strings.Repeat("x", 20_000) + `"}`
	assert.Equal(t, body, r.send("POST /pay/7", body).body)
}

func TestFiberReplaysWithoutAnEncodingThatTheRetryRefuses(t *testing.T) {
	receipt := strings.Repeat("receipt ", 100)
	for _, compressInside := range []bool{false, true} {
		r, f := newRig(t), fiber.New()
		first, second, want := compress.New(), must(idemfiber.New(r.store, idemfiber.SingleTenant, nil)), "br"
		if compressInside {
			first, second, want = second, first, "gzip"
		}
		f.Post("/pay/7", first, second, func(c fiber.Ctx) error { return c.SendString(receipt) })
		r.url = serveFiber(t, f)
		assert.Equal(t, want, r.post("Accept-Encoding: br, gzip").header.Get("Content-Encoding"))
		assert.Equal(t, receipt, r.post().body)
	}
}

func TestAnErrorThatTheErrorHandlerIgnoresIsNoSuccess(t *testing.T) {
	r, failure := newRig(t), errors.New("the provider hung up")
	e := echo.New()
	e.HTTPErrorHandler = func(*echo.Context, error) {}
	e.POST("/pay/7", func(*echo.Context) error { return failure }, must(idemecho.New(r.store, idemecho.SingleTenant, nil)))
	f := fiber.New(fiber.Config{ErrorHandler: func(fiber.Ctx, error) error { return nil }})
	f.Post("/pay/7", must(idemfiber.New(r.store, idemfiber.SingleTenant, nil)), func(fiber.Ctx) error { return failure })
	for _, r.url = range []string{serve(t, e), serveFiber(t, f)} {
		assert.Equal(t, 500, r.post("Idempotency-Key: "+r.url).status)
		r.unknownOutcome(r.post("Idempotency-Key: " + r.url))
	}
}

func TestTheFrameworksOwnWrappersAreRefused(t *testing.T) {
	r := newRig(t)
	once := must(idemhttp.New(r.store, idemhttp.SingleTenant, nil))
	run := func() error { r.runs.Add(1); return errors.New("failed") }
	e4, e5, f := echo4.New(), echo.New(), fiber.New()
	e4.POST("/pay/7", func(echo4.Context) error { return run() }, echo4.WrapMiddleware(once))
	e5.POST("/pay/7", func(*echo.Context) error { return run() }, echo.WrapMiddleware(once))
	f.Post("/pay/7", adaptor.HTTPMiddleware(once), func(fiber.Ctx) error { return run() })
	for _, r.url = range []string{serve(t, e4), serve(t, e5), serveFiber(t, f)} {
		r.refuses(r.post(), "urn:idempotency:misconfigured")
	}
	assert.Zero(t, r.runs.Load())

	r.url = serve(t, once(http.HandlerFunc(e5.ServeHTTP)))
	assert.Equal(t, 404, r.send("POST /other", "").status, "wrapping a whole echo server is fine")
}

func TestAKeyedConnectCallIsRefusedInEachProtocol(t *testing.T) {
	r := newRig(t)
	pay := connect.Spec{StreamType: connect.StreamTypeUnary, Procedure: "/Bank/Pay"}
	service, mux := connect.NewServer(), http.NewServeMux()
	service.Register(connect.Method{Spec: pay, Handler: func(_ context.Context, _ connect.Spec, stream connect.ServerStream) error {
		r.runs.Add(1)
		var in structpb.Struct
		if err := stream.Receive(&in); err != nil {
			return err
		}
		return stream.Send(&in)
	}})
	connecthttp.Mount(mux, service)
	server := httptest.NewUnstartedServer(must(idemhttp.New(r.store, idemhttp.SingleTenant, nil))(mux))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	for i, protocol := range [][]connecthttp.Option{nil, {connecthttp.WithProtoJSON()}, {connecthttp.WithGRPC()}, {connecthttp.WithGRPCWeb()}} {
		bank := connect.NewClient(connecthttp.NewTransport(server.Client(), server.URL, protocol...))
		request := must(structpb.NewStruct(map[string]any{"a": 1, "b": 2}))
		require.NoError(t, bank.CallUnary(t.Context(), pay, request, new(structpb.Struct)), "a call with no key passes through")
		ctx, call := connect.NewClientContext(t.Context())
		call.RequestHeader().Set("Idempotency-Key", fmt.Sprint(i))
		require.ErrorContains(t, bank.CallUnary(ctx, pay, request, new(structpb.Struct)), "415")
		assert.EqualValues(t, i+1, r.runs.Load())
	}
}
