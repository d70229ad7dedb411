package integration

import (
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/dialect"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// statementLog is a GORM logger that keeps what it is told.
type statementLog struct {
	logger.Interface
	mu    sync.Mutex
	lines []string
}

func (l *statementLog) Trace(_ context.Context, _ time.Time, describe func() (string, int64), err error) {
	text, _ := describe()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, fmt.Sprint(text, " ", err))
}

// take returns the lines that contain part, and empties the log.
func (l *statementLog) take(part string) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	lines := slices.DeleteFunc(l.lines, func(line string) bool { return !strings.Contains(line, part) })
	l.lines = nil
	return lines
}

func connectWithLog(t *testing.T, p testdb.Place) (*backend.Backend, *statementLog) {
	b, log := p.Connect(t), &statementLog{Interface: logger.Discard}
	b.DB.Logger = log
	return b, log
}

func renewals(records []*model.Record) []repository.Change {
	changes := make([]repository.Change, len(records))
	for i, r := range records {
		next := *r
		next.LeaseUntil, next.Result = 2*r.LeaseUntil, []byte(r.Key)
		changes[i] = repository.Change{Expect: repository.Expect{Owner: r.Owner, State: r.State}, Next: &next}
	}
	return changes
}

func TestABatchThatWinsIsOneStatement(t *testing.T) {
	t.Parallel()
	testdb.Each(t, runnableSQL, func(t *testing.T, p testdb.Place) {
		b, log := connectWithLog(t, p)
		repo := p.Repository(t, b, nil)
		for round, n := range []int{1, 1, 1, 16, 16, 50} { // The repeats use prepared statements.
			log.take("")
			records := plainRecords(fmt.Sprint(round, "-"), n)
			_, err := repo.Put(t.Context(), records)
			require.NoError(t, err)
			require.Len(t, log.take(p.Name), 1)
			_, err = repo.Swap(t.Context(), renewals(records))
			require.NoError(t, err)
			require.Len(t, log.take(p.Name), 1)
			for _, r := range records {
				r.State, r.Outcome = model.Done, model.Value
			}
			_, err = repo.Put(t.Context(), records)
			require.NoError(t, err)
			require.Len(t, log.take(p.Name), 1)
		}
	})
}

func TestSwapGivesUpOnALockedRowAndTouchesNoOther(t *testing.T) {
	t.Parallel()
	testdb.Each(t, withDistributed(testdb.Servers), func(t *testing.T, p testdb.Place) {
		repo, records := p.Repository(t, p.Connect(t), nil).(repository.Transactor), plainRecords("k", 6)
		_, err := repo.Put(t.Context(), records)
		require.NoError(t, err)
		tx, err := repo.Begin(t.Context(), repository.TxOptions{})
		require.NoError(t, err)
		defer func() { assert.NoError(t, tx.Rollback(t.Context())) }()
		changes := renewals(records)
		_, err = tx.Swap(t.Context(), changes[:1])
		require.NoError(t, err)
		for _, locked := range [][]repository.Change{changes[:1], changes} {
			_, err = repo.Swap(t.Context(), locked)
			require.ErrorIs(t, err, repository.ErrLocked)
		}
		_, err = repo.Swap(t.Context(), changes[1:])
		require.NoError(t, err)
	})
}

func TestStatementsAreLoggedWithoutTheirValues(t *testing.T) {
	t.Parallel()
	testdb.Each(t, withDistributed(testdb.SQL), func(t *testing.T, p testdb.Place) {
		b, log := connectWithLog(t, p)
		s := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{}).Scope("secret")
		log.take("")
		_, err := do(t, s, "secret", "secret")
		require.NoError(t, err)
		_, err = s.ReserveAll(t.Context(), append(numbered("secret", 2), "secret"))
		require.NoError(t, err)
		if p.Backend == "mysql" { // Its error repeats the value.
			runScript(t, b.DB, "ALTER TABLE "+p.Name+" MODIFY scope varchar(510) CHARACTER SET ascii NOT NULL")
			_, err = s.Scope("ésecret").TryReserve(t.Context(), "k")
			require.ErrorContains(t, err, "Incorrect string value")
		}
		logged, id := strings.Join(log.take(p.Name), "\n"), model.NewID([]string{"secret"}, "secret")
		assert.Contains(t, logged, "INSERT")
		assert.Contains(t, logged, "SELECT")
		for _, value := range []string{"secr", hex.EncodeToString([]byte("secret")), hex.EncodeToString(id[:])} {
			assert.NotContains(t, logged, value)
		}
	})
}

func TestStartUpReadsTheCatalogOnce(t *testing.T) {
	t.Parallel()
	testdb.Each(t, []string{"postgres"}, func(t *testing.T, p testdb.Place) {
		b, log := connectWithLog(t, p)
		for range 2 { // It creates the table, and then finds it.
			_, err := repository.New(t.Context(), b.DB, &repository.Options{Table: p.Name, Migrate: true})
			require.NoError(t, err)
			assert.Len(t, log.take("pg_attribute"), 1)
		}
	})
}

func TestPollsUseTheExpiryIndex(t *testing.T) {
	t.Parallel()
	testdb.Each(t, runnableSQL, func(t *testing.T, p testdb.Place) {
		b, records := p.Connect(t), plainRecords("k", 20_000)
		for _, r := range records[:30] {
			r.ExpiresAt = model.Unfinished
		}
		repo := p.Repository(t, b, nil)
		_, err := repo.Put(t.Context(), records)
		require.NoError(t, err)
		found := 0
		for _, err := range repo.Scan(t.Context(), repository.Unfinished) {
			require.NoError(t, err)
			found++
		}
		assert.Equal(t, 30, found)

		d, err := dialect.For(p.Backend)
		require.NoError(t, err)
		table, err := d.Table(p.Name)
		require.NoError(t, err)
		explain, analyze := "EXPLAIN ", "ANALYZE "
		switch p.Backend {
		case "sqlite":
			explain = "EXPLAIN QUERY PLAN "
		case "mysql", "mariadb":
			analyze = "ANALYZE TABLE "
			if p.Backend == "mysql" {
				explain = "EXPLAIN FORMAT=TRADITIONAL " // MySQL 9 prints a tree by default.
			}
		}
		for range 2 { // Before and after the server has statistics.
			for _, s := range []dialect.Statement{table.Page(dialect.Selection{MinExpiry: model.Unfinished, MaxExpiry: model.Unfinished}, nil, 2000, dialect.Session{}), table.Expired(3996)} {
				var plan []struct {
					Key, Detail string
					Text        string `gorm:"column:QUERY PLAN"`
				}
				require.NoError(t, b.DB.Raw(explain+s.SQL, s.Args...).Scan(&plan).Error)
				assert.Contains(t, fmt.Sprint(plan), "idx_"+p.Name+"_expires_at")
			}
			runScript(t, b.DB, analyze+p.Name)
		}
	})
}

func TestPurge_KeepsRunningRowsAndLeavesConnections(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		clock, records := idemtest.NewClock(), plainRecords("k", 5000)
		for _, r := range records[7:] {
			r.State = model.Done
		}
		records[0].ExpiresAt = model.Unfinished
		_, err := p.Repository(t, p.Connect(t), clock.Now).Put(t.Context(), records)
		require.NoError(t, err)
		clock.Advance(2 * time.Hour)

		b := p.Connect(t)
		poolOf(t, b.DB).SetMaxOpenConns(8)
		var deleted int64
		for batch, err := range p.Repository(t, b, clock.Now).Purge(t.Context()) {
			require.NoError(t, err)
			deleted += batch.Deleted
		}
		assert.EqualValues(t, 4993, deleted)
		assert.LessOrEqual(t, poolOf(t, b.DB).Stats().OpenConnections, 2)
	})
}
