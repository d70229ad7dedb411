package integration

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

func withDistributed(backends []string) []string { return slices.Concat(backends, testdb.Distributed) }

// raceFixture has several stores on one table, and counts the executions for each key.
type raceFixture struct {
	stores []*idempotency.Store
	db     *gorm.DB
	// effects is a table with a row for each committed execution of a transactional call.
	effects    string
	keys       []string
	executions []atomic.Int32
	// flow inserts the effect of its input.
	flow *idempotency.Flow[int, int]
}

func newRaceFixture(t *testing.T, p testdb.Place, keyCount int) *raceFixture {
	f := &raceFixture{
		db: p.Connect(t).DB, effects: testdb.New(t, p.Backend).Name,
		keys: numbered("k", keyCount), executions: make([]atomic.Int32, keyCount),
	}
	f.flow = idempotency.NewFlow("race", func(ctx context.Context, index int) (int, error) {
		return idempotency.StepTx(ctx, "insert", func(_ context.Context, tx *gorm.DB) (int, error) { return f.insertEffect(tx, index) })
	})
	for range 4 {
		s, _ := p.Store(t, idempotency.Options{})
		f.stores = append(f.stores, s)
	}
	runScript(t, f.db, "CREATE TABLE "+f.effects+" (key_index int NOT NULL)")
	if p.Backend == "citus" {
		runScript(t, f.db, "SELECT create_distributed_table('"+f.effects+"','key_index',shard_count=>4,colocate_with=>'none')")
	}
	return f
}

func (f *raceFixture) insertEffect(tx *gorm.DB, index int) (int, error) {
	return index, tx.Exec(fmt.Sprintf("INSERT INTO %s VALUES (%d)", f.effects, index)).Error
}

// race makes duplicateCount concurrent calls for every step-th key, spread over the stores.
func (f *raceFixture) race(duplicateCount, step int, call func(s *idempotency.Store, index int) error) error {
	var calls errgroup.Group
	calls.SetLimit(8 * duplicateCount)
	for index := 0; index < len(f.keys); index += step {
		for duplicate := range duplicateCount {
			calls.Go(func() error { return call(f.stores[duplicate%len(f.stores)], index) })
		}
	}
	return calls.Wait()
}

// requireOneExecutionEach adds the committed effects to the executions, and checks their sums.
func (f *raceFixture) requireOneExecutionEach(t *testing.T) {
	var indexes []int
	require.NoError(t, f.db.Table(f.effects).Pluck("key_index", &indexes).Error)
	for _, index := range indexes {
		f.executions[index].Add(1)
	}
	for index := range f.executions {
		require.EqualValues(t, 1, f.executions[index].Load(), f.keys[index])
	}
}

// checkValue accepts a call that found its key in progress, or that returned the key's index.
func checkValue(index int, result idempotency.Result[int], err error) error {
	if errors.Is(err, idempotency.ErrInProgress) {
		return nil
	}
	if err == nil && result.Value != index {
		return fmt.Errorf("expected the value %d, got %d", index, result.Value)
	}
	return err
}

func TestDistributed_DuplicatesExecuteOnce(t *testing.T) {
	const keyCount, duplicateCount, batchSize = 2000, 20, 20
	for _, c := range []struct {
		name string
		step int
		call func(ctx context.Context, f *raceFixture, s *idempotency.Store, index int) error
	}{
		{"TryReserve", 1, func(ctx context.Context, f *raceFixture, s *idempotency.Store, index int) error {
			won, err := s.TryReserve(ctx, f.keys[index])
			if won {
				f.executions[index].Add(1)
			}
			return err
		}},
		{"Do", 1, func(ctx context.Context, f *raceFixture, s *idempotency.Store, index int) error {
			result, err := idempotency.Do(ctx, s, idempotency.Request{Key: f.keys[index]}, func(context.Context) (int, error) {
				f.executions[index].Add(1)
				return index, nil
			})
			return checkValue(index, result, err)
		}},
		{"DoTx", 1, func(ctx context.Context, f *raceFixture, s *idempotency.Store, index int) error {
			result, err := idempotency.DoTx(ctx, s, idempotency.Request{Key: f.keys[index]}, func(_ context.Context, tx *gorm.DB) (int, error) {
				return f.insertEffect(tx, index)
			})
			return checkValue(index, result, err)
		}},
		{"DoBatchTx", batchSize / 2, func(ctx context.Context, f *raceFixture, s *idempotency.Store, first int) error {
			requests := make([]idempotency.Request, min(batchSize, keyCount-first)) // Consecutive batches overlap.
			for i := range requests {
				requests[i].Key = f.keys[first+i]
			}
			results, err := idempotency.DoBatchTx(ctx, s, requests, func(_ context.Context, tx *gorm.DB, i int) (int, error) {
				return f.insertEffect(tx, first+i)
			})
			for i, result := range results {
				err = errors.Join(err, checkValue(first+i, result.Result, result.Err))
			}
			return err
		}},
		{"Flow", 1, func(ctx context.Context, f *raceFixture, s *idempotency.Store, index int) error {
			result, err := f.flow.Do(ctx, s, f.keys[index], index)
			return checkValue(index, result, err)
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			testdb.Each(t, testdb.Distributed, func(t *testing.T, p testdb.Place) {
				f := newRaceFixture(t, p, keyCount)
				require.NoError(t, f.race(duplicateCount, c.step, func(s *idempotency.Store, index int) error {
					return c.call(t.Context(), f, s, index)
				}))
				f.requireOneExecutionEach(t)
			})
		})
	}
}

func TestCitus_TableIsDistributedUnderLoad(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "citus")
	local := p
	local.Backend = "postgres" // The stores start on a table that is not distributed.
	f := newRaceFixture(t, local, 400)
	var distribute sync.Once
	require.NoError(t, f.race(4, 1, func(s *idempotency.Store, index int) error {
		if index == len(f.keys)/2 {
			distribute.Do(func() { p.Distribute(t, p.Connect(t)) })
		}
		result, err := idempotency.Do(t.Context(), s, idempotency.Request{Key: f.keys[index]}, func(context.Context) (int, error) {
			f.executions[index].Add(1)
			return index, nil
		})
		return checkValue(index, result, err)
	}))
	f.requireOneExecutionEach(t)
}

// A store that started before the server loaded Citus still has PostgreSQL's dialect.
func TestCitus_PostgresDialectProvesNoFalseWin(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "citus")
	b := p.Connect(t)
	_, err := p.Repository(t, b, nil).Put(t.Context(), plainRecords("k", 3))
	require.NoError(t, err)
	d, err := dialect.For("postgres")
	require.NoError(t, err)
	table, err := d.Table(p.Name)
	require.NoError(t, err)
	for _, render := range []func([]*model.Record, dialect.Session) dialect.Statement{table.Add, table.Put} {
		for _, session := range []dialect.Session{{}, {InTx: true}} {
			for _, size := range []int{1, 3, 4} { // The fourth key is new at first.
				s := render(plainRecords("k", size), session)
				result, err := poolOf(t, b.DB).ExecContext(t.Context(), s.SQL, s.Args...)
				if err != nil {
					require.ErrorContains(t, err, "0A000")
				} else {
					assert.False(t, s.WroteAll(result), s.SQL)
				}
			}
		}
	}
}

// skewedClock is one second ahead when the next statement reads, as a worker's clock may be.
// The repository alternates writes and reads, so the last logged statement shows which is next.
type skewedClock struct {
	logger.Interface
	nextIsRead atomic.Bool
}

func (c *skewedClock) Trace(_ context.Context, _ time.Time, describe func() (string, int64), _ error) {
	text, _ := describe()
	c.nextIsRead.Store(strings.Contains(text, "INSERT"))
}

func (c *skewedClock) now() time.Time {
	if c.nextIsRead.Load() {
		return time.Now().Add(time.Second)
	}
	return time.Now()
}

func TestPut_WaitsOutClockSkewBetweenNodes(t *testing.T) {
	t.Parallel()
	p, clock := testdb.New(t, "postgres"), &skewedClock{Interface: logger.Discard}
	stored, next := plainRecords("k", 1), plainRecords("k", 1)
	stored[0].State, stored[0].ExpiresAt = model.Done, (900 * time.Millisecond).Microseconds()
	b := p.Connect(t)
	b.DB.Logger = clock
	repo := p.Repository(t, b, clock.now)
	_, err := p.Repository(t, p.Connect(t), time.Now).Put(t.Context(), stored)
	require.NoError(t, err)

	entries, err := repo.Put(t.Context(), next)
	require.NoError(t, err)
	assert.True(t, entries[0].Is(next[0]))
}

func TestPut_RecordOverTheDriversPacketLimitIsInvalid(t *testing.T) {
	t.Parallel()
	p := testdb.New(t, "mysql").With("maxAllowedPacket=65536")
	records := plainRecords("k", 1)
	records[0].Result = make([]byte, 100_000)
	_, err := p.Repository(t, p.Connect(t), nil).Put(t.Context(), records)
	require.ErrorIs(t, err, repository.ErrInvalidRecord)
}
