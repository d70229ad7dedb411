package proof

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

// key is the specification's state. It is written apart from the store's own rules.
type key struct {
	status           string // It is "", "reserved", "running", "abandoned" or "done".
	payload, attempt int
	value            string
}

// step is an operation. A Do is two: "begin", and then how its work ended.
type step struct {
	op      string
	payload int
	rerun   bool
	value   string
}

// apply returns what a step must answer, and the state after it.
func (k key) apply(s step) (string, key) {
	switch s.op {
	case "exists":
		return fmt.Sprint(k.status != ""), k
	case "reserve":
		if k.status == "" {
			return "true", key{status: "reserved"}
		}
		return "false", k
	case "begin":
		switch {
		case k.status == "reserved":
			return "no result", k
		case k.status != "" && k.payload != s.payload:
			return "mismatch", k
		case k.status == "" || k.status == "abandoned" && s.rerun:
			return fmt.Sprint("attempt ", k.attempt+1), key{status: "running", payload: s.payload, attempt: k.attempt + 1}
		}
		return k.status + k.value, k
	case "succeed", "final":
		return "ok", key{status: "done", payload: k.payload, value: s.value}
	case "time out", "fail", "retryable":
		if s.op == "retryable" && k.attempt == 1 {
			return "ok", key{}
		}
		k.status = "abandoned"
		return "ok", k
	case "expire":
		if k.status == "abandoned" {
			return "ok", k // A key with an unknown outcome does not expire.
		}
	}
	return "ok", key{} // The operation frees the key or lets it expire.
}

type history struct {
	mu    sync.Mutex
	ticks atomic.Int64
	byKey map[string][]porcupine.Operation
}

// call marks the start of a step, and returns the function that records its answer.
func (h *history) call(name string, s step) func(answer any) {
	began := h.ticks.Add(1)
	return func(answer any) {
		op := porcupine.Operation{Input: s, Output: fmt.Sprint(answer), Call: began, Return: h.ticks.Add(1)}
		h.mu.Lock()
		defer h.mu.Unlock()
		h.byKey[name] = append(h.byKey[name], op)
	}
}

func answer(value any, err error) any {
	for want, text := range map[error]string{
		nil: fmt.Sprint(value), idempotency.ErrNoResult: "no result", idempotency.ErrMismatch: "mismatch",
		idempotency.ErrInProgress: "running", idempotency.ErrAbandoned: "abandoned",
	} {
		if errors.Is(err, want) {
			return text
		}
	}
	return err
}

// act makes one random call, and reports whether it left the key done.
func (h *history) act(ctx context.Context, s *idempotency.Store, name string, random *rand.Rand) (done bool) {
	switch random.IntN(5) {
	case 0:
		end := h.call(name, step{op: "exists"})
		end(answer(s.Exists(ctx, name)))
		return false
	case 1:
		end := h.call(name, step{op: "reserve"})
		won, err := s.TryReserve(ctx, name)
		end(answer(won, err))
		return won
	}
	begin := step{op: "begin", payload: random.IntN(8) / 7, rerun: random.IntN(3) > 0}
	endings := []string{"succeed", "final", "retryable", "retryable", "fail", "time out"}
	ending := step{op: endings[random.IntN(len(endings))], value: fmt.Sprint(" ", random.Uint32())}
	cause := errors.New(ending.value)
	failure := map[string]error{
		"final": idempotency.Final(cause), "retryable": idempotency.Retryable(cause),
		"fail": cause, "time out": errors.Join(cause, context.DeadlineExceeded),
	}[ending.op]
	end, ran := h.call(name, begin), false
	got, err := idempotency.Do(ctx, s, idempotency.Request{Key: name, Payload: begin.payload, Rerun: begin.rerun}, func(ctx context.Context) (string, error) {
		end(fmt.Sprint("attempt ", idempotency.Attempt(ctx)))
		end, ran = h.call(name, ending), true
		return ending.value, failure
	})
	var final *idempotency.FinalError
	switch {
	case ran && (err == nil && failure == nil || errors.Is(err, cause)) && !errors.Is(err, idempotency.ErrLeaseLost):
		end("ok")
	case errors.As(err, &final):
		end("done" + final.Error())
	default:
		end(answer("done"+got.Value, err))
	}
	return ran && got.Stored
}

func TestHistoriesAreLinearizable(t *testing.T) {
	testdb.Each(t, testdb.All, func(t *testing.T, p testdb.Place) {
		clock, h, names := idemtest.NewClock(), &history{byKey: map[string][]porcupine.Operation{}}, []string{"k", "K", "k ", "é"}
		var stores [3]*idempotency.Store
		for i := range stores {
			stores[i] = testdb.Wrap(t, p.Repository(t, p.Connect(t), clock.Now), idempotency.Options{TTL: time.Hour, Lease: time.Hour, RerunWindow: idempotency.Forever})
		}
		for round := range size(10, 200) {
			var wg sync.WaitGroup
			for client := range 12 {
				s, random := stores[client%len(stores)], rand.New(rand.NewPCG(*seed, uint64(round*100+client)))
				wg.Go(func() {
					for range 15 {
						if name := names[random.IntN(len(names))]; h.act(t.Context(), s, name, random) && random.IntN(5) > 0 {
							end := h.call(name, step{op: "free"})
							end(answer("ok", s.Free(t.Context(), name)))
						}
					}
				})
			}
			wg.Wait()
			clock.Advance(2 * time.Hour)
			for _, name := range names {
				h.call(name, step{op: "expire"})("ok")
			}
		}
		specification := porcupine.Model{
			Init: func() any { return key{} },
			Step: func(state, input, output any) (bool, any) {
				want, next := state.(key).apply(input.(step))
				return want == output, next
			},
		}
		for _, name := range names {
			require.Greater(t, len(h.byKey[name]), 100)
			verdict, info := porcupine.CheckOperationsVerbose(specification, h.byKey[name], 2*time.Minute)
			if verdict != porcupine.Ok {
				assert.Fail(t, "not linearizable", "key %q: %s, at these operations:\n%s", name, verdict, stuckAt(h.byKey[name], info))
			}
		}
	})
}

// stuckAt lists the operations around the end of the longest legal order.
func stuckAt(operations []porcupine.Operation, info porcupine.LinearizationInfo) (text string) {
	longest := 0
	for _, order := range info.PartialLinearizations()[0] {
		longest = max(longest, len(order))
	}
	for _, op := range operations[max(0, longest-20):min(len(operations), longest+20)] {
		text += fmt.Sprintf("%d to %d: %v gave %q\n", op.Call, op.Return, op.Input, op.Output)
	}
	return text
}
