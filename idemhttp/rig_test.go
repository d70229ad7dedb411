package idemhttp_test

import (
	"encoding/json"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
)

type charge struct{ ID int }

// rig is a real server on SQLite. A request's User header is its scope.
type rig struct {
	t      *testing.T
	db     *gorm.DB
	store  *idempotency.Store
	url    string
	client *http.Client
	runs   atomic.Int32
}

const (
	maxResult = 4096
	lease     = 2 * time.Second
)

// newRig puts handler behind the middleware, and then behind each outer middleware. A
// nil one mounts the idempotency middleware again.
func newRig(t *testing.T, o *idemhttp.Options, handler http.HandlerFunc, outer ...func(http.Handler) http.Handler) *rig {
	r := &rig{t: t}
	var err error
	r.db, err = gorm.Open(sqlite.Open(filepath.Join(t.TempDir(), "keys.db")))
	require.NoError(t, err)
	require.NoError(t, r.db.AutoMigrate(&charge{}))
	t.Cleanup(r.closeDB)
	r.store, err = idempotency.Open(t.Context(), r.db, &idempotency.Options{MaxResult: maxResult, Lease: lease})
	require.NoError(t, err)
	once, err := idemhttp.New(r.store, func(r *http.Request) (string, error) {
		if r.Header.Get("User") == "broken" {
			return "broken", io.ErrUnexpectedEOF
		}
		return r.Header.Get("User"), nil
	}, o)
	require.NoError(t, err)
	h := once(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		r.runs.Add(1)
		if tx := idemhttp.Tx(request); tx != nil {
			assert.NoError(t, tx.Create(&charge{}).Error)
		}
		handler(w, request)
	}))
	for _, wrap := range outer {
		if wrap == nil {
			wrap = once
		}
		h = wrap(h)
	}
	server := httptest.NewUnstartedServer(h)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Start()
	t.Cleanup(server.Close)
	// Without keep-alives, or the client would itself resend a keyed request after a panic.
	r.url, r.client = server.URL, &http.Client{Transport: &http.Transport{DisableCompression: true, DisableKeepAlives: true}}
	return r
}

func (r *rig) closeDB() {
	pool, err := r.db.DB()
	require.NoError(r.t, err)
	require.NoError(r.t, pool.Close())
}

func (r *rig) charges() (n int64) {
	require.NoError(r.t, r.db.Model(&charge{}).Count(&n).Error)
	return n
}

// request builds "METHOD /path" with the key k from the user ann. A header given as
// "Name: value" replaces those, "+Name: value" repeats one, and "Name" removes one.
func (r *rig) request(line, body string, headers ...string) *http.Request {
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(r.t.Context(), method, r.url+path, strings.NewReader(body))
	require.NoError(r.t, err)
	for _, header := range append([]string{"Idempotency-Key: k", "User: ann"}, headers...) {
		switch name, value, ok := strings.Cut(header, ": "); {
		case !ok:
			request.Header.Del(name)
		case name[0] == '+':
			request.Header.Add(name[1:], value)
		default:
			request.Header.Set(name, value)
		}
	}
	return request
}

type response struct {
	status          int // It is 0 if the connection broke.
	header, trailer http.Header
	body            string
}

func (r *rig) do(request *http.Request) response {
	got, err := r.client.Do(request)
	if err != nil {
		return response{}
	}
	defer got.Body.Close()
	body, err := io.ReadAll(got.Body)
	assert.NoError(r.t, err)
	return response{got.StatusCode, got.Header, got.Trailer, string(body)}
}

func (r *rig) post(headers ...string) response { return r.do(r.request("POST /", "", headers...)) }

func (r response) replayed() bool { return r.header.Get("Idempotent-Replayed") == "true" }

func (r response) is(t *testing.T, status int, kind string) {
	t.Helper()
	var p idemhttp.Problem
	require.NoError(t, json.Unmarshal([]byte(r.body), &p), "%d %s", r.status, r.body)
	assert.Equal(t, "application/problem+json", r.header.Get("Content-Type"))
	assert.Equal(t, []any{status, status, kind}, []any{r.status, p.Status, p.Type})
	assert.Equal(t, kind == idemhttp.TypeInProgress || kind == idemhttp.TypeUnavailable, r.header.Get("Retry-After") != "")
}

func echo(w http.ResponseWriter, r *http.Request) {
	w.WriteHeader(http.StatusCreated)
	_, _ = io.Copy(w, r.Body)
}
