package model

import (
	"cmp"
	"strings"
	"sync"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"
)

type (
	// Text is a string column whose tag gives each dialect's type and collation.
	Text string
	// Bytes is a binary column whose tag gives each dialect's type.
	Bytes []byte
)

// Column is one of Record's columns in one dialect.
type Column struct {
	Name      string
	Type      string // An example is varchar(500).
	Collation string // It is empty unless the column is text.
	SQL       string // This is the type with its collation.
	NotNull   bool
}

// Columns returns Record's columns, in field order, for a GORM dialector's name.
func Columns(dialect string) []Column {
	s, err := schema.Parse(&Record{}, &sync.Map{}, schema.NamingStrategy{})
	if err != nil {
		panic(err) // Only a broken tag in Record can cause this.
	}
	columns := make([]Column, len(s.DBNames))
	for i, name := range s.DBNames {
		columns[i] = column(dialect, s.FieldsByDBName[name])
	}
	return columns
}

func column(dialect string, f *schema.Field) Column {
	tag := strings.ToUpper(dialect)
	collation := f.TagSettings[tag+"_COLLATE"] // The tag has it as SQL needs it, perhaps in quotes.
	c := Column{
		Name:      f.DBName,
		Type:      cmp.Or(f.TagSettings[tag], f.TagSettings["TYPE"]),
		Collation: strings.Trim(collation, `"`),
		NotNull:   f.NotNull,
	}
	if c.SQL = c.Type; collation != "" {
		c.SQL += " COLLATE " + collation
	}
	return c
}

// GormDBDataType gives AutoMigrate the type that the field's tag names.
func (Text) GormDBDataType(db *gorm.DB, f *schema.Field) string { return column(db.Name(), f).SQL }

// GormDBDataType gives AutoMigrate the type that the field's tag names.
func (Bytes) GormDBDataType(db *gorm.DB, f *schema.Field) string { return column(db.Name(), f).SQL }

// GormDBDataType gives AutoMigrate the type that the field's tag names.
func (ID) GormDBDataType(db *gorm.DB, f *schema.Field) string { return column(db.Name(), f).SQL }

// GormDBDataType gives AutoMigrate the type that the field's tag names.
func (Token) GormDBDataType(db *gorm.DB, f *schema.Field) string { return column(db.Name(), f).SQL }
