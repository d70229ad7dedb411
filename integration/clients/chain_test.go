package clients

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/idemhttp"
)

// protocol builds the two ends of one hop.
type protocol struct {
	name string
	// serve runs handle behind the idempotency middleware, with Rerun. It passes each
	// successful reply, replays included, to beforeSend.
	serve func(listener net.Listener, store *idempotency.Store, handle handlerFunc, beforeSend func(reply string)) error
	// call makes one call with the retrying client.
	call func(ctx context.Context, address string) (reply string, err error)
}

var protocols = []protocol{{"HTTP", serveHTTP, callHTTP}, {"GRPC", serveGRPC, callGRPC}}

func serveHTTP(listener net.Listener, store *idempotency.Store, handle handlerFunc, beforeSend func(string)) error {
	once, err := idemhttp.New(store, idemhttp.SingleTenant, &idemhttp.Options{Rerun: true, Wait: -1})
	if err != nil {
		return err
	}
	guarded := once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		reply, err := handle(r.Context())
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		w.WriteHeader(http.StatusCreated)
		_, _ = io.WriteString(w, reply)
	}))
	return http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		recorder := httptest.NewRecorder()
		guarded.ServeHTTP(recorder, r)
		if recorder.Code == http.StatusCreated {
			beforeSend(recorder.Body.String())
		}
		maps.Copy(w.Header(), recorder.Header())
		w.Header().Set("Connection", "close") // net/http itself resends a keyed request on a reused connection.
		w.WriteHeader(recorder.Code)
		_, _ = recorder.Body.WriteTo(w)
	}))
}

func callHTTP(ctx context.Context, address string) (string, error) {
	url := "http://" + address + "/charges"
	client := &http.Client{Transport: idemhttp.NewTransport(nil, nil)}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(`{"cents":500}`))
	if err != nil {
		return "", err
	}
	response, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusCreated {
		return "", fmt.Errorf("status %d: %s", response.StatusCode, body)
	}
	return string(body), err
}

func serveGRPC(listener net.Listener, store *idempotency.Store, handle handlerFunc, beforeSend func(string)) error {
	once, err := idemgrpc.New(store, idemgrpc.SingleTenant, &idemgrpc.Options{Rerun: true, Wait: -1})
	if err != nil {
		return err
	}
	observe := func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		reply, err := next(ctx, request)
		if err == nil {
			beforeSend(reply.(*pb.SimpleResponse).GetUsername())
		}
		return reply, err
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(observe, once))
	defer server.Stop()
	pb.RegisterTestServiceServer(server, &service{handle: handle})
	return server.Serve(listener)
}

func callGRPC(ctx context.Context, address string) (string, error) {
	credentials := plaintext
	conn, err := grpc.NewClient(address, credentials, grpc.WithChainUnaryInterceptor(idemgrpc.NewClientInterceptor(nil)))
	if err != nil {
		return "", err
	}
	defer conn.Close()
	reply, err := pb.NewTestServiceClient(conn).UnaryCall(ctx, &pb.SimpleRequest{})
	return reply.GetUsername(), err
}

// lossyListener can close the connections that it has accepted, so that a reply is lost.
type lossyListener struct {
	net.Listener
	conns sync.Map
}

func (l *lossyListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.conns.Store(conn, nil)
	}
	return conn, err
}

func (l *lossyListener) closeConnections() {
	for conn := range l.conns.Range {
		_ = conn.(net.Conn).Close()
	}
}

// TestMain lets the test binary be the chain's middle service.
func TestMain(m *testing.M) {
	for _, p := range protocols {
		if p.name == os.Getenv("CHAIN_PROTOCOL") {
			log.Fatal(runShop(p, os.Getenv("CHAIN_DATABASE"), os.Getenv("CHAIN_BANK")))
		}
	}
	m.Run()
}

// runShop serves the listener at file descriptor 3. Its handler calls the bank. It writes its
// first reply to standard output, and loses it.
func runShop(p protocol, databasePath, bankAddress string) error {
	db, err := gorm.Open(sqlite.Open(databasePath))
	if err != nil {
		return err
	}
	store, err := idempotency.Open(context.Background(), db, &idempotency.Options{Lease: 2 * time.Second})
	if err != nil {
		return err
	}
	inherited, err := net.FileListener(os.NewFile(3, "listener"))
	if err != nil {
		return err
	}
	listener := &lossyListener{Listener: inherited}
	var loseReply sync.Once
	return p.serve(listener, store, func(ctx context.Context) (string, error) {
		receipt, err := p.call(ctx, bankAddress)
		return "order " + rand.Text() + " paid with " + receipt, err
	}, func(reply string) {
		loseReply.Do(func() {
			fmt.Print(reply)
			listener.closeConnections()
		})
	})
}

// The client calls the shop, and the shop calls the bank. The bank's first reply is lost, and
// the shop is killed during its retry. The first reply of the restarted shop is lost too.
func TestChain_OneEffectAndFirstResponse(t *testing.T) {
	for _, p := range protocols {
		t.Run(p.name, func(t *testing.T) {
			t.Parallel()
			bankListener, bankStore := &lossyListener{Listener: listenOnLoopback(t)}, newMemoryStore(t)
			var chargeCount, bankReplyCount atomic.Int32
			shopRetried, shopKilled := make(chan struct{}), make(chan struct{})
			go func() {
				_ = p.serve(bankListener, bankStore, func(context.Context) (string, error) {
					return fmt.Sprint("charge ", chargeCount.Add(1)), nil
				}, func(string) {
					switch bankReplyCount.Add(1) {
					case 1:
						bankListener.closeConnections()
					case 2:
						close(shopRetried)
						<-shopKilled
					}
				})
			}()

			shopListener, databasePath := listenOnLoopback(t), filepath.Join(t.TempDir(), "shop.db")
			listenerFile, err := shopListener.File()
			require.NoError(t, err)
			defer listenerFile.Close()
			var lostReply bytes.Buffer
			startShop := func() (kill func()) {
				shop := exec.CommandContext(t.Context(), os.Args[0])
				shop.Env = append(os.Environ(),
					"CHAIN_PROTOCOL="+p.name, "CHAIN_DATABASE="+databasePath, "CHAIN_BANK="+bankListener.Addr().String())
				shop.ExtraFiles, shop.Stdout, shop.Stderr = []*os.File{listenerFile}, &lostReply, os.Stderr
				require.NoError(t, shop.Start())
				return func() { _, _ = shop.Process.Kill(), shop.Wait() }
			}

			killShop := startShop()
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			var reply string
			var callErr error
			callDone := make(chan struct{})
			go func() {
				defer close(callDone)
				defer cancel()
				reply, callErr = p.call(ctx, shopListener.Addr().String())
			}()
			select {
			case <-shopRetried:
			case <-callDone:
			}
			killShop()
			close(shopKilled)
			killShop = startShop()
			<-callDone
			killShop()

			require.NoError(t, callErr)
			assert.Regexp(t, `^order \w+ paid with charge 1$`, reply)
			assert.Equal(t, lostReply.String(), reply)
			assert.EqualValues(t, 1, chargeCount.Load())
			assert.GreaterOrEqual(t, bankReplyCount.Load(), int32(3))
		})
	}
}
