package main

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/idemhttp"
)

func openStore(t *testing.T, o *idempotency.Options) *idempotency.Store {
	store, err := idempotency.Open(t.Context(), openDatabase(t), o)
	require.NoError(t, err)
	return store
}

func writeFile(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// runInDefaultScope runs the tool on a key of an adapter that has a single tenant.
func runInDefaultScope(t *testing.T, code int, args ...string) string {
	t.Helper()
	return runCommand(t, code, append(args, "--scope", "default")...)
}

const traceID = "4bf92f3577b34da6a3ce929d0e0e4736"

// newHTTPClient returns a function that sends a request with a key to handler, behind the middleware.
func newHTTPClient(t *testing.T, store *idempotency.Store, o *idemhttp.Options, handler http.HandlerFunc) func(key string) *httptest.ResponseRecorder {
	once, err := idemhttp.New(store, idemhttp.SingleTenant, o)
	require.NoError(t, err)
	return func(key string) *httptest.ResponseRecorder {
		r, w := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/payments?card=4242x", nil), httptest.NewRecorder()
		r.Header.Set("Idempotency-Key", key)
		r.Header.Set("Traceparent", "00-"+traceID+"-00f067aa0ba902b7-01")
		once(handler).ServeHTTP(w, r)
		return w
	}
}

func TestAnAbandonedHTTPKeyIsExplainedAndAnswered(t *testing.T) {
	send := newHTTPClient(t, openStore(t, nil), nil, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
	send("k")
	for _, printed := range []string{runCommand(t, 0, "list"), runCommand(t, 0, "list", "--json"), runInDefaultScope(t, 0, "show", "k")} {
		assert.Regexp(t, `(?s)abandoned.*HTTP POST /payments.*`+traceID+`.*502`, printed)
		assert.NotContains(t, printed, "4242x")
	}

	for want, flags := range map[string][]string{
		"use --status":       {"--done", "--result", `{"id":1}`},
		"an HTTP client":     {"--done", "--grpc-status", "5"},
		"between 200":        {"--done", "--status", "103"},
		"has no body":        {"--done", "--status", "204", "--body", "x"},
		"'Name: value'":      {"--done", "--status", "201", "--header", "A: b\r\nC: d"},
		"for the server":     {"--done", "--status", "201", "--header", "content-length: 1"},
		"need --status":      {"--done", "--body", "x"},
		"one kind":           {"--done", "--status", "201", "--result", "1"},
		"larger than":        {"--done", "--status", "201", "--body", "@" + writeFile(t, strings.Repeat("x", 1<<20+1))},
		"no answer to":       {"--replace", "--status", "201"},
		"none of the others": {"--free", "--status", "201"},
	} {
		assert.Contains(t, runInDefaultScope(t, 1, append([]string{"resolve", "k"}, flags...)...), want)
	}

	runInDefaultScope(t, 0, "resolve", "k", "--done", "--status", "201", "--header", "location: /payments/1", "--body", "@"+writeFile(t, `{"id":2}`))
	assert.Contains(t, runInDefaultScope(t, 1, "resolve", "k", "--done", "--status", "201"), "--replace")
	assert.Contains(t, runInDefaultScope(t, 1, "resolve", "k", "--replace", "--result", "1"), "use --status")
	runInDefaultScope(t, 0, "resolve", "k", "--replace", "--status", "201", "--header", "location: /payments/1", "--body", `{"id":1}`)
	response := send("k")
	assert.Equal(t, http.StatusCreated, response.Code)
	assert.Equal(t, "/payments/1", response.Header().Get("Location"))
	assert.Equal(t, "application/json", response.Header().Get("Content-Type"))
	assert.JSONEq(t, `{"id":1}`, response.Body.String())
}

func TestShowPrintsAStoredResponse(t *testing.T) {
	for _, inTx := range []bool{false, true} {
		newHTTPClient(t, openStore(t, nil), &idemhttp.Options{Transaction: inTx}, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			w.WriteHeader(http.StatusPaymentRequired)
			z := gzip.NewWriter(w)
			_, _ = io.WriteString(z, "card\ndeclined\x1b[2J")
			_ = z.Close()
		})("k")
		assert.NotContains(t, runInDefaultScope(t, 0, "show", "k"), "declined")
		assert.Regexp(t, `(?s)REPLY +HTTP 402 Payment Required\nHEADER +Content-Encoding: gzip\n.*BODY +card\n +declined\\u001b`,
			runInDefaultScope(t, 0, "show", "k", "--result"))
		var shown recordView
		require.NoError(t, json.Unmarshal([]byte(runInDefaultScope(t, 0, "show", "k", "--result", "--json")), &shown))
		assert.Equal(t, "card\ndeclined\x1b[2J", shown.Reply.Body)
	}
}

func TestAnAbandonedGRPCKeyIsAnswered(t *testing.T) {
	once, err := idemgrpc.New(openStore(t, nil), idemgrpc.SingleTenant, nil)
	require.NoError(t, err)
	call := func() (any, error) {
		ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs("idempotency-key", "k"))
		return once(ctx, wrapperspb.Int64(500), &grpc.UnaryServerInfo{FullMethod: "/Bank/Pay"},
			func(context.Context, any) (any, error) { return nil, status.Error(codes.Internal, "lost") })
	}
	_, _ = call()
	assert.Contains(t, runInDefaultScope(t, 0, "show", "k"), "gRPC /Bank/Pay")
	for want, flags := range map[string][]string{
		"use --grpc-status": {"--status", "200"},
		"not a gRPC code":   {"--grpc-status", "17"},
		"needs --grpc-type": {"--grpc-status", "OK"},
		"binary form":       {"--grpc-type", "a.B", "--body", `{"id":1}`},
		"only the status":   {"--grpc-status", "Canceled", "--body", "x"},
	} {
		assert.Contains(t, runInDefaultScope(t, 1, append([]string{"resolve", "k", "--done"}, flags...)...), want)
	}

	runInDefaultScope(t, 0, "resolve", "k", "--done", "--grpc-status", "FailedPrecondition", "--grpc-message", "declined")
	_, err = call()
	assert.Equal(t, status.Error(codes.FailedPrecondition, "declined").Error(), err.Error())
	assert.Regexp(t, `REPLY +gRPC 9 FAILED_PRECONDITION\nMESSAGE +declined`, runInDefaultScope(t, 0, "show", "k", "--result"))

	body, err := proto.Marshal(wrapperspb.String("paid"))
	require.NoError(t, err)
	runInDefaultScope(t, 0, "resolve", "k", "--replace", "--grpc-type", "google.protobuf.StringValue", "--body", "@"+writeFile(t, string(body)), "--header", "Shard: 3")
	reply, err := call()
	require.NoError(t, err)
	assert.Equal(t, "paid", reply.(*wrapperspb.StringValue).GetValue())
	assert.Regexp(t, `gRPC 0 OK\nHEADER +shard: 3\nTYPE +google.protobuf.StringValue\nBODY +1:\s*"paid"`, runInDefaultScope(t, 0, "show", "k", "--result"))
}

// attemptKey calls Do with work that returns "private" and failure.
func attemptKey(t *testing.T, s *idempotency.Store, key string, failure error) (string, error) {
	r, err := idempotency.Do(t.Context(), s, idempotency.Request{Key: key}, func(context.Context) (string, error) { return "private", failure })
	return r.Value, err
}

var errLost = idempotency.Unknown(errors.New("the provider hung up"))

func TestAMistypedResultIsRefusedOrReplaced(t *testing.T) {
	store := openStore(t, nil)
	_, _ = attemptKey(t, store, "k", errLost)
	assert.Contains(t, runCommand(t, 1, "resolve", "k", "--done", "--result", "receipt-1"), "not valid JSON")
	assert.Contains(t, runCommand(t, 1, "resolve", "k", "--done", "--status", "201"), "use --result")
	runCommand(t, 0, "resolve", "k", "--done", "--result", "receipt-1", "--force")
	_, err := attemptKey(t, store, "k", nil)
	require.ErrorIs(t, err, idempotency.ErrNoResult)

	assert.Contains(t, runCommand(t, 1, "resolve", "k", "--replace"), "needs the new answer")
	runCommand(t, 0, "resolve", "k", "--replace", "--result", "@"+writeFile(t, `"receipt-1"`+"\n"))
	got, err := attemptKey(t, store, "k", nil)
	require.NoError(t, err)
	assert.Equal(t, "receipt-1", got)
}

func TestAStuckFlowIsShownAndResumed(t *testing.T) {
	const window = 2 * time.Second
	store := openStore(t, &idempotency.Options{RerunWindow: window})
	var providerKey string
	failure := errLost
	flow := idempotency.NewFlow("checkout", func(ctx context.Context, cents int) (int, error) {
		_, _ = idempotency.StepTx(ctx, "order", func(context.Context, *gorm.DB) (string, error) { return "private", nil })
		return idempotency.Step(ctx, "charge", func(_ context.Context, key string) (int, error) {
			providerKey = key
			return cents, failure
		})
	})
	_, err := flow.Do(t.Context(), store, "k", 5)
	require.ErrorIs(t, err, idempotency.ErrInProgress)
	time.Sleep(window + 50*time.Millisecond)
	failure = nil
	_, err = flow.Do(t.Context(), store, "k", 5)
	require.ErrorIs(t, err, idempotency.ErrAbandoned)

	assert.Regexp(t, `abandoned .* checkout +k +"flow checkout" +- +charge +.*hung up`, runCommand(t, 0, "list", "--rerun-window", window.String()))
	shown := runCommand(t, 0, "show", "k", "--scope", "checkout")
	assert.Regexp(t, `STEP 1 +order \(StepTx\): done\nSTEP 2 +charge \(Step\): started, provider key `+providerKey, shown)
	assert.NotContains(t, shown, "private")
	assert.Contains(t, runCommand(t, 0, "list", "--json"), `"provider_key":"`+providerKey)

	assert.Contains(t, runCommand(t, 1, "resolve", "k", "--scope", "checkout", "--free"), "flow")
	assert.Equal(t, "k is resumed\n", runCommand(t, 0, "resolve", "k", "--scope", "checkout", "--resume"))
	r, err := flow.Do(t.Context(), store, "k", 5)
	require.NoError(t, err)
	assert.Equal(t, 5, r.Value)
}

func TestCipherKeysComeFromAFileOrTheEnvironment(t *testing.T) {
	current, old := bytes.Repeat([]byte{0xfb}, 32), bytes.Repeat([]byte{2}, 16)
	cipher, err := idempotency.AESGCM(old)
	require.NoError(t, err)
	store := openStore(t, &idempotency.Options{Cipher: cipher})
	_, _ = attemptKey(t, store, "paid", nil)
	_, _ = attemptKey(t, store, "lost", errLost)

	assert.Contains(t, runCommand(t, 0, "list"), "(encrypted)")
	assert.Contains(t, runCommand(t, 1, "show", "paid", "--result"), cipherKeysVariable)
	assert.Contains(t, runCommand(t, 1, "resolve", "lost", "--done", "--result", "1"), cipherKeysVariable)
	keys := base64.StdEncoding.EncodeToString(current) + "\n" + hex.EncodeToString(old) + "\n"
	assert.Contains(t, runCommand(t, 0, "show", "paid", "--result", "--cipher-keys-file", writeFile(t, keys)), "private")
	assert.NotContains(t, runCommand(t, 1, "list", "--cipher-keys-file", "s3cret"), "s3cret")
	assert.Contains(t, runCommand(t, 1, "list", "--cipher-keys-file", writeFile(t, "\n")), "at least one")
	for keys, want := range map[string]string{"s3cret!": "key 1 is neither", hex.EncodeToString(old) + ",abcd": "key 2 has 2 bytes"} {
		t.Setenv(cipherKeysVariable, keys)
		printed := runCommand(t, 1, "list")
		assert.Contains(t, printed, want)
		assert.NotContains(t, printed, keys)
	}

	t.Setenv(cipherKeysVariable, hex.EncodeToString(old))
	assert.Contains(t, runCommand(t, 0, "list"), "hung up")
	runCommand(t, 0, "resolve", "lost", "--done", "--result", `"by hand"`)
	got, err := attemptKey(t, store, "lost", nil)
	require.NoError(t, err)
	assert.Equal(t, "by hand", got)
	t.Setenv(cipherKeysVariable, "")
	runCommand(t, 1, "show", "lost", "--result") // The tool has encrypted what it wrote.
}

func TestRedactSaysWhatItLeft(t *testing.T) {
	store := openStore(t, nil)
	_, _ = attemptKey(t, store.Scope("ann"), "paid", nil)
	_, _ = attemptKey(t, store.Scope("ann").Scope("refunds"), "lost", errLost)
	_, _ = attemptKey(t, store.Scope("bob"), "paid", nil)

	assert.Contains(t, runCommand(t, 1, "redact"), "--scope")
	assert.Regexp(t, `redacted +1\nleft +1\n.*idemctl list`, runCommand(t, 1, "redact", "--scope", "ann"))
	runCommand(t, 0, "resolve", "lost", "--scope", "ann", "--scope", "refunds", "--done")
	assert.JSONEq(t, `{"redacted":1,"left":0}`, runCommand(t, 0, "redact", "--scope", "ann", "--json"))

	assert.NotContains(t, runCommand(t, 0, "list", "--status", "done"), "ann")
	_, err := attemptKey(t, store.Scope("ann"), "paid", nil)
	require.ErrorIs(t, err, idempotency.ErrNoResult)
	assert.Contains(t, runCommand(t, 0, "show", "paid", "--scope", "bob", "--result"), "private")
}
