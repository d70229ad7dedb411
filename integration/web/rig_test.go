package web

import (
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

func init() { slog.SetDefault(slog.New(slog.DiscardHandler)) }

type charge struct{ ID int }

const maxResult = 4096

// rig is one server on a SQLite database of its own.
type rig struct {
	*testing.T
	store *idempotency.Store
	db    *gorm.DB
	url   string
	runs  atomic.Int32

	stack   stack
	inTx    bool
	eventID eventIDFunc // If it is set, start mounts the webhook middleware.
}

func newRig(t *testing.T) *rig {
	store, backend := testdb.New(t, "sqlite").Store(t, idempotency.Options{MaxResult: maxResult})
	require.NoError(t, backend.DB.AutoMigrate(&charge{}))
	return &rig{T: t, store: store, db: backend.DB}
}

// eachStack runs test on every stack, with and without transaction mode.
func eachStack(t *testing.T, test func(*rig)) {
	eachStackInMode(t, false, test)
	eachStackInMode(t, true, test)
}

// eachStackInMode runs test on every stack, in transaction mode if inTx is true.
func eachStackInMode(t *testing.T, inTx bool, test func(*rig)) {
	for name, s := range stacks {
		t.Run(fmt.Sprintf("%s/transaction=%t", name, inTx), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.stack, r.inTx = s, inTx
			test(r)
		})
	}
}

// start serves handler behind the layers, or behind the middleware alone if there are
// none. In transaction mode each run inserts a charge.
func (r *rig) start(o idemhttp.Options, handler func(call) (answer, error), layers ...layer) {
	if o.Transaction = r.inTx; len(layers) == 0 {
		layers = []layer{once}
	}
	r.url = r.stack(r.T, app{store: r.store, options: &o, layers: layers, eventID: r.eventID, handler: func(c call) (answer, error) {
		if r.runs.Add(1); c.tx != nil {
			assert.NoError(r, c.tx.Create(&charge{}).Error)
		}
		return handler(c)
	}})
}

// committed checks the number of charges that transaction mode has committed.
func (r *rig) committed(want int64) {
	r.Helper()
	var got int64
	if require.NoError(r, r.db.Model(&charge{}).Count(&got).Error); r.inTx {
		assert.Equal(r, want, got, "committed charges")
	}
}

// response has a status of 0 if the connection broke.
type response struct {
	status int
	header http.Header
	body   string
}

// It has no keep-alives, or it would itself resend a keyed request after a panic.
var client = &http.Client{Transport: &http.Transport{DisableKeepAlives: true, DisableCompression: true}}

// send sends "METHOD /path" with the key k from the user ann. Each header is "Name: value",
// or "Name" to remove one.
func send(t *testing.T, url, line, body string, headers ...string) response {
	method, path, _ := strings.Cut(line, " ")
	request := must(http.NewRequestWithContext(t.Context(), method, url+path, strings.NewReader(body)))
	for _, header := range append([]string{"Idempotency-Key: k", "User: ann"}, headers...) {
		if name, value, ok := strings.Cut(header, ": "); ok {
			request.Header.Set(name, value)
		} else {
			request.Header.Del(name)
		}
	}
	got, err := client.Do(request)
	if err != nil {
		return response{}
	}
	defer got.Body.Close()
	content, err := io.ReadAll(got.Body)
	assert.NoError(t, err)
	return response{got.StatusCode, got.Header, string(content)}
}

func (r *rig) send(line, body string, headers ...string) response {
	return send(r.T, r.url, line, body, headers...)
}

func (r *rig) post(headers ...string) response { return r.send("POST /pay/7", "", headers...) }

func (r response) replayed() bool { return r.header.Get("Idempotent-Replayed") == "true" }

// replays checks that retry is a replay of first.
func (r *rig) replays(first, retry response) {
	r.Helper()
	assert.Equal(r, []any{false, true}, []any{first.replayed(), retry.replayed()}, "%v, then %v", first, retry)
	assert.Equal(r, []any{first.status, first.body}, []any{retry.status, retry.body})
}

// refuses checks that got is the middleware's Problem of this kind.
func (r *rig) refuses(got response, kind string) {
	r.Helper()
	var p idemhttp.Problem
	require.NoError(r, json.Unmarshal([]byte(got.body), &p), "%v", got)
	assert.Equal(r, []any{kind, p.Status, "application/problem+json"}, []any{p.Type, got.status, got.header.Get("Content-Type")})
}

// unknownOutcome checks a retry after a failure that may have taken effect. The retry
// is refused, unless a rollback has shown that nothing happened.
func (r *rig) unknownOutcome(retry response) {
	r.Helper()
	if r.inTx {
		assert.Equal(r, []any{201, false}, []any{retry.status, retry.replayed()})
	} else {
		r.refuses(retry, idemhttp.TypeAbandoned)
	}
}
