package sqlconn

import (
	"context"
	"database/sql"
	"time"

	"github.com/idempotency/idempotency/dialect"
)

// A server that is waiting for a synchronous standby stops waiting if the statement is
// cancelled. The commit then becomes visible to a retry, although a failover could still lose
// it. So the commit of a result continues after its caller's context has ended.
const (
	// maxDetachedWrites is how many connections writeDetached can hold at once.
	maxDetachedWrites = 8
	// standbyPollInterval is how often the server is queried for waiting commits.
	standbyPollInterval = time.Second
	// standbyPollTimeout is the timeout of that query.
	standbyPollTimeout = 5 * time.Second
	// detachedTimeout is how long a commit may continue while that query does not succeed.
	detachedTimeout = 10 * time.Minute
)

// writeDetached runs s with RunDetached.
func (d *DB) writeDetached(ctx context.Context, s dialect.Statement) (sql.Result, error) {
	select {
	case d.detachedWrites <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	conn, err := d.Connect(ctx)
	if err != nil {
		<-d.detachedWrites
		return nil, err
	}
	driverCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var result sql.Result
	err = d.RunDetached(ctx, cancel, func() (err error) {
		defer func() { <-d.detachedWrites }()
		defer conn.Close()
		result, err = d.On(conn, dialect.Session{}).Exec(driverCtx, s)
		d.discardIfUnwritable(conn, err)
		return err
	})
	if err != nil {
		return nil, err
	}
	return result, nil
}

// RunDetached calls commit on another goroutine, and returns when commit has returned or ctx
// has ended. It calls cancel once commit has returned or can safely be cancelled.
func (d *DB) RunDetached(ctx context.Context, cancel func(), commit func() error) error {
	result := make(chan error, 1)
	go func() { result <- commit() }()
	select {
	case err := <-result:
		cancel()
		return err
	case <-ctx.Done():
		go func() {
			defer cancel()
			d.waitForStandby(result)
		}()
		return ctx.Err()
	}
}

// waitForStandby returns when result has a value, or when the server reports that no commit is
// waiting for a standby. The statement is then probably on a broken connection.
func (d *DB) waitForStandby(result <-chan error) {
	for confirmedAt := time.Now(); time.Since(confirmedAt) < detachedTimeout; {
		select {
		case <-result: //nolint:errcheck // The caller has already returned an unknown outcome.
			return
		case <-time.After(standbyPollInterval):
		}
		if d.Dialect.StandbyWaits == "" {
			continue
		}
		isWaiting, err, _ := d.standbyPoll.Do("", d.queryWaitingCommits)
		if isWaiting == true {
			confirmedAt = time.Now()
		} else if err == nil {
			return
		}
	}
}

// queryWaitingCommits reports whether any commit is waiting for a standby. It returns its bool
// as any, for singleflight.
func (d *DB) queryWaitingCommits() (any, error) {
	ctx, cancel := context.WithTimeout(context.Background(), standbyPollTimeout)
	defer cancel()
	isWaiting := false
	err := d.On(d.Pool, dialect.Session{}).Query(ctx, dialect.Statement{SQL: d.Dialect.StandbyWaits}, func(*sql.Rows) error {
		isWaiting = true
		return nil
	})
	return isWaiting, err
}
