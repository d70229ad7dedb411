package web

import (
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

// obey does what the request's Do header says, after the Settle that it asks for.
// Without that header it answers 201 with the request's body.
func obey(c call) (answer, error) {
	if d, ok := map[string]idemhttp.Disposition{"store": idemhttp.Store, "free": idemhttp.Free, "abandon": idemhttp.Abandon}[c.header("Settle")]; ok {
		c.settle(d)
	}
	action, argument, _ := strings.Cut(c.header("Do"), " ")
	status, _ := strconv.Atoi(argument)
	switch action {
	case "answer":
		return answer{status: status}, nil
	case "defer":
		return answer{status: status, header: http.Header{"Retry-After": {"1"}}}, nil
	case "reject":
		return answer{}, statusError(status)
	case "fail":
		return answer{}, errors.New("the provider hung up")
	case "panic":
		panic("in the handler")
	case "hang":
		<-c.ctx.Done()
		return answer{}, c.ctx.Err()
	case "give-up":
		<-c.ctx.Done()
		return answer{}, nil
	}
	return answer{status: http.StatusCreated, body: c.id + c.body}, nil
}

func TestAReplayRepeatsTheHandlersResponse(t *testing.T) {
	eachStack(t, func(r *rig) {
		r.start(idemhttp.Options{}, func(c call) (answer, error) {
			assert.Equal(r, r.inTx, c.tx != nil)
			return answer{status: 201, body: c.id + c.body, header: http.Header{
				"Content-Type": {"text/x-receipt"}, "Link": {"a", "b"}, "Set-Cookie": {"session=1"},
			}}, nil
		})
		const asJSON = "Content-Type: application/json"
		first := r.send("POST /pay/7?a=1&b=2", `{"a":1,"b":2}`, asJSON, "Id: 1")
		retry := r.send("POST /pay/7?b=2&a=1", `{"b":2,"a":1}`, asJSON, "Id: 2")
		r.replays(first, retry)
		assert.Equal(r, `7{"a":1,"b":2}`, first.body)
		for _, got := range []response{first, retry} {
			assert.Equal(r, []string{"a", "b"}, got.header["Link"])
			assert.Equal(r, []string{"text/x-receipt"}, got.header["Content-Type"])
		}
		assert.Equal(r, []string{"1", "session=1"}, []string{first.header.Get("Id"), first.header.Get("Set-Cookie")})
		assert.Equal(r, []string{"2", ""}, []string{retry.header.Get("Id"), retry.header.Get("Set-Cookie")})
		assert.EqualValues(r, 1, r.runs.Load())
		r.committed(1)
	})
}

func TestRefusalsRunNoHandler(t *testing.T) {
	eachStack(t, func(r *rig) {
		r.start(idemhttp.Options{Required: true, MaxBody: 8}, obey)
		r.post()
		r.refuses(r.send("POST /pay/8", ""), idemhttp.TypeMismatch)
		r.refuses(r.send("POST /pay/7", "other"), idemhttp.TypeMismatch)
		r.refuses(r.send("POST /pay/7", "too large"), idemhttp.TypeTooLarge)
		r.refuses(r.post("Idempotency-Key"), idemhttp.TypeMissingKey)
		r.refuses(r.post("Idempotency-Key: a, b"), idemhttp.TypeInvalidKey)
		r.refuses(r.post("Content-Type: application/grpc-web"), idemhttp.TypeUnsupportedProtocol)
		r.refuses(r.post("User"), idemhttp.TypeNoScope)
		assert.EqualValues(r, 1, r.runs.Load())
		assert.False(r, r.post("User: bob").replayed())
	})
}

func TestWhatEachEndingLeaves(t *testing.T) {
	eachStack(t, func(r *rig) {
		r.start(idemhttp.Options{}, obey)
		var commits int64
		attempt := func(do, settle string, status int) (first, retry response) {
			key := "Idempotency-Key: " + do + settle
			first, retry = r.post(key, "Do: "+do, "Settle: "+settle), r.post(key)
			assert.Equal(r, status, first.status, do)
			if retry.status < 400 {
				commits++
			}
			return first, retry
		}
		for do, status := range map[string]int{"answer 0": 200, "answer 204": 204, "answer 400": 400} {
			r.replays(attempt(do, "", status))
		}
		r.replays(attempt("answer 500", "store", 500))
		for _, c := range []struct {
			do, settle string
			status     int
		}{{"answer 415", "", 415}, {"reject 429", "", 429}, {"defer 503", "", 503}, {"fail", "free", 500}} {
			_, retry := attempt(c.do, c.settle, c.status)
			assert.Equal(r, []any{201, false}, []any{retry.status, retry.replayed()}, c.do)
		}
		for do, status := range map[string]int{"fail": 500, "answer 503": 503, "reject 502": 502} {
			_, retry := attempt(do, "", status)
			r.unknownOutcome(retry)
		}
		_, retry := attempt("answer 201", "abandon", 201)
		r.unknownOutcome(retry)
		r.committed(commits)
	})
}

func TestAValidationErrorNeverAbandonsTheKey(t *testing.T) {
	for _, layers := range [][]layer{{once}, {once, once}} {
		eachStack(t, func(r *rig) {
			r.start(idemhttp.Options{}, obey, layers...)
			first, retry := r.post("Do: reject 400"), r.post("Do: reject 400")
			assert.Equal(r, 400, first.status)
			assert.Contains(r, first.body, "Bad Request")
			assert.Equal(r, []any{400, first.body, first.header.Get("Content-Type")}, []any{retry.status, retry.body, retry.header.Get("Content-Type")})
			assert.True(r, retry.replayed() || r.inTx, "only a rollback may let it run again")
			r.committed(0)
		})
	}
}

func TestAPanicLeavesTheOutcomeUnknown(t *testing.T) {
	for _, layers := range [][]layer{{recovery, once}, {once, recovery}} {
		eachStack(t, func(r *rig) {
			r.start(idemhttp.Options{}, obey, layers...)
			assert.Equal(r, 500, r.post("Do: panic").status)
			r.committed(0)
			r.unknownOutcome(r.post())
		})
	}
}

func TestATimeoutInsideLeavesTheOutcomeUnknown(t *testing.T) {
	t.Parallel()
	eachStack(t, func(r *rig) {
		r.start(idemhttp.Options{}, obey, once, timeLimit)
		assert.Equal(r, 503, r.post("Do: hang").status)
		r.committed(0)
		r.unknownOutcome(r.post())
	})
}

func TestATimeoutOutsideLetsTheHandlerFinish(t *testing.T) {
	t.Parallel()
	eachStack(t, func(r *rig) {
		r.start(idemhttp.Options{}, func(c call) (answer, error) {
			time.Sleep(limit + 100*time.Millisecond)
			if c.ctx.Err() != nil {
				return answer{}, c.ctx.Err()
			}
			if c.id == "declined" && !r.inTx {
				return answer{}, statusError(http.StatusPaymentRequired)
			}
			return answer{status: 201}, nil
		}, timeLimit, once)
		for id, want := range map[string]int{"paid": 201, "declined": 402} {
			if id == "declined" && (r.inTx || !strings.Contains(r.Name(), "fiber")) {
				continue // Only Fiber renders an error differently after a timeout.
			}
			post := func() response { return r.send("POST /pay/"+id, "", "Idempotency-Key: "+id) }
			got := post()
			for !got.replayed() && (got.status == 503 || got.status == want) {
				got = post()
			}
			assert.Equal(r, want, got.status)
		}
		r.committed(1)
	})
}

func TestTimeoutEndsAHandlerThatHangs(t *testing.T) {
	t.Parallel()
	eachStack(t, func(r *rig) {
		r.start(idemhttp.Options{Timeout: 500 * time.Millisecond}, obey)
		for _, do := range []string{"hang", "give-up"} {
			assert.GreaterOrEqual(r, r.post("Idempotency-Key: "+do, "Do: "+do).status, 400)
			r.unknownOutcome(r.post("Idempotency-Key: " + do))
		}
		r.committed(2)
	})
}

func TestDeriveKeyAndAttemptWorkOnTheFrameworksContext(t *testing.T) {
	eachStack(t, func(r *rig) {
		r.start(idemhttp.Options{Rerun: true}, func(c call) (answer, error) {
			return answer{status: 502, body: fmt.Sprint(c.derivedKey, " ", c.attempt)}, nil
		})
		first, rerun := strings.Fields(r.post().body), strings.Fields(r.post().body)
		assert.Len(r, first[0], 32)
		assert.Equal(r, []string{first[0], "1"}, first)
		assert.Equal(r, []string{first[0], map[bool]string{false: "2", true: "1"}[r.inTx]}, rerun)

		seen := map[string]bool{}
		for _, got := range []response{r.post("Idempotency-Key"), r.post("Idempotency-Key"), r.send("PUT /pay/7", ""), r.send("PUT /pay/7", "")} {
			assert.Regexp(r, "^[0-9a-f]{32} ", got.body)
			seen[got.body] = true
		}
		assert.Len(r, seen, 4)
	})
}

func TestARequestWithNoKeyIsServedAsUsual(t *testing.T) {
	eachStack(t, func(r *rig) {
		r.start(idemhttp.Options{}, obey)
		for range 2 {
			assert.Equal(r, "7body", r.send("POST /pay/7", "body", "Idempotency-Key", "User").body)
			assert.Equal(r, 400, r.post("Idempotency-Key", "Do: reject 400").status)
			assert.Equal(r, 500, r.send("PUT /pay/7", "", "Do: fail").status)
		}
		assert.EqualValues(r, 6, r.runs.Load())
		r.committed(2)
	})
}

func TestStreamedOrOversizedResponse(t *testing.T) {
	eachStack(t, func(r *rig) {
		body := map[string]string{"stream": "one two", "large": strings.Repeat("x", 2*maxResult)}
		r.start(idemhttp.Options{}, func(c call) (answer, error) {
			return answer{status: 200, body: body[c.id], stream: c.id == "stream", header: http.Header{"Location": {"/1"}}}, nil
		})
		for id, want := range body {
			post := func() response { return r.send("POST /pay/"+id, "", "Idempotency-Key: "+id, "Id: 1") }
			if first := post(); !r.inTx {
				assert.Equal(r, want, first.body)
				if id == "stream" && !strings.Contains(r.Name(), "fiber") { // Fiber reads a stream after the middleware returns.
					r.replays(first, post())
				} else {
					r.refuses(post(), idemhttp.TypeNoResult)
				}
			} else if !strings.Contains(r.Name(), "echo") || id != "stream" || first.status != 0 {
				r.refuses(first, idemhttp.TypeNotStorable)
				assert.Equal(r, []string{"", "1"}, []string{first.header.Get("Location"), first.header.Get("Id")})
			} // echo panics when a flush is refused, which rolls back too.
		}
		r.committed(0)
	})
}

func TestStreamedFailure_StatusDecidesDisposition(t *testing.T) {
	eachStackInMode(t, false, func(r *rig) {
		r.start(idemhttp.Options{}, func(c call) (answer, error) {
			return answer{status: must(strconv.Atoi(c.header("Status"))), body: "chunk", stream: true}, nil
		})
		assert.Equal(r, 429, r.post("Status: 429").status)
		assert.Equal(r, 503, r.post("Status: 503").status)
		r.refuses(r.post("Status: 201"), idemhttp.TypeAbandoned)
	})
}

func TestOptionsKey_ReadsKeyFromBody(t *testing.T) {
	eachStack(t, func(r *rig) {
		r.start(idemhttp.Options{Key: parseEventID}, obey)
		post := func(body string) response { return r.send("POST /pay/7", body, "Idempotency-Key") }
		r.replays(post(`{"id":"a"}`), post(`{"id":"a"}`))
		assert.Equal(r, []string{"7{}", "7{}"}, []string{post(`{}`).body, post(`{}`).body})
		assert.EqualValues(r, 3, r.runs.Load())
		r.committed(3)
	})
}

func TestDuplicatesWaitForTheFirstResponse(t *testing.T) {
	for _, layers := range [][]layer{{once}, {once, once}} {
		eachStack(t, func(r *rig) {
			r.start(idemhttp.Options{Wait: time.Minute}, func(c call) (answer, error) {
				time.Sleep(50 * time.Millisecond)
				return obey(c)
			}, layers...)
			var wg sync.WaitGroup
			for range 8 {
				wg.Go(func() { assert.Equal(r, "7body", r.send("POST /pay/7", "body").body) })
			}
			wg.Wait()
			assert.EqualValues(r, 1, r.runs.Load())
			assert.Equal(r, 201, r.post("Idempotency-Key").status)
			r.committed(2)
		})
	}
}

// Every stack serves the same table, as in a service that is moving between frameworks.
func TestInstancesShareTheirKeysOnEachBackend(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.Main, func(t *testing.T, p testdb.Place) {
		for mode, inTx := range []bool{false, p.Backend != "redis"} {
			var runs, replays atomic.Int32
			var urls []string
			for _, s := range stacks {
				store, _ := p.Store(t, idempotency.Options{})
				urls = append(urls, s(t, app{
					store: store, options: &idemhttp.Options{Transaction: inTx, Wait: time.Minute}, layers: []layer{once},
					handler: func(call) (answer, error) { return answer{status: 201, body: fmt.Sprint("run ", runs.Add(1))}, nil },
				}))
			}
			var wg sync.WaitGroup
			for i := range 3 * len(urls) {
				wg.Go(func() {
					got := send(t, urls[i%len(urls)], "POST /pay/7?a=%31", "body", fmt.Sprint("Idempotency-Key: ", mode))
					if assert.Equal(t, "run 1", got.body); got.replayed() {
						replays.Add(1)
					}
				})
			}
			wg.Wait()
			require.EqualValues(t, 3*len(urls)-1, replays.Load())
		}
	})
}
