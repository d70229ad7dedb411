package sqltx

import (
	"context"
	"database/sql"
	"reflect"

	"gorm.io/gorm"
)

// UnwrapSQLTx returns the *sql.Tx under handle, whether the store or the application began it.
func UnwrapSQLTx(handle *gorm.DB) (*sql.Tx, error) {
	if handle == nil || handle.Statement == nil {
		return nil, errNotTx
	}
	switch t, sqlTx := unwrapConnPool(handle.Statement.ConnPool); {
	case t != nil:
		return t.unwrapSQLTx()
	case sqlTx != nil:
		return sqlTx, nil
	}
	if _, isTx := handle.Statement.ConnPool.(gorm.TxCommitter); isTx {
		return nil, errNoSQLTx
	}
	return nil, errNotTx
}

// stripStmtCache returns a pool or a transaction without GORM's cache of prepared statements.
func stripStmtCache(pool gorm.ConnPool) gorm.ConnPool {
	switch cached := pool.(type) {
	case *gorm.PreparedStmtTX:
		return cached.Tx
	case *gorm.PreparedStmtDB:
		return stripStmtCache(cached.ConnPool)
	}
	return pool
}

// containsConnPool reports whether the statements that are sent to pool run in t.
func (t *Tx) containsConnPool(pool gorm.ConnPool) bool {
	other, sqlTx := unwrapConnPool(pool)
	switch {
	case other == t:
		return true
	case other != nil:
		sqlTx = other.sqlTx.Load()
	}
	if sqlTx != nil || !t.isBorrowed {
		return sqlTx != nil && sqlTx == t.sqlTx.Load()
	}
	// The application's transaction has no *sql.Tx. The fields of a borrowed Tx never change.
	target := executor(stripStmtCache(pool))
	if other != nil && other.isBorrowed {
		target = other.direct
	}
	return reflect.ValueOf(target).Comparable() && target == t.direct
}

// unwrapConnPool returns the Tx or else the *sql.Tx under the wrappers that GORM, plugins and the
// application have put around it. Both are nil if there is neither.
func unwrapConnPool(pool gorm.ConnPool) (*Tx, *sql.Tx) {
	switch pool := stripStmtCache(pool).(type) {
	case nil, *sql.DB, *sql.Conn:
		return nil, nil
	case *connPool:
		return (*Tx)(pool), nil
	case *sql.Tx:
		return nil, pool
	}
	if t, sqlTx := searchFields(reflect.ValueOf(pool), maxWrapperDepth); t != nil || sqlTx != nil {
		return t, sqlTx
	}
	if wrapper, ok := pool.(interface{ Unwrap() *sql.Tx }); ok {
		return nil, wrapper.Unwrap()
	}
	return probeConnPool(pool), nil
}

// maxWrapperDepth bounds the search of wrappers that refer to each other. A plugin may add one
// for each level of associations and hooks.
const maxWrapperDepth = 32

var connPoolType = reflect.TypeFor[gorm.ConnPool]()

// searchFields follows the fields of wrapper that hold a gorm.ConnPool. GORM has no interface
// through which a wrapper returns what it wraps.
func searchFields(wrapper reflect.Value, depth int) (*Tx, *sql.Tx) {
	if wrapper.Kind() == reflect.Interface {
		wrapper = wrapper.Elem()
	}
	if depth == 0 || !wrapper.IsValid() || !wrapper.Type().Implements(connPoolType) {
		return nil, nil
	}
	switch wrapper.Type() {
	case reflect.TypeFor[*connPool]():
		return (*Tx)(wrapper.UnsafePointer()), nil
	case reflect.TypeFor[*sql.Tx]():
		return nil, (*sql.Tx)(wrapper.UnsafePointer())
	case reflect.TypeFor[*sql.DB](), reflect.TypeFor[*sql.Conn](), reflect.TypeFor[*gorm.PreparedStmtDB]():
		return nil, nil
	}
	wrapper = reflect.Indirect(wrapper)
	if wrapper.Kind() != reflect.Struct {
		return nil, nil
	}
	for _, field := range wrapper.Fields() {
		if t, sqlTx := searchFields(field, depth-1); t != nil || sqlTx != nil {
			return t, sqlTx
		}
	}
	return nil, nil
}

// probeKey is the context key of a **Tx, in which a connPool that gets the context stores its Tx.
type probeKey struct{}

// probeConnPool returns the Tx to which a wrapper with opaque fields forwards its calls, or nil.
// The probe's context is cancelled, so nothing reaches a database.
func probeConnPool(pool gorm.ConnPool) (found *Tx) {
	ctx, cancel := context.WithCancel(context.WithValue(context.Background(), probeKey{}, &found))
	cancel()
	if stmt, err := pool.PrepareContext(ctx, "SELECT 1"); err == nil && stmt != nil {
		_ = stmt.Close() //nolint:sqlclosecheck // The wrapper ignored the context.
	}
	return found
}
