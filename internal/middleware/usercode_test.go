package middleware_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/repository"
)

// faultInjector is called by each piece of user code with that code's name.
type faultInjector func(ctx context.Context, callback string) error

// requestSender sends a request with the key k, and reports whether it succeeded.
type requestSender func(ctx context.Context) bool

// handlerTimeout is the adapters' Timeout in these tests, in simulated time.
const handlerTimeout = time.Minute

func newHTTPSender(t *testing.T, store *idempotency.Store, inTx bool, inject faultInjector) requestSender {
	scope := func(r *http.Request) (string, error) { return "ann", inject(r.Context(), "scope") }
	once, err := idemhttp.New(store, scope, &idemhttp.Options{
		Transaction: inTx, Timeout: handlerTimeout,
		Key:     func(r *http.Request, _ []byte) (string, error) { return "k", inject(r.Context(), "Key") },
		Payload: func(r *http.Request, _ []byte) (any, error) { return nil, inject(r.Context(), "Payload") },
		Problem: func(w http.ResponseWriter, r *http.Request, p idemhttp.Problem) {
			w.WriteHeader(p.Status)
			_ = inject(r.Context(), "Problem")
		},
	})
	require.NoError(t, err)
	handler := once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Context().Value(faultKey{}) == "Problem":
			<-r.Context().Done() // The middleware answers this with a Problem.
		case inject(r.Context(), "handler") != nil:
			w.WriteHeader(http.StatusInternalServerError)
		default:
			w.WriteHeader(http.StatusCreated)
		}
	}))
	return func(ctx context.Context) bool {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodPost, "/", strings.NewReader("body")))
		return w.Code == http.StatusCreated
	}
}

func newGRPCSender(t *testing.T, store *idempotency.Store, inTx bool, inject faultInjector) requestSender {
	type request struct {
		*emptypb.Empty
		ctx context.Context // Options.Payload has no context of its own.
	}
	scope := func(ctx context.Context) (string, error) { return "ann", inject(ctx, "scope") }
	once, err := idemgrpc.New(store, scope, &idemgrpc.Options{
		Transaction: inTx, Timeout: handlerTimeout,
		Key:     func(ctx context.Context, _ proto.Message) (string, error) { return "k", inject(ctx, "Key") },
		Payload: func(_ string, r proto.Message) (any, error) { return nil, inject(r.(request).ctx, "Payload") },
	})
	require.NoError(t, err)
	return func(ctx context.Context) bool {
		_, err := once(ctx, request{&emptypb.Empty{}, ctx}, &grpc.UnaryServerInfo{FullMethod: "/shop.Bank/Pay"},
			func(ctx context.Context, _ any) (any, error) { return &emptypb.Empty{}, inject(ctx, "handler") })
		return err == nil
	}
}

// faultKey holds, in a request's context, the name of the callback that is to fail.
type faultKey struct{}

// pointerError panics in Error if it is nil.
type pointerError struct{ message string }

func (e *pointerError) Error() string { return e.message }

// faultCase is one fault in one callback. unblock is closed at the end of the test.
type faultCase struct {
	newSender func(*testing.T, *idempotency.Store, bool, faultInjector) requestSender
	inTx      bool
	callback  string
	fault     func(unblock <-chan struct{}) error
}

func TestAdapters_FaultyUserCodeLeaksNothing(t *testing.T) {
	adapters := []struct {
		name      string
		newSender func(*testing.T, *idempotency.Store, bool, faultInjector) requestSender
		callbacks []string
	}{
		{"HTTP", newHTTPSender, []string{"scope", "Key", "Payload", "handler", "Problem"}},
		{"gRPC", newGRPCSender, []string{"scope", "Key", "Payload", "handler"}},
	}
	faults := []struct {
		name  string
		fault func(unblock <-chan struct{}) error
	}{
		{"panic", func(<-chan struct{}) error { panic("in user code") }},
		{"Goexit", func(<-chan struct{}) error { runtime.Goexit(); return nil }},
		{"error", func(<-chan struct{}) error { return errors.New("failed") }},
		{"typed nil", func(<-chan struct{}) error { return (*pointerError)(nil) }},
		{"block", func(unblock <-chan struct{}) error { <-unblock; return errors.New("failed late") }},
	}
	for _, adapter := range adapters {
		for _, callback := range adapter.callbacks {
			for _, fault := range faults {
				for _, inTx := range []bool{false, true} {
					t.Run(fmt.Sprintf("%s/%s/%s/transaction=%t", adapter.name, callback, fault.name, inTx), func(t *testing.T) {
						// The bubble fails the test if a goroutine is left at its end.
						synctest.Test(t, faultCase{adapter.newSender, inTx, callback, fault.fault}.checkNoLeak)
					})
				}
			}
		}
	}
}

func (c faultCase) checkNoLeak(t *testing.T) {
	store, pool := openSingleConnectionStore(t)
	unblock, injected := make(chan struct{}), make(chan struct{})
	defer close(unblock)
	send := c.newSender(t, store, c.inTx, func(ctx context.Context, callback string) error {
		if ctx.Value(faultKey{}) != callback {
			return nil
		}
		close(injected)
		return c.fault(unblock)
	})
	go func() {
		defer func() { _ = recover() }()
		assert.False(t, send(context.WithValue(context.Background(), faultKey{}, c.callback)))
	}()
	<-injected
	time.Sleep(5 * handlerTimeout)
	synctest.Wait()

	assert.Zero(t, pool.Stats().InUse, "connections in use")
	if !c.inTx && slices.Contains([]string{"handler", "Problem"}, c.callback) {
		record, err := store.Scope("ann").Get(t.Context(), "k")
		require.NoError(t, err)
		assert.Equal(t, idempotency.StatusAbandoned, record.Status)
		assert.False(t, send(t.Context()), "the retry of an abandoned key must be rejected")
		require.NoError(t, store.Scope("ann").Free(t.Context(), "k"))
	}
	assert.True(t, send(t.Context()), "the retry must run")
}

// openSingleConnectionStore returns a store on the simulated clock, which one leaked
// connection or slot would block.
func openSingleConnectionStore(t *testing.T) (*idempotency.Store, *sql.DB) {
	db, err := gorm.Open(sqlite.Open(filepath.Join(t.TempDir(), "keys.db") + "?_synchronous=OFF"))
	require.NoError(t, err)
	pool, err := db.DB()
	require.NoError(t, err)
	pool.SetMaxOpenConns(1)
	t.Cleanup(func() { assert.NoError(t, pool.Close()) })
	repo, err := repository.New(t.Context(), db, &repository.Options{Migrate: true, Clock: time.Now})
	require.NoError(t, err)
	store, err := idempotency.New(repo, &idempotency.Options{ManualPurge: true, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	return store, pool
}
