package sqlconn

import (
	"context"
	"database/sql"
	"runtime"
	"sync"
	"time"
	"weak"

	"github.com/idempotency/idempotency/dialect"
)

const (
	// maxPrepared is how many statements stay prepared for one pool, and so on each of its
	// connections. A server's limit on prepared statements is shared by all its clients.
	maxPrepared = 48
	// prepareTimeout is the timeout for preparing one statement.
	prepareTimeout = time.Minute
)

// statementCache holds the prepared statements of one pool, for every DB on that pool. They
// are closed when the last such DB has been garbage collected.
type statementCache struct {
	pool *sql.DB
	mu   sync.Mutex
	// byText has a nil value while a statement is being prepared.
	byText map[string]*sql.Stmt
}

// statementCaches finds each pool's cache. Its pointers are weak, so that it keeps no cache alive.
var statementCaches = struct {
	sync.Mutex
	byPool map[*sql.DB]weak.Pointer[statementCache]
}{byPool: map[*sql.DB]weak.Pointer[statementCache]{}}

func statementCacheOf(pool *sql.DB) *statementCache {
	statementCaches.Lock()
	defer statementCaches.Unlock()
	if cache := statementCaches.byPool[pool].Value(); cache != nil {
		return cache
	}
	cache := &statementCache{pool: pool, byText: map[string]*sql.Stmt{}}
	statementCaches.byPool[pool] = weak.Make(cache)
	runtime.AddCleanup(cache, removeStatementCache, pool)
	return cache
}

func removeStatementCache(pool *sql.DB) {
	statementCaches.Lock()
	defer statementCaches.Unlock()
	if statementCaches.byPool[pool].Value() == nil { // The pool may have a new cache by now.
		delete(statementCaches.byPool, pool)
	}
}

// lookUp returns text's statement, or nil if it has not been prepared. isClaimed means that the
// caller must now call prepare. fits is false if the cache has no room for text.
func (c *statementCache) lookUp(text string) (stmt *sql.Stmt, isClaimed, fits bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	stmt, found := c.byText[text]
	if found || len(c.byText) >= maxPrepared {
		return stmt, false, found
	}
	c.byText[text] = nil
	return nil, true, true
}

// prepare adds text's statement to the cache and returns it. It returns nil after an error.
func (c *statementCache) prepare(ctx context.Context, text string) *sql.Stmt {
	ctx, cancel := context.WithTimeout(ctx, prepareTimeout)
	defer cancel()
	stmt, err := c.pool.PrepareContext(ctx, text)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		delete(c.byText, text) // A later use retries.
		return nil
	}
	c.byText[text] = stmt
	runtime.AddCleanup(c, func(stmt *sql.Stmt) { _ = stmt.Close() }, stmt)
	return stmt
}

// findPrepared returns the prepared form of s on c, or nil if there is none.
func (c Conn) findPrepared(ctx context.Context, s dialect.Statement) *sql.Stmt {
	tx, isTx := c.target.(*sql.Tx)
	if _, isPool := c.target.(*sql.DB); !s.Prepare || !isTx && !isPool {
		return nil
	}
	stmt, isClaimed, fits := c.db.statements.lookUp(s.SQL)
	switch {
	case !fits:
		c.db.cacheFull.Store(true)
	case isClaimed && isTx: // The transaction may hold the pool's only connection.
		go c.db.statements.prepare(context.WithoutCancel(ctx), s.SQL)
	case isClaimed:
		return c.db.statements.prepare(ctx, s.SQL)
	case stmt != nil && isTx:
		return tx.StmtContext(ctx, stmt)
	}
	return stmt
}
