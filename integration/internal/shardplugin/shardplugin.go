// Package shardplugin is a GORM plugin that treats connections as gorm.io/sharding does. It wraps
// the pool of every statement, reports success for GORM's implicit Begin, and forwards the
// implicit Commit and Rollback to anything but a *sql.Tx.
package shardplugin

import (
	"context"
	"database/sql"
	"errors"
	"strings"

	"gorm.io/gorm"
)

// Plugin sends the statements on Table to Shard.
type Plugin struct{ Table, Shard string }

// Name implements gorm.Plugin.
func (Plugin) Name() string { return "test:sharding" }

// Initialize implements gorm.Plugin.
func (p Plugin) Initialize(db *gorm.DB) error {
	wrapPool := func(db *gorm.DB) { db.Statement.ConnPool = &router{db.Statement.ConnPool, p} }
	callbacks, name := db.Callback(), p.Name()
	return errors.Join(
		callbacks.Create().Before("*").Register(name, wrapPool),
		callbacks.Query().Before("*").Register(name, wrapPool),
		callbacks.Update().Before("*").Register(name, wrapPool),
		callbacks.Delete().Before("*").Register(name, wrapPool),
		callbacks.Row().Before("*").Register(name, wrapPool),
		callbacks.Raw().Before("*").Register(name, wrapPool),
	)
}

type router struct {
	gorm.ConnPool
	plugin Plugin
}

func (r *router) rewriteQuery(query string) string {
	return strings.ReplaceAll(query, r.plugin.Table, r.plugin.Shard)
}

func (r *router) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	return r.ConnPool.ExecContext(ctx, r.rewriteQuery(query), args...)
}

func (r *router) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	return r.ConnPool.QueryContext(ctx, r.rewriteQuery(query), args...)
}

func (r *router) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	return r.ConnPool.QueryRowContext(ctx, r.rewriteQuery(query), args...)
}

func (r *router) BeginTx(ctx context.Context, options *sql.TxOptions) (gorm.ConnPool, error) {
	if beginner, ok := r.ConnPool.(gorm.ConnPoolBeginner); ok {
		return beginner.BeginTx(ctx, options)
	}
	return r, nil
}

func (r *router) Commit() error   { return r.forward(gorm.TxCommitter.Commit) }
func (r *router) Rollback() error { return r.forward(gorm.TxCommitter.Rollback) }

func (r *router) forward(method func(gorm.TxCommitter) error) error {
	committer, isTx := r.ConnPool.(gorm.TxCommitter)
	if _, isPlainTx := r.ConnPool.(*sql.Tx); isPlainTx || !isTx {
		return nil
	}
	return method(committer)
}
