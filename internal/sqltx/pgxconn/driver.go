// Package pgxconn uses the features of pgx 5 that database/sql hides: pipelining, and the
// pgxpool.Pool behind stdlib.OpenDBFromPool. It calls pgx through reflection, so that
// applications on other databases do not compile it.
package pgxconn

import (
	"context"
	"database/sql"
	"io"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/dialect"
)

const (
	stdlibPath   = "github.com/jackc/pgx/v5/stdlib"
	closeTimeout = 5 * time.Second
)

// methods holds the pgx methods that this package calls. Each takes its receiver first.
type methods struct {
	driverConnType, batchType reflect.Type
	conn, sendBatch, queue    reflect.Value
}

var cachedMethods atomic.Pointer[methods]

// lookupMethods returns nil unless driverConn is a *stdlib.Conn. A wrapper around one is not
// unwrapped, because it may have to see every statement.
func lookupMethods(driverConn any) *methods {
	connType := reflect.TypeOf(driverConn)
	if m := cachedMethods.Load(); m != nil && m.driverConnType == connType {
		return m
	}
	if connType.Kind() != reflect.Pointer || connType.Elem().PkgPath() != stdlibPath {
		return nil
	}
	conn, _ := connType.MethodByName("Conn")
	sendBatch, _ := conn.Type.Out(0).MethodByName("SendBatch")
	batchPointerType := sendBatch.Type.In(2)
	queue, _ := batchPointerType.MethodByName("Queue")
	m := &methods{connType, batchPointerType.Elem(), conn.Func, sendBatch.Func, queue.Func}
	cachedMethods.Store(m)
	return m
}

// unwrapConn returns the *pgx.Conn of driverConn.
func (m *methods) unwrapConn(driverConn any) reflect.Value {
	return m.conn.Call([]reflect.Value{reflect.ValueOf(driverConn)})[0]
}

// sendStatements sends statements in one round trip, in the application's protocol mode and
// through its tracer. It returns the row counts of the first readCount statements, or of those
// before the one that failed. The server skips the statements after a failed one.
func (m *methods) sendStatements(ctx context.Context, driverConn any, readCount int, statements []dialect.Statement) ([]int64, error) {
	batch := reflect.New(m.batchType)
	for _, s := range statements {
		m.queue.CallSlice([]reflect.Value{batch, reflect.ValueOf(s.SQL), reflect.ValueOf(s.Args)})
	}
	results := m.sendBatch.Call([]reflect.Value{m.unwrapConn(driverConn), reflect.ValueOf(ctx), batch})[0]
	readResult := results.MethodByName("Exec")
	rowCounts := make([]int64, 0, readCount)
	for range readCount {
		tagAndError := readResult.Call(nil)
		if !tagAndError[1].IsNil() {
			break
		}
		tag, _ := reflect.TypeAssert[interface{ RowsAffected() int64 }](tagAndError[0])
		rowCounts = append(rowCounts, tag.RowsAffected())
	}
	closer, _ := reflect.TypeAssert[io.Closer](results)
	return rowCounts, closer.Close() // Close returns the first error of any statement.
}

// isBusy reports whether driverConn has unread results.
func (m *methods) isBusy(driverConn any) bool {
	pgConn := m.unwrapConn(driverConn).MethodByName("PgConn").Call(nil)[0]
	status, _ := reflect.TypeAssert[interface{ IsBusy() bool }](pgConn)
	return status.IsBusy()
}

// CloseSession closes the network connection of driverConn, if its driver is pgx. Under
// stdlib.OpenDBFromPool, a connection that database/sql discards is otherwise reused by the pgxpool.Pool.
func CloseSession(driverConn any) {
	m := lookupMethods(driverConn)
	if m == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	conn, _ := reflect.TypeAssert[interface{ Close(context.Context) error }](m.unwrapConn(driverConn))
	_ = conn.Close(ctx) // The socket is closed even if this fails.
}

// ReadPoolLimit returns MaxConns of the pgxpool.Pool behind db, or 0 if db does not come from
// stdlib.OpenDBFromPool. Neither package has an accessor for the two fields that lead to it.
func ReadPoolLimit(db *sql.DB) int {
	connector := reflect.ValueOf(db).Elem().FieldByName("connector")
	if connector.Kind() != reflect.Interface {
		return 0
	}
	connector = reflect.Indirect(connector.Elem())
	if connector.Kind() != reflect.Struct || connector.Type().PkgPath() != stdlibPath {
		return 0
	}
	field := connector.FieldByName("pool")
	if field.Kind() != reflect.Pointer || field.IsNil() {
		return 0
	}
	pool := reflect.NewAt(field.Type().Elem(), field.UnsafePointer())
	stat, _ := reflect.TypeAssert[interface{ MaxConns() int32 }](pool.MethodByName("Stat").Call(nil)[0])
	return int(stat.MaxConns())
}
