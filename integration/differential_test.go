package integration

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/gorm/schema"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/integration/internal/shardplugin"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/repository"
)

// txRunner runs fn in a transaction, under key if it uses the store.
type txRunner func(ctx context.Context, db *gorm.DB, s *idempotency.Store, key string, fn txFunc) error

func runInGORM(ctx context.Context, db *gorm.DB, _ *idempotency.Store, _ string, fn txFunc) error {
	return db.WithContext(ctx).Transaction(func(tx *gorm.DB) error { return fn(ctx, tx) })
}

// txRunners must behave as runInGORM does.
var txRunners = []struct {
	name string
	run  txRunner
}{
	{"DoTx", func(ctx context.Context, _ *gorm.DB, s *idempotency.Store, key string, fn txFunc) error {
		return inDoTx(ctx, s, key, fn)
	}},
	{"StepTx", func(ctx context.Context, _ *gorm.DB, s *idempotency.Store, key string, fn txFunc) (stepErr error) {
		_, err := idempotency.NewFlow("flow", func(ctx context.Context, _ int) (value int, err error) {
			value, stepErr = idempotency.StepTx(ctx, "step", func(ctx context.Context, tx *gorm.DB) (int, error) { return 1, fn(ctx, tx) })
			return value, stepErr
		}).Do(ctx, s, key, 0)
		return errors.Join(stepErr, err)
	}},
	{"WithTx", func(ctx context.Context, db *gorm.DB, s *idempotency.Store, key string, fn txFunc) error {
		return runInGORM(ctx, db, s, key, func(ctx context.Context, tx *gorm.DB) error {
			if err := s.WithTx(tx).Store(ctx, key); err != nil {
				return err
			}
			return fn(ctx, tx)
		})
	}},
	{"DoTx on WithTx", func(ctx context.Context, db *gorm.DB, s *idempotency.Store, key string, fn txFunc) error {
		return runInGORM(ctx, db, s, key, func(ctx context.Context, tx *gorm.DB) error { return inDoTx(ctx, s.WithTx(tx), key, fn) })
	}},
}

// txOutcome is what a caller can observe of one transaction.
type txOutcome struct {
	Values     []string
	ErrorClass string
	Accounts   []account
	Entries    []entry
}

func classifyTxError(err error) string {
	known := []error{
		errDeclined, context.Canceled, sql.ErrNoRows, gorm.ErrRecordNotFound, gorm.ErrDuplicatedKey,
		gorm.ErrInvalidTransaction, gorm.ErrMissingWhereClause,
	}
	if index := slices.IndexFunc(known, func(target error) bool { return errors.Is(err, target) }); index >= 0 {
		return known[index].Error()
	}
	if err != nil {
		return "another error"
	}
	return "no error"
}

// txScenario is the state of one run of a txFeature.
type txScenario struct {
	ctx    context.Context
	tx     *gorm.DB
	table  string
	values []string
}

// record adds values to the outcome. Of an error it adds only the class.
func (s *txScenario) record(values ...any) {
	for _, value := range values {
		if err, isError := value.(error); isError {
			value = classifyTxError(err)
		}
		s.values = append(s.values, fmt.Sprintf("%+v", value))
	}
}

// createAccounts inserts an account for each ID.
func (s *txScenario) createAccounts(tx *gorm.DB, ids ...int) error {
	accounts := make([]account, len(ids))
	for i, id := range ids {
		accounts[i] = account{ID: id, Balance: 10 * id}
	}
	return tx.Create(&accounts).Error
}

// txConfig is a way to open the database.
type txConfig struct {
	name, urlOptions       string
	backends               []string
	prepareStmt, isSharded bool
}

func TestDoTx_BehavesLikeGORMTransaction(t *testing.T) {
	t.Parallel()
	for _, config := range []txConfig{
		{name: "default", backends: testdb.SQL},
		{name: "PrepareStmt", backends: testdb.SQL, prepareStmt: true},
		{name: "simple protocol", backends: []string{"postgres"}, urlOptions: "default_query_exec_mode=simple_protocol"},
		{name: "sharding", backends: []string{"mysql", "postgres"}, isSharded: true},
	} {
		t.Run(config.name, func(t *testing.T) {
			t.Parallel()
			testdb.Each(t, config.backends, func(t *testing.T, p testdb.Place) { compareWithGORM(t, p, config) })
		})
	}
}

func compareWithGORM(t *testing.T, p testdb.Place, config txConfig) {
	if config.urlOptions != "" {
		p = p.With(config.urlOptions)
	}
	db, err := backend.OpenSQL(p.URL, &gorm.Config{
		Logger: logger.Discard, TranslateError: true, PrepareStmt: config.prepareStmt,
		NamingStrategy: schema.NamingStrategy{TablePrefix: p.Name + "_"}, DisableForeignKeyConstraintWhenMigrating: true,
	})
	require.NoError(t, err)
	b := &backend.Backend{DB: db}
	t.Cleanup(func() { b.Close() })
	require.NoError(t, db.Migrator().CreateTable(&account{}, &entry{}))
	accounts, entries := p.Name+"_accounts", p.Name+"_entries"
	t.Cleanup(func() { assert.NoError(t, db.Exec("DROP TABLE "+accounts).Exec("DROP TABLE "+entries).Error) })
	s := testdb.Wrap(t, p.Repository(t, b, nil), idempotency.Options{ManualPurge: true})
	if config.isSharded {
		require.NoError(t, db.Use(shardplugin.Plugin{Table: "unrelated", Shard: "unrelated_0"}))
	}

	observe := func(t *testing.T, feature txFeature, run txRunner) (outcome txOutcome) {
		s := s
		if feature.needsSQLTx && p.Backend == "postgres" { // It suspends pipelining for its repository.
			repo, err := repository.New(t.Context(), db, &repository.Options{Table: p.Name})
			require.NoError(t, err)
			s = testdb.Wrap(t, repo, idempotency.Options{ManualPurge: true})
		}
		scenario := &txScenario{table: accounts}
		func() {
			defer func() { scenario.record(recover() != nil) }()
			outcome.ErrorClass = classifyTxError(run(t.Context(), db, s, t.Name(), func(ctx context.Context, tx *gorm.DB) error {
				scenario.ctx, scenario.tx = ctx, tx
				return feature.run(scenario)
			}))
		}()
		outcome.Values = scenario.values
		require.NoError(t, db.Unscoped().Order("id").Find(&outcome.Accounts).Error)
		require.NoError(t, db.Order("id").Find(&outcome.Entries).Error)
		if len(outcome.Accounts) > 0 {
			runScript(t, db, "DELETE FROM "+accounts)
		}
		if len(outcome.Entries) > 0 {
			runScript(t, db, "DELETE FROM "+entries)
		}
		return outcome
	}
	for _, feature := range txFeatures {
		if feature.backends != nil && !slices.Contains(feature.backends, p.Backend) || feature.failsWithSharding && config.isSharded {
			continue
		}
		t.Run(feature.name, func(t *testing.T) {
			expected := observe(t, feature, runInGORM)
			if feature.accountCount >= 0 {
				require.Len(t, expected.Accounts, feature.accountCount, "the oracle: %+v", expected)
			}
			for _, runner := range txRunners {
				t.Run(runner.name, func(t *testing.T) { assert.Equal(t, expected, observe(t, feature, runner.run)) })
			}
		})
	}
}
