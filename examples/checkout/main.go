// Checkout is the service to copy for a payment through an outside provider. It writes an
// order and charges the card. If the charge is pending, it waits for the provider's signed
// webhook, and cancels the order after a timeout. Once an order is committed as paid, it
// publishes an event and sends a receipt. After a crash it finishes by itself. The parts to
// copy are service.go, handlers.go, client.go, and serve below.
//
//	go run -C examples/checkout .
//
// That command starts a fake provider on loopback and the service on SQLite. It kills the
// service in the middle of a payment, starts it again, and shows one order and one charge.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
)

func main() {
	path := flag.String("db", "checkout.db", "SQLite file, with -provider")
	providerURL := flag.String("provider", "", "run only the service, against the provider at this URL")
	confirmTimeout := flag.Duration("confirm-timeout", 72*time.Hour, "how long a payment may be pending, with -provider")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	if *providerURL == "" {
		err = runDemo(ctx, os.Stdout)
	} else {
		err = serve(ctx, *path, *providerURL, *confirmTimeout)
	}
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// openDatabase logs to standard error. GORM's default logger writes to standard output, where
// a warning about a slow statement would be taken for the service's URL.
func openDatabase(path string) (*gorm.DB, error) {
	return gorm.Open(sqlite.Open(path), &gorm.Config{Logger: logger.NewSlogLogger(slog.Default(), logger.Config{LogLevel: logger.Warn})})
}

// serve runs the service until ctx ends. It prints its URL once it is listening.
func serve(ctx context.Context, path, providerURL string, confirmTimeout time.Duration) error {
	db, err := openDatabase(path)
	if err != nil {
		return err
	}
	if err := db.AutoMigrate(&Order{}); err != nil {
		return err
	}
	// A flow is recovered once its lease has expired. This short lease keeps the demonstration quick.
	store, err := idempotency.Open(ctx, db, &idempotency.Options{TTL: 7 * 24 * time.Hour, Lease: 2 * time.Second})
	if err != nil {
		return err
	}
	s := newService(store, newProviderClient(providerURL), confirmTimeout)

	mux := http.NewServeMux()
	mux.HandleFunc("POST /checkout", s.handleCheckout)
	mux.HandleFunc("POST /webhook", s.handleWebhook)
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Printf("http://%s\n", listener.Addr())

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return store.Recover(ctx, s.checkout, s.orderPaid) }) // Every instance may run this.
	group.Go(func() error {
		if err := server.Serve(listener); ctx.Err() == nil {
			return err
		}
		return nil
	})
	<-ctx.Done()

	// Let the requests in flight finish, and then the store's background writes.
	grace, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	return errors.Join(server.Shutdown(grace), group.Wait(), store.Drain(grace))
}
