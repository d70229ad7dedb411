package web

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/contrib/idemgin"
	"github.com/idempotency/idempotency/repository/memrepo"
)

// renderFixture is a gin router in memory whose handler leaves an error to outer middleware.
type renderFixture struct {
	store  *idempotency.Store
	router *gin.Engine
	// disconnect ends the context of the current request, as a closed connection does.
	disconnect context.CancelFunc
}

// newRenderFixture mounts render outermost, then the between middleware, then idemgin.
func newRenderFixture(render func(*renderFixture, *gin.Context), between ...gin.HandlerFunc) *renderFixture {
	f := &renderFixture{store: must(idempotency.New(memrepo.New(nil), &idempotency.Options{MaxResult: maxResult})), router: gin.New()}
	f.router.Use(gin.RecoveryWithWriter(nil), func(c *gin.Context) {
		c.Next()
		if len(c.Errors) > 0 {
			render(f, c)
		}
	})
	f.router.Use(between...).POST("/pay", must(idemgin.New(f.store, idemgin.SingleTenant, nil)), func(c *gin.Context) {
		_ = c.Error(errors.New("cents is missing"))
	})
	return f
}

// post serves a request with the context that net/http would give it.
func (f *renderFixture) post() *httptest.ResponseRecorder {
	ctx, cancel := context.WithCancel(context.WithValue(context.Background(), http.ServerContextKey, &http.Server{}))
	defer cancel()
	f.disconnect = cancel
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodPost, "/pay", nil)
	r.Header.Set("Idempotency-Key", "k")
	f.router.ServeHTTP(w, r)
	return w
}

// renderInParts returns a renderer that writes a JSON document, calls pause, and writes another.
func renderInParts(pause func(*renderFixture)) func(*renderFixture, *gin.Context) {
	return func(f *renderFixture, c *gin.Context) {
		c.JSON(http.StatusBadRequest, gin.H{"error": "invalid"})
		pause(f)
		_, _ = c.Writer.WriteString("\n{\"field\":\"cents\"}")
	}
}

func renderText(_ *renderFixture, c *gin.Context) { c.String(http.StatusBadRequest, "invalid") }

func withoutCancel(c *gin.Context) {
	c.Request = c.Request.WithContext(context.WithoutCancel(c.Request.Context()))
}

func withRequestTimeout(c *gin.Context) {
	ctx, cancel := context.WithTimeout(c.Request.Context(), time.Minute)
	defer cancel()
	c.Request = c.Request.WithContext(ctx)
	c.Next()
}

func delayRendering(c *gin.Context) {
	c.Next()
	time.Sleep(time.Second)
}

func TestGin_RenderedErrorReplaysWholeAfterDrain(t *testing.T) {
	for _, c := range []struct {
		name    string
		render  func(*renderFixture, *gin.Context)
		between []gin.HandlerFunc
	}{
		{name: "plain text", render: renderText},
		{name: "context that never ends", render: renderText, between: []gin.HandlerFunc{withoutCancel}},
		{name: "disconnection after a flushed part", render: func(f *renderFixture, c *gin.Context) {
			renderInParts(func(*renderFixture) {
				c.Writer.Flush()
				f.disconnect()
				time.Sleep(time.Second)
			})(f, c)
		}},
		{name: "two parts", render: renderInParts(func(*renderFixture) {})},
		{name: "two leases between parts", render: renderInParts(func(*renderFixture) { time.Sleep(time.Minute) })},
		{name: "disconnection between parts", render: renderInParts(func(f *renderFixture) {
			f.disconnect()
			time.Sleep(10 * time.Millisecond)
		})},
		{
			name: "context cancelled before rendering", between: []gin.HandlerFunc{delayRendering, withRequestTimeout},
			render: renderInParts(func(*renderFixture) { time.Sleep(time.Second) }),
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newRenderFixture(c.render, c.between...)
				first := f.post()
				require.NoError(t, f.store.Drain(t.Context()))
				assert.Equal(t, idempotency.StatusDone, must(f.store.Scope("default").Get(t.Context(), "k")).Status)

				retry := f.post()
				assert.Equal(t, "true", retry.Header().Get("Idempotent-Replayed"))
				assert.Equal(t, []any{400, first.Body.String(), first.Header().Get("Content-Type")},
					[]any{retry.Code, retry.Body.String(), retry.Header().Get("Content-Type")})
			})
		})
	}
}

func TestGin_FaultyRendererEndsLease(t *testing.T) {
	for _, c := range []struct {
		name, expectedProblem string
		render                func(*renderFixture, *gin.Context)
	}{
		{"panic", "abandoned", func(*renderFixture, *gin.Context) { panic("in the renderer") }},
		{"blocks past Timeout", "abandoned", renderInParts(func(*renderFixture) { time.Sleep(time.Hour) })},
		{"exceeds MaxResult", "no-result", func(_ *renderFixture, c *gin.Context) { c.String(400, strings.Repeat("x", maxResult)) }},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newRenderFixture(c.render)
				f.post()
				require.NoError(t, f.store.Drain(t.Context()))
				assert.Contains(t, f.post().Body.String(), "urn:idempotency:"+c.expectedProblem)
			})
		})
	}
}
