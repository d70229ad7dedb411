package idempotency

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// Forever is a TTL or a RerunWindow that never ends.
const Forever = model.Forever

// Options configure a Store. Nil means all defaults.
type Options struct {
	// TTL is how long a key is remembered once its outcome is recorded. A running or abandoned
	// key does not expire. The default is Forever.
	TTL time.Duration
	// Lease is how long work counts as running after its process was last heard from. It is
	// renewed while the work runs. The default is 30 seconds.
	Lease time.Duration
	// Wait is how long a duplicate waits for work that is running. The default is not at all.
	Wait time.Duration
	// RerunWindow is how long after its first attempt work may be run again, by Request.Rerun
	// or as a step of a flow. The default is 23 hours, because providers commonly remember an
	// idempotency key for 24. Forever suits work that is idempotent by itself.
	RerunWindow time.Duration
	// MaxResult is the size in bytes of the largest result that is stored, and of a flow's
	// input and of each step's result. The default is 1 MiB.
	MaxResult int
	// ManualPurge leaves expired records to Purge and Sweep. By default the store deletes
	// them in the background as it writes.
	ManualPurge bool
	// Codec encodes results, and a flow's input and steps. The default is JSON.
	Codec Codec
	// Cipher encrypts every value that is stored. The default is no encryption.
	Cipher Cipher
	// Propagators carry context values from a flow's first caller to its attempts. The default is none.
	Propagators []Propagator
	// Observer is told of each call. The default is none.
	Observer Observer
	// Logger gets warnings, and the failures that no caller sees. It is never given a key or
	// a result. The default is slog.Default.
	Logger *slog.Logger
	// Progress is called after each batch of Redact, RedactScopes and Stats, with the call's name
	// and the number of records that it has changed or counted so far. The default is none.
	Progress func(call string, recordCount int64)

	// BindTx returns ctx with tx where the application's repositories look for their transaction.
	// It is applied to fn's context in DoTx, DoBatchTx, StepTx and transaction mode. The default is none.
	BindTx func(ctx context.Context, tx *gorm.DB) context.Context
	// CurrentTx returns the application's open transaction in ctx, or nil. If there is one, a call
	// behaves as on WithTx of it. The default is none.
	CurrentTx func(ctx context.Context) *gorm.DB
	// Isolation is the isolation level of the transactions that the store begins for fn. The
	// default is the session's.
	Isolation sql.IsolationLevel
	// MaxTxRetries is how often DoTx, DoBatchTx and StepTx run fn again, with backoff, after a deadlock
	// or a serialization failure in a transaction that the store began. fn must then tolerate a rerun,
	// also in the variables that it captures. An adapter's handler is never rerun. The default is 0.
	MaxTxRetries int
}

// Store checks keys and applies each call to a repository. It is safe for concurrent use.
// Make one for each repository and share it, because calls on one store share statements.
type Store struct {
	opts   *Options
	engine *engine.Engine
	flows  *flowRuntime
	scopes []string
	scope  model.Text // These are the scopes as they are stored.
	err    error      // It says why Scope or WithTx failed.
}

// Open creates or repairs the default table on db, and returns a store on it.
func Open(ctx context.Context, db *gorm.DB, o *Options) (*Store, error) {
	if _, err := applyDefaults(o); err != nil {
		return nil, err
	}
	repo, err := repository.New(ctx, db, &repository.Options{Migrate: true})
	if err != nil {
		return nil, err
	}
	return New(repo, o)
}

// New returns a store that wraps repo.
func New(repo repository.Repository, o *Options) (*Store, error) {
	if repo == nil {
		return nil, errors.New("idempotency: the repository is nil")
	}
	opts, err := applyDefaults(o)
	if err != nil {
		return nil, err
	}
	if transactor, ok := repo.(repository.Transactor); ok && opts.Isolation != sql.LevelDefault {
		if err := transactor.CheckIsolation(opts.Isolation); err != nil {
			return nil, fmt.Errorf("idempotency: Options.Isolation: %w", err)
		}
	}
	return &Store{opts: &opts, flows: &flowRuntime{}, engine: engine.New(repo, engine.Config{
		Lease: opts.Lease, RerunWindow: opts.RerunWindow, ManualPurge: opts.ManualPurge, Cipher: opts.Cipher, Logger: opts.Logger,
		BindTx: opts.BindTx, Isolation: opts.Isolation, MaxTxRetries: opts.MaxTxRetries,
	})}, nil
}

func applyDefaults(given *Options) (o Options, err error) {
	if given != nil {
		o = *given
	}
	err = cmp.Or(checkNotNegative("Options.TTL", o.TTL), checkNotNegative("Options.Lease", o.Lease), checkNotNegative("Options.Wait", o.Wait),
		checkNotNegative("Options.RerunWindow", o.RerunWindow), checkNotNegative("Options.MaxResult", o.MaxResult),
		checkNotNegative("Options.MaxTxRetries", o.MaxTxRetries))
	o.TTL = cmp.Or(o.TTL, Forever)
	o.Lease = cmp.Or(o.Lease, 30*time.Second)
	o.RerunWindow = cmp.Or(o.RerunWindow, 23*time.Hour)
	o.MaxResult = cmp.Or(o.MaxResult, 1<<20)
	if o.Codec == nil {
		o.Codec = jsonCodec{}
	}
	return o, err
}

func checkNotNegative[T ~int | ~int64](name string, value T) error {
	if value < 0 {
		return fmt.Errorf("idempotency: %s must not be negative, got %v", name, value)
	}
	return nil
}

// Scope returns a store with its own keys inside s, for a tenant, a user or a consumer.
// Names follow the rules of keys, and nested names may have MaxScopeLength code points in
// all. If the name is invalid, every call on the new store returns ErrInvalidKey.
func (s *Store) Scope(name string) *Store {
	inner := *s
	inner.scopes = append(slices.Clip(s.scopes), name)
	inner.err = cmp.Or(s.err, checkScope(s.scopes, name))
	if inner.err == nil {
		inner.scope = model.Text(strings.Join(inner.scopes, model.ScopeSeparator))
	}
	return &inner
}

// WithTx returns a store inside tx, whose keys commit or roll back with the caller's rows.
// A duplicate leaves tx usable. A statement that fails rolls tx back, and its error is
// ErrTxAborted if a new transaction could succeed.
//
// If tx is not a transaction, or the backend has none, every call on the new store returns
// an error that says so.
func (s *Store) WithTx(tx *gorm.DB) *Store {
	inner := *s
	if inside, err := s.engine.WithTx(tx); err != nil {
		inner.err = cmp.Or(s.err, err)
	} else {
		inner.engine = inside
	}
	return &inner
}

// Drain waits until the store's background writes have committed, or until ctx is cancelled.
// These are results and releases that the database was too slow or too unavailable to take
// before their callers returned. It returns an error if one was dropped since the last Drain,
// because it could not be written at all. Call it before the process exits, after the last
// call has returned and before the database is closed. The store stays usable.
func (s *Store) Drain(ctx context.Context) error { return s.engine.Drain(ctx) }

// MaxResult returns the size in bytes of the largest result that s stores.
func (s *Store) MaxResult() int { return s.opts.MaxResult }

// Wait returns how long a duplicate waits for running work, unless its request says otherwise.
func (s *Store) Wait() time.Duration { return s.opts.Wait }

// Transactional reports whether the backend supports WithTx, DoTx and flows.
func (s *Store) Transactional() bool {
	_, err := s.engine.Transactor()
	return err == nil
}
