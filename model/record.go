// Package model defines the stored record and the rule by which one record
// replaces another. Its GORM tags are the only description of the table.
package model

import "math"

const (
	// DefaultTable is the table that is used unless another is named.
	DefaultTable = "idempotency_keys"
	// Format1 is the format of a record whose Result is a plain value.
	Format1 = 1
	// Format2 is the format of a record whose Result starts with flags. It is written
	// only for an encrypted value. Earlier releases also wrote it for an unfinished flow.
	Format2 = 2
	// Format3 is like Format2. It is written only for an unfinished flow and for the rows that
	// continue its journal, so a release that reads up to Format2 replays every finished record.
	Format3 = 3
	// Version is the newest record format that this release reads.
	Version = Format3
	// Never is the expiry of a record that is kept forever.
	Never int64 = math.MaxInt64
	// Unfinished is the expiry of an unfinished flow of format 2. Like Never it is not a time.
	Unfinished = Never - 1
	// ScopeSeparator stands between the names of nested scopes in Record.Scope.
	ScopeSeparator = "\x1f"
)

// State is how far a key's work has come. An owner only moves it forward.
type State int16

// The states, in order.
const (
	Running  State = 1 // Work has begun. The key is abandoned once the lease has lapsed.
	Done     State = 2
	Released State = 3 // The record counts as absent, but stops its owner's late writes.
)

// Outcome says what Record.Result holds.
type Outcome int16

// The outcomes.
const (
	NoOutcome  Outcome = 0 // The work is running, or the key was only reserved.
	Value      Outcome = 1
	FinalError Outcome = 2
	NotStored  Outcome = 3 // The work ran, but its result could not be kept.
)

// HasValue reports whether a record with this outcome has something to replay.
func (o Outcome) HasValue() bool { return o == Value || o == FinalError }

// Record is one key. Its times are always Unix microseconds.
//
// Identity rests on ID alone, because no collation is exact on every database:
// utf8mb4_bin and Latin1_General_100_BIN2 both ignore trailing spaces. Key and
// Scope are there for people to query.
type Record struct {
	ID          ID      `gorm:"column:key_hash;primaryKey;not null;mysql:binary(32);postgres:bytea;sqlite:blob;sqlserver:binary(32)"`
	Key         Text    `gorm:"column:idempotency_key;not null;mysql:varchar(500);mysql_collate:utf8mb4_bin;postgres:text;postgres_collate:\"C\";sqlite:text;sqlite_collate:BINARY;sqlserver:nvarchar(1000);sqlserver_collate:Latin1_General_100_BIN2"`
	Scope       Text    `gorm:"column:scope;not null;mysql:varchar(510);mysql_collate:utf8mb4_bin;postgres:text;postgres_collate:\"C\";sqlite:text;sqlite_collate:BINARY;sqlserver:nvarchar(765);sqlserver_collate:Latin1_General_100_BIN2"`
	State       State   `gorm:"column:state;not null;type:smallint"`
	Owner       Token   `gorm:"column:owner;not null;mysql:binary(16);postgres:bytea;sqlite:blob;sqlserver:binary(16)"`
	Attempt     int64   `gorm:"column:attempt;not null;type:bigint"`
	PayloadHash Bytes   `gorm:"column:payload_hash;mysql:varbinary(32);postgres:bytea;sqlite:blob;sqlserver:varbinary(32)"`
	Outcome     Outcome `gorm:"column:outcome;not null;type:smallint"`
	Result      Bytes   `gorm:"column:result;mysql:longblob;postgres:bytea;sqlite:blob;sqlserver:varbinary(max)"`
	Version     int16   `gorm:"column:format_version;not null;type:smallint"`
	CreatedAt   int64   `gorm:"column:created_at;not null;type:bigint;autoCreateTime:false"`
	LeaseUntil  int64   `gorm:"column:lease_until;not null;type:bigint"`
	ExpiresAt   int64   `gorm:"column:expires_at;not null;type:bigint;index"`

	// StampedAt is set in a record that is to be written. It is the reading of the writer's
	// clock from which Stamp computed the three times. It is not stored.
	StampedAt int64 `gorm:"-"`
	// FirstStampedAt is the StampedAt of the reservation from which this record was copied, or
	// its own. It lets a repository predict the stored CreatedAt, and is not stored either.
	FirstStampedAt int64 `gorm:"-"`
}

// TableName returns DefaultTable, whatever the naming strategy.
func (Record) TableName() string { return DefaultTable }

// Expired reports whether r's TTL has passed at the time now. A running record never
// expires, because its outcome is unknown. Earlier releases gave it an expiry all the same.
func (r *Record) Expired(now int64) bool { return r.State != Running && r.ExpiresAt < now }

// Live reports whether r holds its key at the time now.
func (r *Record) Live(now int64) bool { return r.State != Released && !r.Expired(now) }

// Lapsed reports whether r is running and its lease has expired.
func (r *Record) Lapsed(now int64) bool {
	return r.State == Running && r.LeaseUntil < now
}

// Reserves reports whether writing r acquires its key, as opposed to completing or releasing it.
func (r *Record) Reserves() bool { return r.State != Released && r.Outcome == NoOutcome }

// Replaces reports whether r is written over stored at the time now: stored has
// expired, or another owner released it, or r's owner has moved on from it.
func (r *Record) Replaces(stored *Record, now int64) bool {
	if stored.Owner == r.Owner {
		return stored.State < r.State || stored.Expired(now)
	}
	return !stored.Live(now)
}
