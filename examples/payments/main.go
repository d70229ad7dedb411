// Payments is a small service that records each payment exactly once, however often a
// client retries and wherever the process dies. It has a handler, a service and a repository
// that finds its transaction in the context.
//
//	go run ./examples/payments [-addr 127.0.0.1:8080] [-db URL]
//
// Copy it only for work that stays inside the database, such as an entry in a ledger. It
// relies on a rollback, which cannot undo a call to a payment provider. For such a call,
// copy examples/checkout.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/examples/internal/dburl"
)

func main() {
	addr := flag.String("addr", "127.0.0.1:8080", "address to listen on")
	url := flag.String("db", "sqlite:payments.db", "database URL")
	delay := flag.Duration("delay", 0, "pause in each payment, to try retries and crashes by hand")
	flag.Parse()
	if err := run(*addr, *url, *delay); err != nil {
		log.Fatal(err)
	}
}

func run(addr, url string, delay time.Duration) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	dialector, err := dburl.Dialector(url) // Name your one driver here, such as postgres.Open(dsn).
	if err != nil {
		return err
	}
	db, err := gorm.Open(dialector)
	if err != nil {
		return err
	}
	if err := db.AutoMigrate(&Payment{}, &LedgerEntry{}); err != nil {
		return err
	}
	// The store deletes expired keys in the background.
	store, err := idempotency.Open(ctx, db, &idempotency.Options{TTL: 24 * time.Hour, BindTx: bindTx, CurrentTx: findTx})
	if err != nil {
		return err
	}
	router, err := newRouter(store, service{repository{db}, delay})
	if err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
	if err != nil {
		return err
	}
	log.Printf("listening on http://%s", listener.Addr())

	server := &http.Server{Handler: router, ReadTimeout: 10 * time.Second}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		if err := server.Serve(listener); ctx.Err() == nil {
			return err
		}
		return nil
	})
	group.Go(func() error {
		<-ctx.Done()
		// Let the payments in flight finish, and then the store's background writes.
		grace, cancel := context.WithTimeout(context.Background(), 30*time.Second)
		defer cancel()
		return errors.Join(server.Shutdown(grace), store.Drain(grace))
	})
	return group.Wait()
}
