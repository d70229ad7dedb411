// Inbox is a queue consumer that applies each message once, or else dead-letters it. It runs
// on an embedded NATS JetStream broker and SQLite. The parts to copy are consumer.go and retries.go.
//
//	go run -C examples/inbox .
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
)

func main() {
	if err := runDemo(context.Background()); err != nil {
		log.Fatal(err)
	}
}

// openDatabase opens a database in which Ann has an account.
func openDatabase(ctx context.Context, dir string) (*gorm.DB, *idempotency.Store, error) {
	db, err := gorm.Open(sqlite.Open(filepath.Join(dir, "bank.db")))
	if err != nil {
		return nil, nil, err
	}
	if err := errors.Join(db.AutoMigrate(&Account{}), db.FirstOrCreate(&Account{Name: "ann"}).Error); err != nil {
		return nil, nil, err
	}
	// The TTL exceeds retention, so a key outlives its message.
	store, err := idempotency.Open(ctx, db, &idempotency.Options{TTL: 2 * retention})
	return db, store, err
}

func runDemo(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	dir, err := os.MkdirTemp("", "inbox")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	db, store, err := openDatabase(ctx, dir)
	if err != nil {
		return err
	}
	broker, err := startBroker(dir)
	if err != nil {
		return err
	}
	defer broker.Shutdown()
	conn, err := nats.Connect(broker.ClientURL())
	if err != nil {
		return err
	}
	defer conn.Close()
	b, err := connect(ctx, conn, 30*time.Second)
	if err != nil {
		return err
	}

	err = b.publish(ctx,
		`{"id":"m1","account":"ann","cents":100}`,
		`{"id":"m1","account":"ann","cents":100}`, // The publisher sent this one twice.
		`{"id":"m2","account":"ann","cents":20}`,
		`{"id":"m2","account":"ann","cents":99}`, // This one reuses an ID.
		`{"id":"m3","account":"ann","cents":-1}`, // This one is refused for good.
		`{"id":"m4","account":"bob","cents":5}`,  // This one always fails.
	)
	if err != nil {
		return err
	}
	c := consumer{store: store.Scope("deposits"), js: b.js, retryCounts: b.retryCounts, initialBackoff: 10 * time.Millisecond}
	consuming, stop := context.WithCancel(ctx)
	var group errgroup.Group
	group.Go(func() error { return consume(consuming, b.queue, c.handle) })
	err = b.waitUntilEmpty(ctx)
	stop()
	if err := errors.Join(err, group.Wait(), store.Drain(ctx)); err != nil {
		return err
	}
	return printReport(ctx, db, b)
}

func printReport(ctx context.Context, db *gorm.DB, b bank) error {
	var ann Account
	if err := db.Take(&ann).Error; err != nil {
		return err
	}
	fmt.Println("balance:", ann.Cents)
	letters, err := b.listDeadLetters(ctx)
	for _, letter := range letters {
		fmt.Println("dead letter:", letter)
	}
	return err
}
