package proof

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http/httptest"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/proxy"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

// outboxPath ends the provider URL of a worker that runs startOutbox.
const outboxPath = "/outbox"

// startOutbox starts a worker's Recover, and returns the worker's handler for a key. The handler
// writes an order and starts a flow in one transaction, which it rolls back for every fifth key.
// It never retries.
func (a *application) startOutbox(ctx context.Context, provider string) func(context.Context, int) {
	flow := idempotency.NewFlow("publish", func(ctx context.Context, n int) (string, error) {
		return idempotency.Step(ctx, "publish", func(ctx context.Context, key string) (string, error) {
			return post(ctx, fmt.Sprintf("%s?n=%d&key=%s", provider, n, key))
		})
	})
	go func() { fmt.Println("failed to recover:", a.store.Recover(ctx, flow)) }()

	createOrder := func(ctx context.Context, s *idempotency.Store, tx *gorm.DB, n int) error {
		if err := tx.Table(a.table + "_ledger").Create(&entry{Nonce: rand.Text(), N: n, Kind: "order"}).Error; err != nil {
			return err
		}
		if _, err := flow.Start(ctx, s, strconv.Itoa(n), n); err != nil {
			return err
		}
		a.reach("before-commit")
		if n%5 == 0 {
			return errors.New("the order is rejected")
		}
		return nil
	}
	return func(ctx context.Context, n int) {
		fmt.Println("sent", n)
		var err error
		if n%2 == 0 {
			err = a.DB.Transaction(func(tx *gorm.DB) error { return createOrder(ctx, a.store.WithTx(tx), tx, n) })
		} else {
			_, err = idempotency.DoTx(ctx, a.store, idempotency.Request{Key: strconv.Itoa(n)}, func(ctx context.Context, tx *gorm.DB) (int, error) {
				return n, createOrder(ctx, a.store, tx, n)
			})
		}
		if err == nil {
			fmt.Println("acked", n, 0, "committed")
			a.reach("after-commit")
		}
	}
}

func TestStart_FlowRunsExactlyForCommittedOrdersUnderFaults(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		broker := &provider{byKey: map[string]string{}, charges: map[int][]string{}}
		server := httptest.NewServer(broker)
		t.Cleanup(server.Close)
		f := newFleet(t, p)
		f.provider = server.URL + outboxPath

		faults := []flowFault{{"kill", "before-commit"}, {"kill", "after-commit"}}
		if slices.Contains(proxy.SeesCommits, p.Backend) {
			faults = append(faults, flowFault{"lost commit reply", "before-commit"}, flowFault{"kill in commit", "before-commit"})
		}
		injected := f.injectFlowFaults(faults, size(len(faults), 500), size(0, 10_000))
		f.waitForFlows()

		s, _, rows := f.results()
		broker.mu.Lock()
		defer broker.mu.Unlock()
		broken, committedCount := violations{}, 0
		for key := range f.keys {
			record, err := s.Scope("publish").Get(t.Context(), strconv.Itoa(key))
			check := func(holds bool, guarantee string) {
				broken.check(holds, guarantee, key, "rows", rows[key], "events", broker.charges[key], "stored", record.Status, err)
			}
			if len(rows[key]) == 0 {
				check(len(f.acks[key]) == 0, "an acknowledged order is committed")
				check(errors.Is(err, idempotency.ErrNotFound) && len(broker.charges[key]) == 0, "no flow runs for an order that was rolled back")
				continue
			}
			committedCount++
			check(record.Status == idempotency.StatusDone && len(broker.charges[key]) == 1, "each committed order is published once")
		}
		t.Logf("faults %v; %d of %d orders committed", injected, committedCount, f.keys)
		broken.report(t)
		require.Positive(t, committedCount)
		require.Less(t, committedCount, f.keys)
	})
}
