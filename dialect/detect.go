package dialect

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Settings maps the names of a server's settings to their values.
type Settings map[string]string

// SettingsQuery runs a statement, and maps the first column of each row to the second, if it has one.
type SettingsQuery func(sql string) (Settings, error)

// engine is a server that shares its protocol and its GORM dialector with a database.
type engine struct {
	// database is the name of that dialector.
	database string
	// matches reports whether the server with these settings is this engine.
	matches func(Settings) bool
	// adapt changes the database's dialect into the engine's. countsRows is false at that point.
	adapt func(*Dialect)
	// configure, if it is set, adapts the engine's dialect to one server, or rejects the server.
	configure func(*Dialect, Settings, SettingsQuery) error
}

// The file of each database or engine registers it here.
var (
	databases = map[string]func() *Dialect{}
	engines   = map[string]engine{}
)

// For returns a new dialect for the name of a GORM dialector or of an engine, with the default
// settings. Use Detect for a dialect whose statements are sent to a server.
func For(name string) (*Dialect, error) {
	if newDialect, ok := databases[name]; ok {
		return newDialect(), nil
	}
	if e, ok := engines[name]; ok {
		d := databases[e.database]()
		e.apply(d)
		return d, nil
	}
	names := slices.AppendSeq(slices.Collect(maps.Keys(databases)), maps.Keys(engines))
	slices.Sort(names)
	return nil, fmt.Errorf("unsupported database %q: use one of %s", name, strings.Join(names, ", "))
}

// Detect identifies the server behind the GORM dialector called name, and returns its dialect.
// On a server that it cannot identify, no row count proves a write, so every write is read back.
func Detect(name string, query SettingsQuery) (*Dialect, error) {
	d, err := For(name)
	if err != nil {
		return nil, err
	}
	settings, err := query(d.settingsQuery)
	if err != nil {
		return nil, err
	}
	if d.configure != nil {
		if err := d.configure(d, settings); err != nil {
			return nil, err
		}
	}
	for _, engineName := range slices.Sorted(maps.Keys(engines)) {
		e := engines[engineName]
		if e.database != name || !e.matches(settings) {
			continue
		}
		e.apply(d)
		if e.configure == nil {
			return d, nil
		}
		return d, e.configure(d, settings, query)
	}
	if d.isGenuine != nil && !d.isGenuine(settings) {
		d.countsRows = false
	}
	return d, nil
}

func (e engine) apply(d *Dialect) {
	d.countsRows = false
	e.adapt(d)
}
