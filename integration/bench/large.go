package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/model"
)

const (
	smallTable     = 1000
	abandonedCount = 10
)

func largeRows() (rows []string) {
	for _, call := range []string{"`Backlog`", "`Reconcile`", "`RedactScopes`"} {
		rows = append(rows, fmt.Sprintf("%s, %d keys", call, smallTable), fmt.Sprintf("%s, %d keys", call, *largeTable))
	}
	return append(rows, "Bytes for each key", fmt.Sprintf("`TryReserve`, %d keys, 64 callers", *largeTable))
}

// smallAndLarge times the calls that look through the table, before and after it has grown.
func smallAndLarge(r *rig) (cells []string) {
	for _, key := range newKeys(abandonedCount) {
		_, err := idempotency.Do(context.Background(), r.store, idempotency.Request{Key: key},
			func(context.Context) (int, error) { return 0, idempotency.Unknown(errors.ErrUnsupported) })
		check(expect(errors.Is(err, errors.ErrUnsupported), nil))
	}
	keys, sizeBefore := newKeys(*largeTable), r.size()
	fill(r.store, keys[:smallTable])
	small := r.timeScans()
	fill(r.store, inSweeps(keys[smallTable:], func(key string) string { id := model.NewID(nil, key); return string(id[:]) }))
	bytesPerKey := (r.size() - sizeBefore) / int64(len(keys))
	for i, large := range r.timeScans() {
		cells = append(cells, small[i], large)
	}
	r.fillRaw(inSweeps(keys, func(key string) string { return key }))
	ours, baseline := reserveNew(newKey)(r)
	return append(cells, fmt.Sprint(bytesPerKey), compare(ours, baseline, 64))
}

// inSweeps sorts each tenth of keys by their primary keys. Inserting them then passes over the
// table ten times, which fills its pages much as a random order does, with far fewer reads.
func inSweeps(keys []string, primaryKey func(string) string) (ordered []string) {
	for part := range slices.Chunk(keys, len(keys)/10+1) {
		byPrimaryKey := make(map[string]string, len(part))
		for _, key := range part {
			byPrimaryKey[primaryKey(key)] = key
		}
		for _, primary := range slices.Sorted(maps.Keys(byPrimaryKey)) {
			ordered = append(ordered, byPrimaryKey[primary])
		}
	}
	return ordered
}

// timeScans times Backlog, a Reconcile that skips each abandoned key, and RedactScopes of 200 scopes.
func (r *rig) timeScans() []string {
	ctx, scopes, repeatCount := context.Background(), newKeys(200), 1
	if r.DB != nil {
		repeatCount = 51 // The median leaves out the first call, which scans the table.
	}
	for _, scope := range scopes {
		must(doValue(ctx, r.store.Scope(scope), "k", text(200)))
	}
	skip := func(context.Context, idempotency.Record) (idempotency.Resolution, error) {
		return idempotency.Resolution{}, nil
	}
	return []string{
		timeOf(repeatCount, func() { check(expect(must(r.store.Backlog(ctx)).Abandoned == abandonedCount, nil)) }),
		timeOf(repeatCount, func() { must(r.store.Reconcile(ctx, idempotency.Filter{}, skip)) }),
		timeOf(1, func() { check(expect(must(r.store.RedactScopes(ctx, scopes...)) == int64(len(scopes)), nil)) }),
	}
}

// size returns the bytes of the store's table with its indexes. On SQLite and Redis it
// is those of the whole database.
func (r *rig) size() (bytes int64) {
	if r.DB == nil {
		return r.redisFigure("Memory", "used_memory")
	}
	query := "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
	switch r.DB.Name() {
	case "postgres":
		query = "SELECT pg_total_relation_size('" + r.table + "')"
	case "mysql":
		check(r.DB.Exec("ANALYZE TABLE " + r.table).Error)
		query = "SELECT data_length + index_length FROM information_schema.tables WHERE table_name = '" + r.table + "'"
	}
	check(r.DB.Raw(query).Scan(&bytes).Error)
	return bytes
}

func (r *rig) redisFigure(section, name string) int64 {
	info := redis.NewInfoCmd(context.Background(), "info", section)
	check(r.Redis.Process(context.Background(), info))
	return must(strconv.ParseInt(info.Item(section, name), 10, 64))
}

// purgeBesideCallers purges a backlog of expired rows while 64 callers reserve new keys.
func purgeBesideCallers(r *rig) []string {
	const expired = 50_000
	fill(r.open(idempotency.Options{TTL: time.Microsecond, ManualPurge: true}), newKeys(expired))
	time.Sleep(5 * time.Millisecond)
	r.store = r.open(idempotency.Options{TTL: ttl, ManualPurge: true})
	reserve, _ := reserveNew(newKey)(r)

	purging, done := context.WithCancel(context.Background())
	var purgeRate float64
	go func() {
		defer done()
		began := time.Now()
		check(expect(must(r.store.Purge(purging)) == expired, nil))
		purgeRate = expired / time.Since(began).Seconds()
	}()
	insertRate := load(purging, reserve, 64)
	return []string{fmt.Sprintf("%.2f", purgeRate/insertRate), formatRate(purgeRate)}
}
