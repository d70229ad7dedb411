package web

import (
	"context"
	"errors"
	"net/http"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/gofiber/fiber/v3"
	fiberrecover "github.com/gofiber/fiber/v3/middleware/recover"
	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/contrib/idemecho"
	"github.com/idempotency/idempotency/contrib/idemfiber"
	"github.com/idempotency/idempotency/contrib/idemgin"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

type appTxKey struct{}

// createCharge is a repository method that takes its transaction from ctx, or else uses the pool.
func createCharge(ctx context.Context, db *gorm.DB) error {
	if tx, ok := ctx.Value(appTxKey{}).(*gorm.DB); ok {
		db = tx
	}
	// database/sql calls Done on another goroutine, which on a *gin.Context races with gin itself.
	return db.WithContext(context.WithoutCancel(ctx)).Create(&charge{}).Error
}

func TestTransaction_RepositoryJoinsThroughBindTx(t *testing.T) {
	eachStackInMode(t, true, func(r *rig) {
		store, backend := testdb.New(r.T, "sqlite").Store(r.T, idempotency.Options{
			BindTx: func(ctx context.Context, tx *gorm.DB) context.Context { return context.WithValue(ctx, appTxKey{}, tx) },
		})
		r.store, r.db = store, backend.DB
		require.NoError(r, r.db.AutoMigrate(&charge{}))
		r.start(idemhttp.Options{}, func(c call) (answer, error) {
			assert.ErrorIs(r, r.db.WithContext(c.ctx).Create(&charge{}).Error, idempotency.ErrOutsideTx)
			assert.NoError(r, createCharge(c.ctx, r.db))
			assert.NoError(r, idempotency.Tx(c.ctx).Create(&charge{}).Error)
			return obey(c)
		})
		assert.Equal(r, 500, r.post("Do: fail").status)
		r.committed(0)
		r.replays(r.post(), r.post())
		r.committed(3) // The rig inserts one, and the handler two.
	})
}

// contextHooks are called with each form of a framework's context.
type contextHooks struct {
	store        *idempotency.Store
	handler      func(action string, contexts ...context.Context) error
	errorHandler func(contexts ...context.Context)
	afterHandler func(contexts ...context.Context) // Outer middleware calls it.
}

var transactionMode = &idemhttp.Options{Transaction: true}

func serveGinHooks(t *testing.T, h contextHooks) string {
	router := gin.New()
	router.POST("/pay/7", func(c *gin.Context) {
		c.Next()
		if len(c.Errors) > 0 {
			h.errorHandler(c, c.Request.Context())
		}
		h.afterHandler(c, c.Request.Context())
	}, gin.RecoveryWithWriter(nil), must(idemgin.New(h.store, idemgin.SingleTenant, transactionMode)), func(c *gin.Context) {
		if err := h.handler(c.GetHeader("Do"), c, c.Request.Context()); err != nil {
			_ = c.Error(err)
		}
	})
	return serve(t, router)
}

func serveEchoHooks(t *testing.T, h contextHooks) string {
	e := echo.New()
	e.HTTPErrorHandler = func(c *echo.Context, _ error) {
		h.errorHandler(c.Request().Context())
		_ = c.NoContent(http.StatusInternalServerError)
	}
	e.POST("/pay/7", func(c *echo.Context) error {
		return h.handler(c.Request().Header.Get("Do"), c.Request().Context())
	}, func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			defer func() { h.afterHandler(c.Request().Context()) }()
			return next(c)
		}
	}, middleware.Recover(), must(idemecho.New(h.store, idemecho.SingleTenant, transactionMode)))
	return serve(t, e)
}

func serveFiberHooks(t *testing.T, h contextHooks) string {
	f := fiber.New(fiber.Config{ErrorHandler: func(c fiber.Ctx, _ error) error {
		h.errorHandler(c, c.Context())
		return c.SendStatus(http.StatusInternalServerError)
	}})
	f.Post("/pay/7", func(c fiber.Ctx) error {
		defer func() { h.afterHandler(c, c.Context()) }()
		return c.Next()
	}, fiberrecover.New(), must(idemfiber.New(h.store, idemfiber.SingleTenant, transactionMode)), func(c fiber.Ctx) error {
		return h.handler(c.Get("Do"), c, c.Context())
	})
	return serveFiber(t, f)
}

func TestTransaction_OuterMiddlewareGetsItsContextBack(t *testing.T) {
	for _, framework := range []struct {
		name  string
		serve func(*testing.T, contextHooks) string
	}{{"gin", serveGinHooks}, {"echo", serveEchoHooks}, {"fiber", serveFiberHooks}} {
		t.Run(framework.name, func(t *testing.T) {
			// The audit rows go to a second database, since the transaction locks the whole of the first.
			r, audit := newRig(t), newRig(t)
			writeAudit := func(contexts ...context.Context) {
				for _, ctx := range contexts {
					assert.NoError(t, createCharge(ctx, audit.db))
				}
			}
			r.url = framework.serve(t, contextHooks{
				store: r.store, errorHandler: writeAudit,
				handler: func(action string, contexts ...context.Context) error {
					for _, ctx := range contexts {
						assert.NotNil(t, idempotency.Tx(ctx))
						assert.ErrorIs(t, createCharge(ctx, r.db), idempotency.ErrOutsideTx)
					}
					switch action {
					case "panic":
						panic("in the handler")
					case "fail":
						return errors.New("failed")
					}
					return nil
				},
				afterHandler: func(contexts ...context.Context) {
					r.runs.Add(1)
					for _, ctx := range contexts {
						assert.Nil(t, idempotency.Tx(ctx))
						assert.NoError(t, createCharge(ctx, r.db))
					}
				},
			})
			assert.Equal(t, []int{500, 500, 200}, []int{r.post("Do: fail").status, r.post("Do: panic").status, r.post().status})
			assert.EqualValues(t, 3, r.runs.Load())
		})
	}
}
