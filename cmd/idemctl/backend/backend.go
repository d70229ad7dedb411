// Package backend connects to any supported database by URL. It links every
// driver, so it suits tools and tests. A service opens its own database.
//
//	mysql://user:password@host:3306/database    (also mariadb://)
//	postgres://user:password@host:5432/database
//	sqlserver://user:password@host:1433?database=name
//	sqlite:path/to/file.db
//	redis://:password@host:6379/0               (also rediss://)
//	redis+cluster://host:6379?addr=other:6379   (also rediss+cluster://)
//	redis+sentinel://host:26379?addr=other:26379&master_name=name&password=secret
//	                                            (also rediss+sentinel://)
//
// A query string holds the driver's own options. A Redis URL also takes replicas=N and
// allow_loss=true, which set the fields of redisrepo.Options with those names. In a
// Sentinel URL, a password before the host is the sentinels' own.
package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"

	mysqldriver "github.com/go-sql-driver/mysql"
	"github.com/redis/go-redis/v9"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/driver/sqlite"
	"gorm.io/driver/sqlserver"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency/automigrate"
	"github.com/idempotency/idempotency/repository"
	"github.com/idempotency/idempotency/repository/redisrepo"
)

// Backend is a connection. Either DB or Redis is set.
type Backend struct {
	DB    *gorm.DB
	Redis redis.UniversalClient

	redisOptions redisrepo.Options // These come from the URL.
}

// Open connects to the database at rawURL. Its errors hold no password.
func Open(rawURL string) (*Backend, error) {
	if strings.HasPrefix(rawURL, "redis") {
		return openRedis(rawURL)
	}
	db, err := OpenSQL(rawURL, &gorm.Config{Logger: logger.Discard})
	if err != nil {
		return nil, err
	}
	return &Backend{DB: db}, nil
}

// OpenExisting is like Open, but fails if rawURL names a SQLite file that does not exist,
// which the driver would create.
func OpenExisting(rawURL string) (*Backend, error) {
	if dsn, ok := strings.CutPrefix(rawURL, "sqlite:"); ok {
		path, _, _ := strings.Cut(strings.TrimPrefix(dsn, "//"), "?")
		if u, err := url.Parse(path); err == nil && u.Scheme == "file" {
			path, _ = url.PathUnescape(cmp.Or(u.Opaque, u.EscapedPath()))
		}
		if _, err := os.Stat(path); err != nil {
			return nil, fmt.Errorf("open the SQLite database: %w", err)
		}
	}
	return Open(rawURL)
}

// OpenSQL connects to the SQL database at rawURL. Its errors hold no password.
func OpenSQL(rawURL string, config *gorm.Config) (*gorm.DB, error) {
	if path, ok := strings.CutPrefix(rawURL, "sqlite:"); ok {
		return gorm.Open(sqlite.Open(strings.TrimPrefix(path, "//")), config)
	}
	u, err := parse(rawURL)
	if err != nil {
		return nil, err
	}
	var dialector gorm.Dialector
	switch u.Scheme {
	case "mysql", "mariadb":
		c, err := mysqldriver.ParseDSN("tcp(" + u.Host + ")/" + strings.TrimPrefix(u.EscapedPath(), "/") +
			"?parseTime=true&" + strings.ReplaceAll(u.RawQuery, "/", "%2F"))
		if err != nil {
			return nil, redact(u, err)
		}
		c.User = u.User.Username()
		c.Passwd, _ = u.User.Password()
		dialector = mysql.Open(c.FormatDSN())
	case "postgres", "postgresql":
		dialector = postgres.Open(rawURL)
	case "sqlserver":
		dialector = sqlserver.Open(rawURL)
	default:
		return nil, errors.New("the URL must start with mysql://, mariadb://, postgres://, sqlserver:// or sqlite:, " +
			"or, where Redis will do, with redis://, redis+cluster:// or redis+sentinel://")
	}
	db, err := gorm.Open(dialector, config)
	return db, redact(u, err)
}

// parse refuses a URL in which part of a password could be taken for a host or a path.
func parse(rawURL string) (*url.URL, error) {
	u, err := url.Parse(rawURL)
	if err != nil || u.User == nil && strings.Contains(rawURL, "@") || strings.Contains(u.Path+u.Fragment, "@") {
		return nil, errors.New("the URL is malformed: percent-encode characters such as @, /, ?, # and % in its password and options")
	}
	return u, nil
}

func redact(u *url.URL, err error) error {
	if err == nil {
		return nil
	}
	text := strings.ReplaceAll(err.Error(), u.String(), "the URL")
	password, _ := u.User.Password()
	for _, secret := range []string{password, u.Query().Get("password")} {
		if secret != "" {
			text = strings.NewReplacer(secret, "xxxxx", url.QueryEscape(secret), "xxxxx").Replace(text)
		}
	}
	return fmt.Errorf("connect to %s: %s", u.Scheme, text)
}

// Migrate creates or repairs a table. An empty name means the default. Redis needs none.
func (b *Backend) Migrate(ctx context.Context, table string) error {
	if b.DB == nil {
		return nil
	}
	return automigrate.Run(ctx, b.DB, &automigrate.Options{Table: table})
}

// Repository returns the repository on a table or a Redis prefix. An empty name means the default.
func (b *Backend) Repository(ctx context.Context, name string) (repository.Repository, error) {
	if b.DB == nil {
		return redisrepo.New(ctx, b.Redis, b.RedisOptions(name))
	}
	return repository.New(ctx, b.DB, &repository.Options{Table: name})
}

// Close closes the connections.
func (b *Backend) Close() error {
	if b.DB == nil {
		return b.Redis.Close()
	}
	pool, err := b.DB.DB()
	if err != nil {
		return err
	}
	return pool.Close()
}
