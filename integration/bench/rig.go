package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/integration/internal/proxy"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

const poolSize = 32

// rig is a store and its baseline, on new tables and one pool.
type rig struct {
	*backend.Backend
	url             string       // This is the server's own URL, without the proxy.
	proxy           *proxy.Proxy // It is nil unless the pool connects through a proxy.
	table, rawTable string
	store           *idempotency.Store
	raw             baseline
	// request and response are the bodies that the adapters are given.
	request, response []byte
	cleanups          []func()
}

func newRig(name string, proxied bool) *rig {
	r := &rig{url: testdb.URL(name), table: testdb.Unique()}
	r.request, r.response = []byte(`{"account":"acct_1001","cents":500,"currency":"EUR"}`), []byte(text(200))
	if name == "sqlite" {
		dir := must(os.MkdirTemp("", "bench"))
		r.later(func() { check(os.RemoveAll(dir)) })
		r.url = "sqlite:" + filepath.Join(dir, "keys.db")
	}
	r.removeLater(r.table)
	r.rawTable = r.removeLater(testdb.Unique())
	url := r.url
	if proxied {
		r.proxy = must(proxy.Start(url))
		r.later(r.proxy.Stop)
		url = r.proxy.URL
	}
	if strings.HasPrefix(url, "redis") {
		r.Backend = r.connect(testdb.Place{URL: url}.With(fmt.Sprint("pool_size=", poolSize)).URL)
		r.raw = rawRedis{r.Redis, r.rawTable, r.RedisOptions("").Replicas}
	} else {
		r.Backend = r.connect(url)
		size := poolSize
		if name == "sqlite" {
			size = 1 // The baselines are fastest with one connection.
		}
		must(r.DB.DB()).SetMaxOpenConns(size)
		must(r.DB.DB()).SetMaxIdleConns(size)
		r.raw = newRawSQL(r.DB, r.rawTable)
	}
	check(r.Migrate(context.Background(), r.table))
	r.store = r.open(idempotency.Options{TTL: ttl})
	return r
}

func (r *rig) connect(url string) *backend.Backend {
	b := must(backend.Open(url))
	r.later(func() { check(b.Close()) })
	return b
}

// open returns another store on the rig's table and pool.
func (r *rig) open(o idempotency.Options) *idempotency.Store {
	return must(idempotency.New(must(r.Repository(context.Background(), r.table)), &o))
}

func (r *rig) later(fn func()) { r.cleanups = append(r.cleanups, fn) }

func (r *rig) removeLater(name string) string {
	r.later(func() { check(testdb.Place{URL: r.url, Name: name}.Remove(context.Background())) })
	return name
}

func (r *rig) cleanUp() {
	for _, fn := range slices.Backward(r.cleanups) {
		fn()
	}
}

// fill reserves keys in a store.
func fill(store *idempotency.Store, keys []string) {
	for chunk := range slices.Chunk(keys, 5000) {
		must(store.ReserveAll(context.Background(), chunk))
	}
}

// fillRaw gives the baseline keys.
func (r *rig) fillRaw(keys []string) {
	ctx := context.Background()
	for chunk := range slices.Chunk(keys, 5000) {
		if r.DB == nil {
			pipe := r.Redis.Pipeline()
			for _, key := range chunk {
				pipe.Set(ctx, r.rawTable+key, "", ttl)
			}
			must(pipe.Exec(ctx))
			continue
		}
		rows := make([]*rawRow, len(chunk))
		for i, key := range chunk {
			rows[i] = newRow(key)
		}
		check(r.DB.Table(r.rawTable).Create(rows).Error)
	}
}

// fillBoth gives the store and the baseline the same n new keys.
func (r *rig) fillBoth(n int) []string {
	keys := newKeys(n)
	fill(r.store, keys)
	r.fillRaw(keys)
	return keys
}

// payment is a row of the application's own.
type payment struct{ ID, Cents int64 }

// payments creates a table of payments, and returns its name.
func (r *rig) payments() string {
	table := r.removeLater(testdb.Unique())
	check(r.DB.Table(table).AutoMigrate(&payment{}))
	return table
}

// text returns a result that is n bytes long as JSON.
func text(n int) string {
	var b strings.Builder
	for b.Len() < n {
		b.WriteString(newKey())
	}
	return b.String()[:n-2]
}

// orderItem is about 75 bytes long as JSON.
type orderItem struct {
	SKU      string `json:"sku"`
	Cents    int    `json:"cents"`
	Currency string `json:"currency"`
}

func newOrderItems(count int) []orderItem {
	items := make([]orderItem, count)
	for i := range items {
		items[i] = orderItem{newKey(), i, "EUR"}
	}
	return items
}
