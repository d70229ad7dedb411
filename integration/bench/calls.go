package main

import (
	"context"
	"encoding/json"
	"math/rand/v2"
	"slices"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/repository"
)

func reserveNew(key func() string) pair {
	return func(r *rig) (op, op) {
		return func(ctx context.Context) error { return expect(r.store.TryReserve(ctx, key())) },
			func(ctx context.Context) error { return expect(r.raw.reserve(ctx, key())) }
	}
}

func againstGORM(r *rig) (op, op) {
	ours, _ := reserveNew(newKey)(r)
	return ours, func(ctx context.Context) error { return gormReserve(r.DB.WithContext(ctx), r.rawTable, newKey()) }
}

// mixed fills the table with n keys, and then draws a share of its keys from them.
func mixed(n int, share float64) pair {
	return func(r *rig) (op, op) {
		old := oneOf(r.fillBoth(n))
		through := func(reserve func(context.Context, string) (bool, error)) op {
			return func(ctx context.Context) error {
				if rand.Float64() >= share {
					return expect(reserve(ctx, newKey()))
				}
				won, err := reserve(ctx, old())
				return expect(!won, err)
			}
		}
		return through(r.store.TryReserve), through(r.raw.reserve)
	}
}

func reserveAll(r *rig) (op, op) {
	ours := func(ctx context.Context) error {
		outcomes, err := r.store.ReserveAll(ctx, newKeys(1000))
		return expect(!slices.Contains(outcomes, idempotency.OutcomeConflict), err)
	}
	return ours, func(ctx context.Context) error {
		for _, key := range newKeys(1000) {
			if err := expect(r.raw.reserve(ctx, key)); err != nil {
				return err
			}
		}
		return nil
	}
}

func exists(r *rig) (op, op) {
	key := oneOf(r.fillBoth(2000))
	return func(ctx context.Context) error { return expect(r.store.Exists(ctx, key())) },
		func(ctx context.Context) error {
			_, err := r.raw.read(ctx, key())
			return err
		}
}

// doValue calls Do with an fn that returns value at once.
func doValue[T any](ctx context.Context, s *idempotency.Store, key string, value T) (idempotency.Result[T], error) {
	return idempotency.Do(ctx, s, idempotency.Request{Key: key}, func(context.Context) (T, error) { return value, nil })
}

func doNew[T any](s *idempotency.Store, value T) op {
	return func(ctx context.Context) error { return expectNew(doValue(ctx, s, newKey(), value)) }
}

func expectNew[T any](got idempotency.Result[T], err error) error {
	return expect(got.Stored && !got.Replayed, err)
}

func withCipher(size int) pair {
	return func(r *rig) (op, op) {
		cipher := must(idempotency.AESGCM([]byte(newKey()[:32])))
		return doNew(r.open(idempotency.Options{TTL: ttl, Cipher: cipher}), text(size)), doNew(r.store, text(size))
	}
}

// do and replay give both sides a result to encode or decode as JSON.
func do[T any](value T) pair {
	return func(r *rig) (op, op) {
		return doNew(r.store, value), func(ctx context.Context) error {
			return rawDo(ctx, r.raw, newKey(), must(json.Marshal(value)))
		}
	}
}

func replay[T any](value T, keyCount int) pair {
	return func(r *rig) (op, op) {
		keys := newKeys(keyCount)
		for _, key := range keys {
			must(doValue(context.Background(), r.store, key, value))
			check(rawDo(context.Background(), r.raw, key, must(json.Marshal(value))))
		}
		key := oneOf(keys)
		ours := func(ctx context.Context) error {
			got, err := doValue(ctx, r.store, key(), value)
			return expect(got.Replayed, err)
		}
		return ours, func(ctx context.Context) error {
			var got T
			return json.Unmarshal(must(r.raw.read(ctx, key())), &got)
		}
	}
}

func doTx(r *rig) (op, op) {
	table, value := r.payments(), text(200)
	insert := func(tx *gorm.DB) error { return tx.Table(table).Create(&payment{Cents: 500}).Error }
	ours := func(ctx context.Context) error {
		return expectNew(idempotency.DoTx(ctx, r.store, idempotency.Request{Key: newKey()},
			func(_ context.Context, tx *gorm.DB) (string, error) { return value, insert(tx) }))
	}
	return ours, func(ctx context.Context) error {
		return gormTx(r.DB.WithContext(ctx), r.rawTable, newKey(), must(json.Marshal(value)), insert)
	}
}

func startUp(r *rig) (op, op) {
	ours := func(ctx context.Context) error {
		_, err := repository.New(ctx, r.DB, &repository.Options{Table: r.table, Migrate: true})
		return err
	}
	return ours, func(ctx context.Context) error { return r.DB.WithContext(ctx).Table(r.rawTable).AutoMigrate(&rawRow{}) }
}
