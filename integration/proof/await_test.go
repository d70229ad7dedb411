package proof

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

const (
	raceTimeout    = 40 * time.Millisecond
	timeoutOutcome = "timeout"
)

// awaitRace runs flows whose Await step is raced for by its deadline and by several callers.
type awaitRace struct {
	stores [2]*idempotency.Store
	flow   *idempotency.Flow[int, string]

	mu sync.Mutex
	// accepted has the outcomes for which CompleteStep or FailStep returned nil, by key.
	accepted map[int][]string
}

// newAwaitingFlow returns a flow that writes the outcome of its Await step to the ledger.
// Every fourth flow has a deadline that it never reaches.
func newAwaitingFlow(ledgerTable string) *idempotency.Flow[int, string] {
	return idempotency.NewFlow("checkout", func(ctx context.Context, n int) (string, error) {
		timeout := raceTimeout
		if n%4 == 0 {
			timeout = time.Hour
		}
		outcome, err := idempotency.Await[string](ctx, "confirm", timeout)
		if errors.Is(err, idempotency.ErrAwaitTimeout) {
			outcome = timeoutOutcome
		} else if err != nil {
			outcome = err.Error()
		}
		return idempotency.StepTx(ctx, "record", func(_ context.Context, tx *gorm.DB) (string, error) {
			return outcome, tx.Table(ledgerTable).Create(&entry{Nonce: rand.Text(), N: n, Detail: outcome}).Error
		})
	})
}

// raceForStep starts flow n. After delay, two webhooks and a cancellation race for its step,
// while a client retries the flow. Every tenth flow gets only the retries.
func (r *awaitRace) raceForStep(ctx context.Context, n int, delay time.Duration) error {
	key := strconv.Itoa(n)
	if _, err := r.flow.Start(ctx, r.stores[n%2], key, n); err != nil {
		return err
	}
	time.Sleep(delay)
	var group errgroup.Group
	group.Go(func() error {
		return retryWhileInProgress(ctx, func() error {
			_, err := r.flow.Do(ctx, r.stores[0], key, n)
			return err
		})
	})
	for i, outcome := range []string{"paid", "paid again", "cancelled"} {
		if n%10 == 1 {
			break
		}
		group.Go(func() error {
			err := retryWhileInProgress(ctx, func() error {
				if outcome == "cancelled" {
					return r.flow.FailStep(ctx, r.stores[i%2], key, "confirm", errors.New(outcome))
				}
				return r.flow.CompleteStep(ctx, r.stores[i%2], key, "confirm", outcome)
			})
			if errors.Is(err, idempotency.ErrConflict) {
				return nil
			}
			r.mu.Lock()
			defer r.mu.Unlock()
			r.accepted[n] = append(r.accepted[n], outcome)
			return err
		})
	}
	return group.Wait()
}

func retryWhileInProgress(ctx context.Context, call func() error) error {
	for {
		if err := call(); !errors.Is(err, idempotency.ErrInProgress) || ctx.Err() != nil {
			return err
		}
		time.Sleep(raceTimeout / 8)
	}
}

func TestAwait_RecordsOneOutcomeUnderRaces(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.SQL, func(t *testing.T, p testdb.Place) {
		f := newFleet(t, p)
		r := &awaitRace{flow: newAwaitingFlow(p.Name + "_ledger"), accepted: map[int][]string{}}
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(size(2, 60))*time.Minute)
		var recoverers sync.WaitGroup
		defer recoverers.Wait()
		defer cancel()
		for i := range r.stores {
			r.stores[i], _ = p.Store(t, idempotency.Options{})
			recoverers.Go(func() { assert.NoError(t, r.stores[i].Recover(ctx, r.flow)) })
		}

		var group errgroup.Group
		group.SetLimit(8)
		random, inTime := mathrand.New(mathrand.NewPCG(*seed, 0)), timeLimit()
		for ; f.keys < size(40, 5000) && inTime(); f.keys++ {
			n, delay := f.keys, time.Duration(random.Int64N(int64(2*raceTimeout)))
			group.Go(func() error { return r.raceForStep(ctx, n, delay) })
		}
		require.NoError(t, group.Wait())

		s, _, rows := f.results()
		broken, outcomeCounts := violations{}, map[string]int{}
		for n := range f.keys {
			result, err := r.flow.Get(ctx, s, strconv.Itoa(n))
			require.NoError(t, err)
			outcomeCounts[result.Value]++
			expected := []string{result.Value}
			if result.Value == timeoutOutcome {
				expected = nil
			}
			broken.check(fmt.Sprint(r.accepted[n]) == fmt.Sprint(expected), "only the recorded outcome is accepted", n, r.accepted[n], result.Value)
			broken.check(len(rows[n]) == 1 && rows[n][0].Detail == result.Value, "the flow acts once, on the recorded outcome", n, rows[n], result.Value)
		}
		t.Logf("outcomes %v", outcomeCounts)
		broken.report(t)
		require.Positive(t, outcomeCounts[timeoutOutcome])
		require.Less(t, outcomeCounts[timeoutOutcome], f.keys)
	})
}
