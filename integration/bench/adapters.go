package main

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/gofiber/fiber/v3"
	fiberidem "github.com/gofiber/fiber/v3/middleware/idempotency"
	fiberredis "github.com/gofiber/storage/redis/v3"
	"github.com/labstack/echo/v5"
	"github.com/valyala/fasthttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/contrib/idemecho"
	"github.com/idempotency/idempotency/contrib/idemfiber"
	"github.com/idempotency/idempotency/contrib/idemgin"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/idemhttp"
)

const keyHeader = "Idempotency-Key"

func listen() net.Listener {
	return must(new(net.ListenConfig).Listen(context.Background(), "tcp", "127.0.0.1:0"))
}

// post is a light client, since it shares the cores with the servers.
func (r *rig) post(addr string, key func() string) op {
	client := &fasthttp.HostClient{Addr: addr, MaxConnWaitTimeout: time.Minute}
	return func(context.Context) error {
		request, response := fasthttp.AcquireRequest(), fasthttp.AcquireResponse()
		defer fasthttp.ReleaseRequest(request)
		defer fasthttp.ReleaseResponse(response)
		request.SetRequestURI("http://" + addr + "/payments")
		request.Header.SetMethod(http.MethodPost)
		request.Header.SetContentType("application/json")
		request.Header.Set(keyHeader, key())
		request.SetBodyRaw(r.request)
		err := client.Do(request, response)
		return expect(response.StatusCode() == http.StatusCreated, err)
	}
}

func (r *rig) serve(h http.Handler) op {
	server := httptest.NewServer(h)
	r.later(server.Close)
	return r.post(server.Listener.Addr().String(), newKey)
}

// withLargeBodies gives a pair's requests and responses about 256 KiB each. A request is a JSON
// array of 3,500 objects.
func withLargeBodies(setup pair) pair {
	return func(r *rig) (op, op) {
		r.request, r.response = must(json.Marshal(newOrderItems(3500))), []byte(text(256<<10))
		return setup(r)
	}
}

func (r *rig) pay(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusCreated)
	must(w.Write(r.response))
}

func overHTTP(r *rig) (op, op) {
	return serveHTTP(r), r.serve(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		must(io.Copy(io.Discard, request.Body))
		check(rawDo(request.Context(), r.raw, request.Header.Get(keyHeader), r.response))
		r.pay(w, request)
	}))
}

func sideBySide(ours, baseline func(*rig) op) pair {
	return func(r *rig) (op, op) { return ours(r), baseline(r) }
}

func serveHTTP(r *rig) op { return r.aroundRouter(http.HandlerFunc(r.pay)) }

// aroundRouter serves a framework's router inside idemhttp. It is the baseline of that
// framework's adapter, so that both sides pay for the framework itself.
func (r *rig) aroundRouter(router http.Handler) op {
	return r.serve(must(idemhttp.New(r.store, idemhttp.SingleTenant, nil))(router))
}

func overGin(r *rig) (op, op) {
	gin.SetMode(gin.ReleaseMode)
	router := func(middleware ...gin.HandlerFunc) http.Handler {
		g := gin.New()
		g.Use(middleware...).POST("/payments", func(c *gin.Context) { c.Data(http.StatusCreated, "application/json", r.response) })
		return g
	}
	return r.serve(router(must(idemgin.New(r.store, idemgin.SingleTenant, nil)))), r.aroundRouter(router())
}

func overEcho(r *rig) (op, op) {
	router := func(middleware ...echo.MiddlewareFunc) http.Handler {
		e := echo.New()
		e.POST("/payments", func(c *echo.Context) error { return c.JSONBlob(http.StatusCreated, r.response) }, middleware...)
		return e
	}
	return r.serve(router(must(idemecho.New(r.store, idemecho.SingleTenant, nil)))), r.aroundRouter(router())
}

func serveFiber(r *rig) op {
	return r.serveFiberWith(must(idemfiber.New(r.store, idemfiber.SingleTenant, nil)))
}

func serveFibersOwn(r *rig) op {
	return r.serveFiberWith(fiberidem.New(fiberidem.Config{
		Lifetime: ttl, KeyHeader: keyHeader, Storage: fiberredis.NewFromConnection(r.Redis),
	}))
}

func (r *rig) serveFiberWith(middleware fiber.Handler) op {
	app, listener := fiber.New(), listen()
	app.Post("/payments", middleware, func(c fiber.Ctx) error {
		return c.Status(http.StatusCreated).Type("json").Send(r.response)
	})
	go func() { check(app.Listener(listener, fiber.ListenConfig{DisableStartupMessage: true})) }()
	r.later(func() { check(app.Shutdown()) })
	// Fiber's own middleware wants 36 characters, and adds no prefix by which to clean up.
	return r.post(listener.Addr().String(), func() string { return (r.rawTable + newKey())[:36] })
}

type testService struct {
	grpc_testing.UnimplementedTestServiceServer
	body []byte
}

func (s testService) UnaryCall(context.Context, *grpc_testing.SimpleRequest) (*grpc_testing.SimpleResponse, error) {
	return &grpc_testing.SimpleResponse{Payload: &grpc_testing.Payload{Body: s.body}}, nil
}

func overGRPC(r *rig) (op, op) {
	service := testService{body: r.response}
	serve := func(interceptor grpc.UnaryServerInterceptor) op {
		server, listener := grpc.NewServer(grpc.UnaryInterceptor(interceptor)), listen()
		grpc_testing.RegisterTestServiceServer(server, service)
		go func() { check(server.Serve(listener)) }()
		r.later(server.Stop)
		conn := must(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
		r.later(func() { check(conn.Close()) })
		client := grpc_testing.NewTestServiceClient(conn)
		return func(ctx context.Context) error {
			_, err := client.UnaryCall(metadata.AppendToOutgoingContext(ctx, keyHeader, newKey()), &grpc_testing.SimpleRequest{Payload: &grpc_testing.Payload{Body: r.request}})
			return err
		}
	}
	return serve(must(idemgrpc.New(r.store, idemgrpc.SingleTenant, nil))),
		serve(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
			check(rawDo(ctx, r.raw, metadata.ValueFromIncomingContext(ctx, keyHeader)[0], service.body))
			return handler(ctx, request)
		})
}
