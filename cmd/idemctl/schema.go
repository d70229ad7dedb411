package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/automigrate"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
)

// verification is what verify and migrate print.
type verification struct {
	OK       bool                  `json:"ok"`
	Problems []automigrate.Problem `json:"problems,omitempty"`
}

func (t *tool) newMigrateCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "migrate",
		Short: "Create or repair the table",
		Args:  cobra.NoArgs,
		RunE: func(c *cobra.Command, _ []string) error {
			err := t.connect(backend.Open)
			if err == nil {
				err = t.backend.Migrate(c.Context(), t.table)
			}
			if err != nil {
				return err
			}
			return t.verifyBackend(c)
		},
	}
}

func (t *tool) newVerifyCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "verify",
		Short: "Check the table, and print the SQL that repairs it; on Redis, check that the server cannot evict or lose keys",
		Args:  cobra.NoArgs,
		RunE: func(c *cobra.Command, _ []string) error {
			if err := t.connect(backend.OpenExisting); err != nil {
				return err
			}
			return t.verifyBackend(c)
		},
	}
}

func (t *tool) verifyBackend(c *cobra.Command) (err error) {
	if t.backend.DB != nil {
		err = automigrate.Verify(c.Context(), t.backend.DB, &automigrate.Options{Table: t.table})
	} else {
		_, err = t.backend.Repository(c.Context(), t.table)
	}
	if err == nil {
		return t.print(verification{OK: true}, []string{"ok"})
	}
	drift, ok := errors.AsType[*automigrate.DriftError](err)
	if !ok {
		return err
	}
	return errors.Join(t.print(verification{Problems: drift.Problems}, []string{escape(drift.Script())}),
		fmt.Errorf("table %s has drifted: run idemctl migrate, or the SQL above", drift.Table))
}

func (t *tool) newSQLCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "sql mysql|mariadb|postgres|sqlite|sqlserver",
		Short: "Print the DDL, for a migration tool such as goose or Flyway",
		Args:  cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			script, err := automigrate.SQL(args[0], &automigrate.Options{Table: t.table})
			if err != nil {
				return err
			}
			return t.print(map[string]string{"sql": script}, []string{strings.TrimSpace(script)})
		},
	}
}
