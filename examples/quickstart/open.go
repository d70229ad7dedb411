package main

import (
	"context"
	"log/slog"
	"strings"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/examples/internal/dburl"
	"github.com/idempotency/idempotency/repository/redisrepo"
)

// openSQL keeps keys in a SQL database, and creates their table if it is missing.
func openSQL(ctx context.Context, url string, o *idempotency.Options) (*idempotency.Store, error) {
	dialector, err := dburl.Dialector(url) // A service names its one driver here.
	if err != nil {
		return nil, err
	}
	// GORM's default logger would mix its warnings into what this program prints.
	db, err := gorm.Open(dialector, &gorm.Config{Logger: logger.NewSlogLogger(slog.Default(), logger.Config{LogLevel: logger.Warn})})
	if err != nil {
		return nil, err
	}
	return idempotency.Open(ctx, db, o)
}

// openRedis keeps keys in Redis.
func openRedis(ctx context.Context, url string, o *idempotency.Options) (*idempotency.Store, error) {
	client, err := redisClient(url)
	if err != nil {
		return nil, err
	}
	// These keys do not matter, so any server will do. Without AllowLoss, New refuses a
	// server that can lose keys in a crash or a failover, which is what a service wants.
	repo, err := redisrepo.New(ctx, client, &redisrepo.Options{AllowLoss: true})
	if err != nil {
		return nil, err
	}
	return idempotency.New(repo, o)
}

// redisClient accepts the URLs that idemctl does, and ignores the options that are idemctl's own.
func redisClient(url string) (redis.UniversalClient, error) {
	u, err := dburl.Parse(url)
	if err != nil {
		return nil, err
	}
	query := u.Query()
	query.Del("allow_loss")
	query.Del("replicas")
	u.RawQuery = query.Encode()

	var cluster, sentinel bool
	u.Scheme, cluster = strings.CutSuffix(u.Scheme, "+cluster")
	u.Scheme, sentinel = strings.CutSuffix(u.Scheme, "+sentinel")
	switch {
	case cluster:
		return connect(u.String(), redis.ParseClusterURL, redis.NewClusterClient)
	case sentinel:
		return connect(u.String(), redis.ParseFailoverURL, redis.NewFailoverClient)
	}
	return connect(u.String(), redis.ParseURL, redis.NewClient)
}

func connect[O any, C redis.UniversalClient](url string, parse func(string) (O, error), newClient func(O) C) (redis.UniversalClient, error) {
	o, err := parse(url)
	if err != nil {
		return nil, err
	}
	return newClient(o), nil
}
