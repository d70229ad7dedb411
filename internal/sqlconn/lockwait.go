package sqlconn

import (
	"context"
	"database/sql"
	"slices"
	"sync"
	"time"

	"github.com/idempotency/idempotency/dialect"
)

// Some servers have a lock timeout only for a whole session. Setting and restoring it takes
// extra round trips, so consecutive writes share one modified connection. It is always restored
// or closed before it returns to the pool.
const (
	// idleTimeout is how long a modified connection waits for the next write.
	idleTimeout = 20 * time.Millisecond
	// maxLifetime is how long it is used in total, so that the pool's own lifetime limits apply.
	maxLifetime = 2 * time.Second
	// restoreTimeout is how long the server has to restore it, before it is closed instead.
	restoreTimeout = 5 * time.Second
)

// modifiedConn is a connection whose lock timeout has been shortened.
type modifiedConn struct {
	*sql.Conn
	modifiedAt time.Time
	idleTimer  *time.Timer
}

// idleConns holds the modified connections that are not in use.
type idleConns struct {
	mu    sync.Mutex
	conns []*modifiedConn
}

func (d *DB) writeWithShortLockWait(ctx context.Context, s dialect.Statement) (result sql.Result, err error) {
	conn := d.idle.take()
	if conn == nil {
		conn, err = d.shortenLockWait(ctx)
		if err != nil {
			return nil, err
		}
	}
	result, err = d.On(conn, dialect.Session{}).Exec(ctx, s)

	stats := d.Pool.Stats()
	isPoolFull := stats.MaxOpenConnections > 0 && stats.InUse >= stats.MaxOpenConnections
	switch {
	case err != nil && d.Classify(err).NeedsNewConnection():
		Discard(conn.Conn)
	case isPoolFull, time.Since(conn.modifiedAt) > maxLifetime:
		go d.restoreLockWait(conn) //nolint:gosec // Others may be waiting for conn, so it must be restored even if ctx has ended.
	default:
		d.idle.put(conn, d.restoreLockWait)
	}
	return result, err
}

func (d *DB) shortenLockWait(ctx context.Context) (*modifiedConn, error) {
	conn, err := d.Connect(ctx)
	if err != nil {
		return nil, err
	}
	if _, err := d.On(conn, dialect.Session{}).Exec(ctx, dialect.Statement{SQL: d.Dialect.ShortenLockWait}); err != nil {
		Discard(conn)
		return nil, err
	}
	return &modifiedConn{Conn: conn, modifiedAt: time.Now()}, nil
}

// restoreLockWait restores conn and returns it to the pool.
func (d *DB) restoreLockWait(conn *modifiedConn) {
	ctx, cancel := context.WithTimeout(context.Background(), restoreTimeout)
	defer cancel()
	defer conn.Close()
	if _, err := d.On(conn, dialect.Session{}).Exec(ctx, dialect.Statement{SQL: d.Dialect.RestoreLockWait}); err != nil {
		Discard(conn.Conn)
	}
}

// take returns the most recently used connection, or nil if none is idle.
func (l *idleConns) take() *modifiedConn {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.conns) == 0 {
		return nil
	}
	conn := l.conns[len(l.conns)-1]
	l.conns = l.conns[:len(l.conns)-1]
	conn.idleTimer.Stop()
	return conn
}

// put stores conn, and calls onTimeout if it has not been taken after idleTimeout.
func (l *idleConns) put(conn *modifiedConn, onTimeout func(*modifiedConn)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns = append(l.conns, conn)
	conn.idleTimer = time.AfterFunc(idleTimeout, func() {
		if l.remove(conn) {
			onTimeout(conn)
		}
	})
}

func (l *idleConns) remove(conn *modifiedConn) (found bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	index := slices.Index(l.conns, conn)
	if index >= 0 {
		l.conns = slices.Delete(l.conns, index, index+1)
	}
	return index >= 0
}
