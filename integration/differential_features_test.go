package integration

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

var errDeclined = errors.New("declined")

// account has an association, hooks and a soft delete.
type account struct {
	ID        int `gorm:"primaryKey;autoIncrement:false"`
	Balance   int
	Entries   []entry
	DeletedAt deletedFlag
}

type entry struct {
	ID        int `gorm:"primaryKey;autoIncrement:false"`
	AccountID int
}

// deletedFlag is gorm.DeletedAt, except that it reads every time as the zero time.
type deletedFlag struct{ gorm.DeletedAt }

func (d *deletedFlag) Scan(value any) error {
	d.Time, d.Valid = time.Time{}, value != nil
	return nil
}

// The hooks act on these balances.
const (
	auditedBalance  = 777
	rejectedBalance = -1
)

func (a *account) AfterCreate(tx *gorm.DB) error {
	switch a.Balance {
	case auditedBalance:
		return tx.Create(&entry{ID: 100 + a.ID, AccountID: a.ID}).Error
	case rejectedBalance:
		return errDeclined
	}
	return nil
}

// txFeature is a use of GORM in a transaction.
type txFeature struct {
	name string
	// accountCount is how many accounts db.Transaction commits, or dependsOnDatabase.
	accountCount int
	// backends is nil for a feature of every database.
	backends   []string
	needsSQLTx bool
	// failsWithSharding means that db.Transaction itself is not atomic under the plugin.
	failsWithSharding bool
	run               func(s *txScenario) error
}

const dependsOnDatabase = -1

var txFeatures = []txFeature{
	{name: "no statement", run: func(*txScenario) error { return nil }},
	{name: "create, update and delete", accountCount: 3, run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1, 2, 3, 4))
		s.record(s.tx.Model(&account{}).Where("id<3").Update("balance", gorm.Expr("balance+?", 1)).RowsAffected)
		s.record(s.tx.Save(&account{ID: 2, Balance: 5}).Error, s.tx.Delete(&account{}, 3).RowsAffected)
		s.record(s.tx.Model(&account{}).Update("balance", 0).Error)
		return s.tx.Unscoped().Delete(&account{}, 4).Error
	}},
	{name: "queries", accountCount: 3, run: func(s *txScenario) error {
		var first account
		var count int64
		var balances []int
		s.record(s.createAccounts(s.tx, 1, 2, 3), s.tx.First(&first).Error, s.tx.Take(&account{}, 9).Error)
		s.record(s.tx.Model(&account{}).Count(&count).Error, s.tx.Model(&account{}).Order("id").Pluck("balance", &balances).Error)
		s.record(first, count, balances)
		var batch []account
		return s.tx.FindInBatches(&batch, 2, func(tx *gorm.DB, _ int) error {
			return tx.Model(&batch[0]).Update("balance", len(batch)).Error
		}).Error
	}},
	{name: "upsert and batches", accountCount: 4, run: func(s *txScenario) error {
		s.record(s.tx.CreateInBatches([]account{{ID: 1}, {ID: 2}, {ID: 3}}, 2).RowsAffected)
		s.record(s.tx.Clauses(clause.OnConflict{UpdateAll: true}).Create(&account{ID: 1, Balance: 7}).RowsAffected)
		return s.tx.FirstOrCreate(&account{}, account{ID: 4}).Error
	}},
	{name: "locking and RETURNING", accountCount: 1, backends: []string{"postgres", "sqlite"}, run: func(s *txScenario) error {
		var updated []account
		s.record(s.createAccounts(s.tx, 1), s.tx.Clauses(clause.Locking{Strength: "UPDATE"}).First(&account{}).Error)
		s.record(s.tx.Model(&updated).Clauses(clause.Returning{}).Where("id=1").Update("balance", 3).Error, updated)
		return nil
	}},
	{name: "associations and hooks", accountCount: 1, run: func(s *txScenario) error {
		a := account{ID: 1, Balance: auditedBalance, Entries: []entry{{ID: 1}, {ID: 2}}}
		s.record(s.tx.Create(&a).Error, s.tx.Model(&a).Association("Entries").Append(&entry{ID: 3}))
		var loaded account
		s.record(s.tx.Preload("Entries").First(&loaded).Error, len(loaded.Entries))
		return nil
	}},
	{name: "ignored error of a hook", accountCount: 2, run: func(s *txScenario) error {
		s.record(s.tx.Create(&account{ID: 1, Balance: rejectedBalance}).Error)
		return s.createAccounts(s.tx, 2)
	}},
	{name: "generics", accountCount: 1, run: func(s *txScenario) error {
		s.record(gorm.G[account](s.tx).Create(s.ctx, &account{ID: 1}))
		s.record(gorm.G[account](s.tx).Where("id=?", 1).Update(s.ctx, "balance", 4))
		s.record(gorm.G[account](s.tx).Where("id=?", 1).First(s.ctx))
		return nil
	}},
	{name: "raw SQL", accountCount: 2, run: func(s *txScenario) error {
		var sum int
		s.record(s.tx.Exec("INSERT INTO "+s.table+" (id,balance) VALUES (@id,@id)", sql.Named("id", 1)).RowsAffected)
		s.record(s.tx.Exec("-- comment\nINSERT INTO " + s.table + " (id,balance) SELECT 2,2 FROM " + s.table + " WHERE 'a;'<>'b'").RowsAffected)
		s.record(s.tx.Raw("SELECT sum(balance) FROM "+s.table).Scan(&sum).Error, sum)
		return nil
	}},
	{name: "error after a write", run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1), s.createAccounts(s.tx, 2))
		return errDeclined
	}},
	{name: "panic after a write", run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1))
		panic("boom")
	}},
	{name: "returned SQL error", run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1))
		return s.createAccounts(s.tx, 1)
	}},
	{name: "ignored SQL error", accountCount: dependsOnDatabase, run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1), s.createAccounts(s.tx, 1), s.createAccounts(s.tx, 2))
		return nil
	}},
	{name: "unsupported argument", accountCount: 1, run: func(s *txScenario) error {
		s.record(s.tx.Exec("UPDATE "+s.table+" SET balance=?", make(chan int)).Error)
		return s.createAccounts(s.tx, 1)
	}},
	{name: "nested transactions", accountCount: 2, run: func(s *txScenario) error {
		return s.tx.Transaction(func(tx *gorm.DB) error {
			s.record(s.createAccounts(tx, 1))
			s.record(tx.Transaction(func(tx *gorm.DB) error { return errors.Join(s.createAccounts(tx, 2), errDeclined) }))
			s.record(tx.Transaction(func(tx *gorm.DB) error { return s.createAccounts(tx, 1) }))
			return s.createAccounts(tx, 3)
		})
	}},
	{name: "named savepoint", accountCount: 1, run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1), s.tx.SavePoint("named").Error, s.createAccounts(s.tx, 2))
		return s.tx.RollbackTo("named").Error
	}},
	{name: "Begin and DB", accountCount: 1, run: func(s *txScenario) error {
		pool, err := s.tx.DB()
		s.record(pool != nil, err, s.tx.Begin().Error)
		return s.createAccounts(s.tx, 1)
	}},
	{name: "statement under a done context", accountCount: 1, run: func(s *txScenario) error {
		ctx, cancel := context.WithCancel(s.ctx)
		cancel()
		cancelled := s.tx.WithContext(ctx)
		s.record(s.createAccounts(cancelled, 2), cancelled.Exec("DELETE FROM "+s.table).Error, cancelled.First(&account{}).Error)
		return s.createAccounts(s.tx, 1)
	}},
	{name: "Row and Rows", accountCount: 2, run: func(s *txScenario) error {
		var balance int
		s.record(s.createAccounts(s.tx, 1, 2), s.tx.Model(&account{}).Select("balance").Where("id=2").Row().Scan(&balance), balance)
		s.record(s.tx.Model(&account{}).Select("balance").Where("id=9").Row().Scan(&balance))
		rows, err := s.tx.Model(&account{}).Order("id").Rows()
		if err != nil {
			return err
		}
		defer rows.Close()
		for rows.Next() {
			var a account
			s.record(s.tx.ScanRows(rows, &a), a)
		}
		return rows.Err()
	}},
	{name: "Row after a failure in a nested transaction", accountCount: 2, run: func(s *txScenario) error {
		query := "SELECT count(*) FROM " + s.table
		s.record(s.createAccounts(s.tx, 1), s.tx.Raw(query).Scan(new(int)).Error) // GORM's statement cache now has the query.
		s.record(s.tx.Transaction(func(tx *gorm.DB) error {
			err := s.createAccounts(tx, 1)
			s.record(tx.Raw(query).Row().Scan(new(int)))
			return err
		}))
		return s.createAccounts(s.tx, 2)
	}},
	{name: "Rows left open", accountCount: 2, run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1, 2))
		rows, err := s.tx.Model(&account{}).Rows() //nolint:rowserrcheck,sqlclosecheck // That is the feature.
		s.record(err == nil && rows.Next())
		return err
	}},
	{name: "Row left unscanned", accountCount: 2, run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1, 2))
		return s.tx.Model(&account{}).Row().Err()
	}},
	{name: "write while Rows are open", accountCount: 2, backends: []string{"postgres", "sqlite"}, run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1, 2))
		rows, err := s.tx.Model(&account{}).Rows()
		if err != nil {
			return err
		}
		defer rows.Close()
		s.record(rows.Next(), s.tx.Exec("UPDATE "+s.table+" SET balance=0").Error)
		return rows.Err()
	}},
	{name: "ROW_COUNT", accountCount: 2, backends: testdb.MySQLs, run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1, 2))
		for _, prefix := range []string{"", "/* comment */ ", "/*! */ "} {
			var rowCount int
			s.record(s.tx.Exec(prefix+"UPDATE "+s.table+" SET balance=balance+1").Error, s.tx.Raw("SELECT ROW_COUNT()").Scan(&rowCount).Error)
			s.record(rowCount)
		}
		return nil
	}},
	{name: "LAST_INSERT_ID and variables", accountCount: 1, backends: testdb.MySQLs, run: func(s *txScenario) error {
		var id int
		s.record(s.tx.Exec("DO LAST_INSERT_ID(42)").Error, s.tx.Raw("SELECT LAST_INSERT_ID()").Scan(&id).Error, id)
		return s.createAccounts(s.tx, 1)
	}},
	{name: "SET LOCAL search_path", accountCount: 1, backends: []string{"postgres"}, run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1))
		return s.tx.Exec("SET LOCAL search_path=pg_catalog").Error
	}},
	{name: "prepared session", accountCount: 2, needsSQLTx: true, failsWithSharding: true, run: func(s *txScenario) error {
		prepared := s.tx.Session(&gorm.Session{PrepareStmt: true})
		s.record(s.createAccounts(prepared, 1))
		s.record(prepared.Take(&account{}, 9).Error)
		return s.createAccounts(prepared, 2)
	}},
	{name: "SQLTx", accountCount: 2, needsSQLTx: true, run: func(s *txScenario) error {
		s.record(s.createAccounts(s.tx, 1))
		sqlTx, err := idempotency.SQLTx(s.tx)
		if err != nil {
			return err
		}
		_, err = sqlTx.ExecContext(s.ctx, "INSERT INTO "+s.table+" (id,balance) VALUES (2,0)")
		return err
	}},
}
