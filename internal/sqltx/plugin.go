package sqltx

import (
	"errors"
	"fmt"
	"sync"

	"gorm.io/gorm"
)

var (
	errWriteOutsideTx = fmt.Errorf("%w of the fn whose context it carries, so a retry would repeat it: "+
		"write through tx, set Options.BindTx so that repositories find tx (and Options.CurrentTx if the application "+
		"has begun a transaction), or use AllowOutsideTx for a write that must survive a rollback", ErrOutsideTx)
	errWriteBetweenSteps = fmt.Errorf("%w of a flow's step, so a resumed flow would repeat it: "+
		"write through the tx of a StepTx, which Options.BindTx passes to repositories, "+
		"or use AllowOutsideTx for a write that is safe to repeat", ErrOutsideTx)
	errWriteInEnclosingTx = fmt.Errorf("%w that stores the result of Do, so a retry could replay that result after the write "+
		"was rolled back: use DoTx on store.WithTx(tx), or call Do outside the transaction", ErrOutsideTx)
)

// plugin rejects the GORM writes that the scope of their context does not allow. It cannot
// reroute them, because GORM runs no callback in Begin.
type plugin struct{}

// Name implements gorm.Plugin.
func (plugin) Name() string { return "idempotency:check_tx" }

// Initialize implements gorm.Plugin.
func (p plugin) Initialize(db *gorm.DB) error {
	callbacks, name := db.Callback(), p.Name()
	return errors.Join(
		callbacks.Create().Before("*").Register(name, checkWrite),
		callbacks.Update().Before("*").Register(name, checkWrite),
		callbacks.Delete().Before("*").Register(name, checkWrite),
		callbacks.Raw().Before("*").Register(name, checkWrite),
		callbacks.Query().Before("*").Register(name, checkRawQuery),
		callbacks.Row().Before("*").Register(name, checkRawRow),
	)
}

// pluginMutex lets several goroutines open stores on the same handle.
var pluginMutex sync.Mutex

// registerPlugin adds the plugin to db's gorm.Config, unless that has it.
func registerPlugin(db *gorm.DB) error {
	pluginMutex.Lock()
	defer pluginMutex.Unlock()
	if err := db.Use(plugin{}); !errors.Is(err, gorm.ErrRegistered) {
		return err
	}
	return nil
}

func checkWrite(db *gorm.DB) {
	if err := findViolation(db); err != nil {
		_ = db.AddError(err)
	}
}

// checkRawQuery checks a write that returns rows, as in db.Raw("INSERT … RETURNING id").Find(&id).
func checkRawQuery(db *gorm.DB) {
	if db.Statement.SQL.Len() == 0 {
		return
	}
	if err := findViolation(db); err != nil && isWrite(db.Statement.SQL.String()) {
		_ = db.AddError(err)
	}
}

// checkRawRow is checkRawQuery for Row, Rows and Scan.
func checkRawRow(db *gorm.DB) {
	hadError := db.Error != nil
	checkRawQuery(db)
	if !hadError && db.Error != nil {
		db.Statement.Dest = newFailedRow(db.Error) // Row would return nil.
	}
}

// findViolation returns the error for db's statement if it is a write that its context does not allow.
func findViolation(db *gorm.DB) error {
	if db.Error != nil || db.DryRun || db.Statement.Context == nil {
		return nil
	}
	s := findScope(db.Statement.Context)
	if s == nil {
		return nil
	}
	pool := db.Statement.ConnPool
	switch s.policy {
	case allowOnlyTx:
		if !s.tx.containsConnPool(pool) {
			return errWriteOutsideTx
		}
	case allowOutsideTx:
		for outer := s.outer; outer != nil; outer = outer.outer {
			if outer.tx != nil && outer.tx.containsConnPool(pool) {
				return errWriteInEnclosingTx
			}
		}
	case allowNone:
		return errWriteBetweenSteps
	case allowAll:
	}
	return nil
}
