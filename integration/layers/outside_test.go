package layers

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/gofiber/fiber/v3"
	"github.com/labstack/echo/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/emptypb"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/contrib/idemecho"
	"github.com/idempotency/idempotency/contrib/idemfiber"
	"github.com/idempotency/idempotency/contrib/idemgin"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

func init() { gin.SetMode(gin.ReleaseMode) }

// newAdapterCall returns the txCall for an HTTP adapter in transaction mode. serve mounts handle,
// which returns the response's status, and sends the request. The call returns fn's error.
func newAdapterCall(name string, serve func(*idempotency.Store, *http.Request, func(context.Context) int) error) txCall {
	return txCall{name, func(ctx context.Context, s *idempotency.Store, key string, fn txFunc) (fnErr error) {
		request := httptest.NewRequestWithContext(ctx, http.MethodPost, "/", nil)
		request.Header.Set("Idempotency-Key", key)
		err := serve(s, request, func(ctx context.Context) int {
			fnErr = fn(ctx, idempotency.Tx(ctx))
			if fnErr != nil {
				return http.StatusInternalServerError
			}
			return http.StatusCreated
		})
		if err != nil {
			return err
		}
		return fnErr
	}}
}

var httpCall = newAdapterCall("net/http", func(s *idempotency.Store, r *http.Request, handle func(context.Context) int) error {
	once, err := idemhttp.New(s, idemhttp.SingleTenant, &idemhttp.Options{Transaction: true})
	if err == nil {
		handler := func(w http.ResponseWriter, r *http.Request) { w.WriteHeader(handle(r.Context())) }
		once(http.HandlerFunc(handler)).ServeHTTP(httptest.NewRecorder(), r)
	}
	return err
})

func newGinCall(name string, selectContext func(*gin.Context) context.Context) txCall {
	return newAdapterCall(name, func(s *idempotency.Store, r *http.Request, handle func(context.Context) int) error {
		once, err := idemgin.New(s, idemgin.SingleTenant, &idemgin.Options{Transaction: true})
		if err == nil {
			router := gin.New()
			router.POST("/", once, func(c *gin.Context) { c.String(handle(selectContext(c)), "") })
			router.ServeHTTP(httptest.NewRecorder(), r)
		}
		return err
	})
}

var adapterCalls = []txCall{
	httpCall,
	newGinCall("gin", func(c *gin.Context) context.Context { return c.Request.Context() }),
	newAdapterCall("echo", func(s *idempotency.Store, r *http.Request, handle func(context.Context) int) error {
		once, err := idemecho.New(s, idemecho.SingleTenant, &idemecho.Options{Transaction: true})
		if err == nil {
			router := echo.New()
			router.POST("/", func(c *echo.Context) error { return c.NoContent(handle(c.Request().Context())) }, once)
			router.ServeHTTP(httptest.NewRecorder(), r)
		}
		return err
	}),
	newAdapterCall("Fiber", func(s *idempotency.Store, r *http.Request, handle func(context.Context) int) error {
		once, err := idemfiber.New(s, idemfiber.SingleTenant, &idemfiber.Options{Transaction: true})
		if err != nil {
			return err
		}
		app := fiber.New()
		app.Post("/", once, func(c fiber.Ctx) error { return c.SendStatus(handle(c.Context())) })
		response, err := app.Test(r, fiber.TestConfig{})
		if err != nil {
			return err
		}
		return response.Body.Close()
	}),
	{"gRPC", func(ctx context.Context, s *idempotency.Store, key string, fn txFunc) error {
		intercept, err := idemgrpc.New(s, idemgrpc.SingleTenant, &idemgrpc.Options{Transaction: true})
		if err != nil {
			return err
		}
		ctx = metadata.NewIncomingContext(ctx, metadata.Pairs("idempotency-key", key))
		info := &grpc.UnaryServerInfo{FullMethod: "/shop.Orders/Create"}
		_, err = intercept(ctx, &emptypb.Empty{}, info, func(ctx context.Context, _ any) (any, error) {
			return &emptypb.Empty{}, fn(ctx, idempotency.Tx(ctx))
		})
		return err
	}},
}

func TestBindTx_RepositoryIsRejectedWithoutItAndAtomicWithIt(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		f := newFixture(t, p)
		unbound, bound := f.newStore(idempotency.Options{}), f.newBoundStore()
		for index, call := range append(adapterCalls, storeCalls...) {
			t.Run(call.name, func(t *testing.T) {
				var writeErr error
				createOrder := func(ctx context.Context, _ *gorm.DB) error {
					writeErr = f.createOrder(ctx)
					return writeErr
				}
				require.Error(t, call.run(t.Context(), unbound, call.name, createOrder))
				require.ErrorIs(t, writeErr, idempotency.ErrOutsideTx)
				for _, remedy := range []string{"through tx", "Options.BindTx", "AllowOutsideTx"} {
					require.ErrorContains(t, writeErr, remedy)
				}
				require.Error(t, call.run(t.Context(), bound, call.name, func(ctx context.Context, tx *gorm.DB) error {
					assert.NoError(t, createOrder(ctx, tx))
					return errInjected
				}))
				require.Equal(t, index, f.countOrders())
				for range 2 {
					require.NoError(t, call.run(t.Context(), bound, call.name, createOrder))
					require.Equal(t, index+1, f.countOrders())
				}
			})
		}
	})
}

func TestErrOutsideTx_AppliesToFrameworksOwnContext(t *testing.T) {
	t.Parallel()
	f := newFixture(t, testdb.New(t, "sqlite"))
	// database/sql calls Done on another goroutine, and a *gin.Context then reads a field that
	// middleware and gin itself write. WithoutCancel keeps only its values.
	call := newGinCall("gin", func(c *gin.Context) context.Context { return context.WithoutCancel(c) })
	require.ErrorIs(t, call.run(t.Context(), f.newBoundStore(), "k", func(ctx context.Context, tx *gorm.DB) error {
		assert.NoError(t, tx.WithContext(ctx).Create(&order{}).Error)
		return f.db.WithContext(ctx).Create(&order{}).Error
	}), idempotency.ErrOutsideTx)
	assert.Zero(t, f.countOrders())
}

func TestCurrentTx_CallsRollBackWithApplicationTx(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		f := newFixture(t, p)
		s := f.newBoundStore()
		createOrder := func(ctx context.Context, _ *gorm.DB) error { return f.createOrder(ctx) }
		require.ErrorIs(t, f.runInTx(t.Context(), func(ctx context.Context) error {
			require.NoError(t, runDoTx(ctx, s, "DoTx", createOrder))
			require.NoError(t, runDoBatchTx(ctx, s, "DoBatchTx", createOrder))
			require.NoError(t, s.Store(ctx, "Store"))
			_, err := s.ReserveAll(ctx, []string{"ReserveAll"})
			require.NoError(t, err)
			exists, err := s.Exists(ctx, "Store")
			require.NoError(t, err)
			require.True(t, exists)

			_, err = idempotency.Do[int](ctx, s, idempotency.Request{Key: "Do"}, nil)
			require.ErrorContains(t, err, "use DoTx")
			require.ErrorContains(t, runStepTx(ctx, s, "flow", createOrder), "WithTx")
			return errInjected
		}), errInjected)
		assert.Zero(t, f.countOrders())
		for _, key := range []string{"DoTx", "DoBatchTx", "Store", "ReserveAll"} {
			assert.False(t, hasKey(t, s, key), key)
		}
		require.NoError(t, runDoTx(t.Context(), s, "DoTx", createOrder))
		assert.Equal(t, 1, f.countOrders())
		assert.ErrorContains(t, s.Store(bindTx(t.Context(), f.db), "k"), "Options.CurrentTx must return an open transaction")
	})
}

func TestErrOutsideTx_RejectsWriteInApplicationTxWithoutCurrentTx(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		f := newFixture(t, p)
		s := f.newStore(idempotency.Options{})
		createOrder := func(ctx context.Context, _ *gorm.DB) error { return f.createOrder(ctx) }
		require.ErrorIs(t, f.runInTx(t.Context(), func(ctx context.Context) error { return runDoTx(ctx, s, "k", createOrder) }), idempotency.ErrOutsideTx)
		require.False(t, hasKey(t, s, "k"))

		require.NoError(t, f.runInTx(t.Context(), func(ctx context.Context) error {
			earlier := findTx(ctx).WithContext(ctx).Session(&gorm.Session{PrepareStmt: true})
			return runDoTx(ctx, s.WithTx(findTx(ctx)), "k", func(ctx context.Context, tx *gorm.DB) error {
				require.NoError(t, earlier.WithContext(ctx).Create(&order{}).Error)
				return createOrder(ctx, tx)
			})
		}), "under WithTx, the caller's handles are the same transaction")
		assert.Equal(t, 2, f.countOrders())
	})
}

func TestAllowOutsideTx_WriteSurvivesRollback(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.Servers, func(t *testing.T, p testdb.Place) {
		f := newFixture(t, p)
		s, db := f.newBoundStore(), f.db
		require.ErrorIs(t, runDoTx(t.Context(), s, "k", func(ctx context.Context, tx *gorm.DB) error {
			require.NoError(t, tx.Create(&order{Item: "rolled back"}).Error)
			auditRow := order{Item: "audit"}
			err := db.WithContext(idempotency.AllowOutsideTx(ctx)).Create(&auditRow).Error
			require.NoError(t, err)
			require.NoError(t, s.Store(idempotency.AllowOutsideTx(ctx), "outside"))
			return errInjected
		}), errInjected)
		assert.Equal(t, 1, f.countOrders())
		assert.True(t, hasKey(t, s, "outside"))
	})
}

func TestErrOutsideTx_NestedCallsFollowTheirOwnKey(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.Servers, func(t *testing.T, p testdb.Place) {
		f, other := newFixture(t, p), newFixture(t, testdb.New(t, "sqlite"))
		s := f.newStore(idempotency.Options{})
		require.ErrorIs(t, runDoTx(t.Context(), s, "outer", func(ctx context.Context, outerTx *gorm.DB) error {
			requireRejected := func(ctx context.Context, db *gorm.DB) {
				require.ErrorIs(t, db.WithContext(ctx).Create(&order{}).Error, idempotency.ErrOutsideTx)
			}
			requireRejected(ctx, other.db)
			require.NoError(t, runDoTx(ctx, s, "DoTx", func(ctx context.Context, tx *gorm.DB) error {
				require.Same(t, tx, idempotency.Tx(ctx))
				requireRejected(ctx, outerTx)
				return createThroughTx(ctx, tx)
			}))
			_, err := idempotency.Do(ctx, s, idempotency.Request{Key: "Do"}, func(ctx context.Context) (int, error) {
				require.Nil(t, idempotency.Tx(ctx))
				requireRejected(ctx, outerTx)
				return 1, f.db.WithContext(ctx).Create(&order{}).Error
			})
			require.NoError(t, err)
			return errInjected
		}), errInjected)
		assert.Equal(t, 2, f.countOrders(), "each nested call has committed its row with its key")
		assert.True(t, hasKey(t, s, "DoTx") && hasKey(t, s, "Do"))
	})
}

func TestErrOutsideTx_RejectsWriteBetweenSteps(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		f := newFixture(t, p)
		require.NoError(t, runFlow(t.Context(), f.newBoundStore(), "k", func(ctx context.Context) error {
			assert.ErrorIs(t, f.createOrder(ctx), idempotency.ErrOutsideTx)
			assert.NoError(t, f.db.WithContext(ctx).Find(&[]order{}).Error)
			_, err := idempotency.Step(ctx, "step", func(ctx context.Context, _ string) (int, error) { return 1, f.createOrder(ctx) })
			assert.NoError(t, err)
			_, err = idempotency.StepOnce(ctx, "once", func(ctx context.Context) (int, error) { return 1, f.createOrder(ctx) })
			assert.ErrorIs(t, f.createOrder(ctx), idempotency.ErrOutsideTx)
			return err
		}))
		assert.Equal(t, 2, f.countOrders())
	})
}
