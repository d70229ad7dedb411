package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/importer"
)

func (t *tool) newPurgeCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "purge",
		Short: "Delete the expired keys of every scope",
		Args:  cobra.NoArgs,
		RunE: func(c *cobra.Command, _ []string) error {
			repo, err := t.openRepository(c.Context())
			if err != nil {
				return err
			}
			var deleted int64
			bar := t.startProgress("purging")
			for n, batchErr := range repo.Purge(c.Context()) {
				deleted, err = deleted+n.Deleted, batchErr
				_ = bar.Add64(n.Deleted)
			}
			_ = bar.Finish()
			return errors.Join(t.print(map[string]int64{"deleted": deleted}, []string{"deleted", fmt.Sprint(deleted)}), err)
		},
	}
}

func (t *tool) newImportCommand() *cobra.Command {
	var o importer.Options
	var from, zone string
	var ttl time.Duration
	c := &cobra.Command{
		Use:   "import",
		Short: "Bring live keys over from another system's table, by default NetEvolve.Pulse's",
		Args:  cobra.NoArgs,
	}
	c.Flags().StringVar(&from, "from", "", "URL of the source database (default the same database)")
	c.Flags().StringVar(&o.Table, "from-table", "", "source table (default IdempotencyKey, in schema pulse on PostgreSQL and SQL Server)")
	c.Flags().StringVar(&o.KeyColumn, "key-column", "", "column of the key (default IdempotencyKey or idempotency_key)")
	c.Flags().StringVar(&o.TimeColumn, "time-column", "", "column of the time it was used (default CreatedAt or created_at)")
	c.Flags().StringVar(&zone, "zone", "", "zone of times without an offset, such as UTC or Europe/Berlin")
	c.Flags().DurationVar(&ttl, "ttl", 0, "how long after that time a key is live (default forever)")
	c.RunE = t.withStore(&ttl, func(ctx context.Context, s *idempotency.Store, _ []string) (err error) {
		if zone != "" {
			if o.Zone, err = time.LoadLocation(zone); err != nil {
				return err
			}
		}
		source := t.backend
		if from != "" {
			if source, err = backend.OpenExisting(from); err != nil {
				return err
			}
			defer source.Close()
		}
		if source.DB == nil {
			return errors.New("the source must be a SQL database: name it with --from")
		}
		bar := t.startProgress("importing")
		o.Progress = func(done, total int64) {
			bar.ChangeMax64(total)
			_ = bar.Set64(done)
		}
		report, err := importer.Run(ctx, source.DB, s, &o)
		_ = bar.Finish()
		if err != nil {
			return err
		}
		return t.printReport(report)
	})
	return c
}

func (t *tool) printReport(r importer.Report) error {
	rows := [][]string{
		{"imported", fmt.Sprint(r.Imported)},
		{"present", fmt.Sprint(r.Present)},
		{"expired", fmt.Sprint(r.Expired)},
		{"rejected", fmt.Sprint(len(r.Rejected))},
	}
	for _, rejected := range r.Rejected {
		rows = append(rows, []string{formatCell(rejected.Key) + ": " + escape(rejected.Reason)})
	}
	if err := t.print(r, rows...); err != nil || len(r.Rejected) == 0 {
		return err
	}
	return fmt.Errorf("%d of the source's rows were not imported, so their commands could run again", len(r.Rejected))
}
