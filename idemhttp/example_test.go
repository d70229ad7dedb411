package idemhttp_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/repository/memrepo"
)

type userKey struct{}

// auth stands for the application's authentication and authorisation.
func auth(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), userKey{}, "ann")))
	})
}

// printPost sends a request with the key, and prints the response.
func printPost(h http.Handler, key string) {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/payments", nil)
	r.Header.Set("Idempotency-Key", key)
	h.ServeHTTP(w, r)
	fmt.Println(w.Code, strings.TrimSpace(w.Body.String()), w.Header()["Idempotent-Replayed"])
}

func ExampleNew() {
	store, _ := idempotency.New(memrepo.New(nil), nil)
	charges := 0
	payments := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		charges++
		fmt.Fprint(w, "charge ", charges)
	})
	mux := http.NewServeMux()

	user := func(r *http.Request) (string, error) {
		name, _ := r.Context().Value(userKey{}).(string)
		return name, nil
	}
	once, err := idemhttp.New(store, user, nil)
	if err != nil {
		log.Fatal(err)
	}
	mux.Handle("POST /payments", auth(once(payments)))

	printPost(mux, "order-42")
	printPost(mux, "order-42")
	// Output:
	// 200 charge 1 []
	// 200 charge 1 [true]
}

func ExampleSettle() {
	store, _ := idempotency.New(memrepo.New(nil), nil)
	once, _ := idemhttp.New(store, idemhttp.SingleTenant, nil)
	lookUpRate := func(context.Context) error { return errors.New("no rate yet") }
	handler := once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := lookUpRate(r.Context()); err != nil {
			idemhttp.Settle(r, idemhttp.Free) // Nothing has been charged yet.
			http.Error(w, "try again", http.StatusBadGateway)
			return
		}
		fmt.Fprint(w, "charged")
	}))

	printPost(handler, "order-42")
	lookUpRate = func(context.Context) error { return nil }
	printPost(handler, "order-42")
	// Output:
	// 502 try again []
	// 200 charged []
}

func ExampleError() {
	store, _ := idempotency.New(memrepo.New(nil), nil)
	errDeclined := errors.New("the card was declined")
	chargeCard := func(context.Context) (string, error) { return "", idempotency.Final(errDeclined) }
	const user, cents = "ann", 500
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		key, err := idemhttp.Key(r)
		if err != nil {
			idemhttp.Error(w, r, err)
			return
		}
		receipt, err := idempotency.Do(context.WithoutCancel(r.Context()), store.Scope(user).Scope("pay"),
			idempotency.Request{Key: key, Payload: cents}, chargeCard)
		switch {
		case errors.Is(err, errDeclined):
			http.Error(w, "declined", http.StatusPaymentRequired)
		case err != nil:
			idemhttp.Error(w, r, err)
		default:
			fmt.Fprint(w, receipt.Value)
		}
	})

	printPost(handler, "order-42")
	printPost(handler, "order-42")
	printPost(handler, "")
	// Output:
	// 402 declined []
	// 402 declined []
	// 400 {"type":"urn:idempotency:invalid-key","status":400,"title":"The idempotency key is invalid","detail":"Idempotency-Key: the key is empty"} []
}
