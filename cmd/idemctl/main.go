// Idemctl is the operator's tool for a table or Redis prefix of idempotency keys.
// Run idemctl --help for its commands.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9/logging"
	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/repository"
	"github.com/idempotency/idempotency/repository/redisrepo"
)

// interruptTimeout is how long a command has to return after a signal cancels its context.
const interruptTimeout = time.Second

func main() {
	logging.Disable() // Otherwise go-redis prints each failed dial before the error itself.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A read or write on a pipe ignores ctx. Every change is one atomic write, so exiting is safe.
	context.AfterFunc(ctx, func() { time.AfterFunc(interruptTimeout, func() { os.Exit(1) }) })
	code := runTool(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr)
	stop()
	os.Exit(code)
}

// tool holds the global flags, and the connection that they name.
type tool struct {
	url, table     string
	cipherKeysFile string
	rerunWindow    time.Duration
	scopes         []string
	json           bool
	in             io.Reader
	out, errOut    io.Writer
	backend        *backend.Backend
	// decorate, if a command sets it, wraps the store's repository.
	decorate func(repository.Repository) repository.Repository
	// bar is the latest progress bar. It gets the store's progress reports.
	bar *progressbar.ProgressBar
}

func runTool(ctx context.Context, args []string, in io.Reader, out, errOut io.Writer) (exitCode int) {
	t := &tool{in: in, out: out, errOut: errOut}
	root := &cobra.Command{
		Use:   "idemctl",
		Short: "Inspect and maintain idempotency keys",
		Long: `Inspect and maintain idempotency keys.

The database is named by --url or IDEMPOTENCY_URL:
  mysql://user:password@host:3306/database    (also mariadb://)
  postgres://user:password@host:5432/database
  sqlserver://user:password@host:1433?database=name
  sqlite:path/to/file.db
  redis://:password@host:6379/0               (also rediss://)
  redis+cluster://host:6379?addr=other:6379
  redis+sentinel://host:26379?addr=other:26379&master_name=name
A Redis URL also takes replicas=N and allow_loss=true, as set in the service.

If the service encrypts with AESGCM, give its keys in IDEMPOTENCY_CIPHER_KEYS or in
--cipher-keys-file: in the service's order, as hexadecimal or base64, separated by
commas or white space.`,
		PersistentPreRunE: rejectEmptyFlags,
		SilenceUsage:      true,
		SilenceErrors:     true,
	}
	flags := root.PersistentFlags()
	flags.StringVar(&t.url, "url", "", "database URL (default $IDEMPOTENCY_URL)")
	flags.StringVar(&t.table, "table", "", `table, or Redis prefix (default idempotency_keys, or "idempotency:")`)
	flags.StringVar(&t.cipherKeysFile, "cipher-keys-file", "", "file of the service's cipher keys (default the keys in $"+cipherKeysVariable+")")
	flags.DurationVar(&t.rerunWindow, "rerun-window", 0, "the service's RerunWindow, after which a stuck flow is abandoned (default 23h)")
	flags.BoolVar(&t.json, "json", false, "print JSON, one value a line")
	root.AddCommand(t.newMigrateCommand(), t.newVerifyCommand(), t.newSQLCommand(), t.newPurgeCommand())
	for _, c := range []*cobra.Command{t.newShowCommand(), t.newListCommand(), t.newResolveCommand(), t.newStatsCommand(), t.newRedactCommand(), t.newImportCommand()} {
		c.Flags().StringArrayVar(&t.scopes, "scope", nil, "scope of the keys; repeat it for nested scopes, outermost first")
		root.AddCommand(c)
	}
	root.SetArgs(args)
	root.SetOut(out)
	root.SetErr(errOut)

	err := root.ExecuteContext(ctx)
	if t.backend != nil {
		_ = t.backend.Close() // Every write has been acknowledged, so a failure here loses nothing.
	}
	if err != nil {
		fmt.Fprintln(errOut, "idemctl:", formatSafeMessage(err))
		return 1
	}
	return 0
}

// connect opens the database with open, which is backend.Open or backend.OpenExisting.
func (t *tool) connect(open func(url string) (*backend.Backend, error)) error {
	url := cmp.Or(t.url, os.Getenv("IDEMPOTENCY_URL"))
	if url == "" {
		return errors.New("name the database with --url or IDEMPOTENCY_URL")
	}
	b, err := open(url)
	if err == nil {
		t.backend = b
	}
	return err
}

func (t *tool) openRepository(ctx context.Context) (repository.Repository, error) {
	if err := t.connect(backend.OpenExisting); err != nil {
		return nil, err
	}
	if t.backend.Redis != nil {
		// An operator needs to see into a server that can lose keys too. Only verify refuses one.
		o := t.backend.RedisOptions(t.table)
		o.AllowLoss, o.AllowEviction = true, true
		return redisrepo.New(ctx, t.backend.Redis, o)
	}
	return t.backend.Repository(ctx, t.table)
}

func (t *tool) openStore(ctx context.Context, ttl time.Duration) (*idempotency.Store, error) {
	cipher, err := t.loadCipher()
	if err != nil {
		return nil, err
	}
	repo, err := t.openRepository(ctx)
	if err != nil {
		return nil, err
	}
	if t.decorate != nil {
		repo = t.decorate(repo)
	}
	s, err := idempotency.New(repo, &idempotency.Options{
		TTL: ttl, RerunWindow: t.rerunWindow, Cipher: cipher, ManualPurge: true,
		Progress: func(_ string, recordCount int64) {
			if t.bar != nil {
				_ = t.bar.Set64(recordCount)
			}
		},
	})
	if err != nil {
		return nil, err
	}
	for _, scope := range t.scopes {
		s = s.Scope(scope)
	}
	return s, nil
}

// withStore makes a command of a function on the store. ttl may be a flag's variable.
func (t *tool) withStore(ttl *time.Duration, fn func(ctx context.Context, s *idempotency.Store, args []string) error) func(*cobra.Command, []string) error {
	return func(c *cobra.Command, args []string) error {
		s, err := t.openStore(c.Context(), *cmp.Or(ttl, new(time.Duration)))
		if err != nil {
			return err
		}
		err = fn(c.Context(), s, args)
		if errors.Is(err, engine.ErrUndecryptable) {
			err = fmt.Errorf("%w: give the service's keys in %s or --cipher-keys-file", err, cipherKeysVariable)
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(c.Context()), 10*time.Second)
		defer cancel()
		return errors.Join(err, s.Drain(ctx))
	}
}
