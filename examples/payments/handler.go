package main

import (
	"encoding/json"
	"log"
	"net/http"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
)

type handler struct{ service service }

// identifyAccount is a placeholder for authentication: it trusts the user name in the request.
func identifyAccount(r *http.Request) (string, error) {
	name, _, _ := r.BasicAuth()
	return name, nil
}

func newRouter(store *idempotency.Store, s service) (http.Handler, error) {
	// The handler's rows commit with the key and the response, or none of them does.
	once, err := idemhttp.New(store.Scope("pay"), identifyAccount, &idemhttp.Options{Required: true, Transaction: true})
	if err != nil {
		return nil, err
	}
	h, mux := handler{s}, http.NewServeMux()
	mux.Handle("POST /payments", once(http.HandlerFunc(h.createPayment)))
	mux.HandleFunc("GET /payments", h.listPayments)
	return mux, nil
}

func (h handler) createPayment(w http.ResponseWriter, r *http.Request) {
	var order struct {
		Cents int64 `json:"cents"`
	}
	if err := json.NewDecoder(r.Body).Decode(&order); err != nil || order.Cents <= 0 {
		http.Error(w, `send {"cents": a positive integer}`, http.StatusBadRequest)
		return
	}
	account, _ := identifyAccount(r)
	payment, err := h.service.createPayment(r.Context(), account, order.Cents)
	writeResponse(w, http.StatusCreated, payment, err)
}

func (h handler) listPayments(w http.ResponseWriter, r *http.Request) {
	account, _ := identifyAccount(r)
	payments, err := h.service.listPayments(r.Context(), account)
	writeResponse(w, http.StatusOK, payments, err)
}

func writeResponse[T Payment | []Payment](w http.ResponseWriter, status int, body T, err error) {
	if err != nil {
		log.Print(err) // A 500 rolls the transaction back, so the client's retry runs again.
		http.Error(w, "the database failed", http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // This fails only if the client has disconnected.
}
