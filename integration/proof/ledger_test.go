package proof

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/proxy"
	"github.com/idempotency/idempotency/integration/internal/testdb"
)

const keysPerRound = 100

// The calls, by key number. Without transactions the first is a plain Do too.
const (
	viaDoTx = iota
	viaDo
	viaRerun
	ways
)

// Three workers all send every key, and each round has one fault in the middle of their work.
func TestALedgerUnderFaults(t *testing.T) {
	testdb.Each(t, testdb.Main, func(t *testing.T, p testdb.Place) {
		f := newFleet(t, p)
		proxies := addThreeBehind(f, proxy.Start, func(p *proxy.Proxy) string { return p.URL })
		faults := []string{"kill", "pause", proxy.Requests, proxy.Replies, "kill", "busy"}
		if len(proxies) == 0 {
			faults = []string{"kill", "pause", "busy"}
		}

		injected, rounds, inTime := map[string]int{}, size(13, 1000), timeLimit()
		for round := 0; round < rounds && inTime(); round++ {
			for _, w := range f.workers {
				f.assign(w, span(round*keysPerRound, keysPerRound))
			}
			var victim *worker
			for begun := 1 + f.random.IntN(keysPerRound/2); begun > 0 && !f.allIdle(); {
				if w := f.next(); w != nil {
					victim, begun = w, begun-1
				}
			}
			require.NotNil(t, victim, "no work ran in round %d", round)
			fault := faults[round%len(faults)]
			if rare := map[int]string{7: "readonly", 12: "restart"}[round%49]; rare != "" && f.ownsServer() {
				fault = rare
			}
			switch fault {
			case "kill":
				f.kill(victim)
			case "pause":
				f.pause(victim, lease*3/2)
			case "busy":
				victim.tell("busy")
			case proxy.Requests, proxy.Replies: // These cut before a commit and after one.
				require.NoError(t, proxies[victim].Swallow(fault))
				time.Sleep(30 * time.Millisecond)
				proxies[victim].Toxics.ResetToxics(t.Context())
			default:
				require.NoError(t, f.disturbServer(fault, 1))
			}
			injected[fault]++
			logProgress(t, round)
			f.awaitIdle()
		}
		broken, effects := f.auditLedger()
		t.Logf("faults %v; %+v", injected, effects)
		broken.report(t)
		require.Positive(t, effects.RolledBack+effects.Abandoned+effects.Reruns, "no fault hit any work")
	})
}

// sendUntilAnswered is what a worker does with a key of the ledger.
func (a *application) sendUntilAnswered(ctx context.Context, key int) {
	// Half of the callers start with a deadline that a fault outlasts.
	for patience := []time.Duration{2 * lease, time.Minute}[key%2]; ; patience += lease {
		got, err := a.send(ctx, key, patience)
		if got.Stored {
			fmt.Println("acked", key, 0, got.Value)
		}
		if got.Stored || errors.Is(err, idempotency.ErrAbandoned) || errors.Is(err, idempotency.ErrNoResult) {
			return
		}
		time.Sleep(20 * time.Millisecond)
	}
}

func (a *application) send(ctx context.Context, key int, patience time.Duration) (idempotency.Result[string], error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	r := idempotency.Request{Key: strconv.Itoa(key), Rerun: key%ways == viaRerun}
	work := func(ctx context.Context) (string, error) {
		nonce := rand.Text()
		fmt.Println("ran", key, idempotency.Attempt(ctx), nonce)
		time.Sleep(2 * time.Millisecond)
		return nonce, nil
	}
	if key%ways != viaDoTx || a.DB == nil {
		return idempotency.Do(ctx, a.store, r, work)
	}
	return idempotency.DoTx(ctx, a.store, r, func(ctx context.Context, tx *gorm.DB) (string, error) {
		nonce, _ := work(ctx)
		return nonce, tx.Table(a.table + "_ledger").Create(&entry{Nonce: nonce, N: key}).Error
	})
}

// The guarantees that the ledger's audit checks.
const (
	runsOnce       = "work does not run twice unless it allows a rerun"
	keepsAcks      = "an acknowledged result is the stored one"
	keepsResults   = "a living process loses no result"
	hasOneRow      = "DoTx leaves exactly one row"
	numbersReruns  = "each rerun has its own attempt number"
	endsWithoutAid = "a key is left abandoned only by a killed process, and never if it allows a rerun"
)

// ledgerEffects says how often the faults mattered.
type ledgerEffects struct{ Keys, RolledBack, Abandoned, Reruns, FreedUnused int }

func (f *fleet) auditLedger() (violations, ledgerEffects) {
	s, b, rows := f.results()
	broken, effects := violations{}, ledgerEffects{Keys: f.keys}
	for key := range f.keys {
		var runs []run
		attempts := map[int]bool{}
		for _, r := range f.runs[key] {
			runs, attempts[r.Attempt] = append(runs, *r), true
		}
		inTx := key%ways == viaDoTx && b.DB != nil
		plain := !inTx && key%ways != viaRerun
		record, err := s.Get(f.t.Context(), strconv.Itoa(key))
		missing := errors.Is(err, idempotency.ErrNotFound)
		if missing && plain && len(runs)+len(f.acks[key]) == 0 {
			// The server failed under its reservation, and every worker saw that as abandoned
			// before its release got through. No work began, so the key is rightly free.
			effects.FreedUnused++
			continue
		}
		require.True(f.t, err == nil || missing, "key %d: %v", key, err)
		stored, done := strings.Trim(string(record.Result), `"`), record.Status == idempotency.StatusDone
		check := func(holds bool, guarantee string) {
			broken.check(holds, guarantee, key, "runs", runs, "acknowledged", f.acks[key], "rows", rows[key], "stored", record.Status, record.Attempt, stored)
		}

		check(!slices.ContainsFunc(f.acks[key], func(acked string) bool { return acked != stored }), keepsAcks)
		check(done || plain && f.killed[key], endsWithoutAid)
		if inTx {
			check(len(rows[key]) == 1 && rows[key][0].Nonce == stored, hasOneRow)
			effects.RolledBack += len(runs) - 1
			continue
		}
		check(!plain || len(runs) <= 1, runsOnce)
		check(plain || len(attempts) == len(runs), numbersReruns)
		for _, r := range runs {
			check(!r.Drained || r.Nonce == stored || record.Attempt > r.Attempt, keepsResults)
		}
		effects.Reruns += max(0, record.Attempt-1)
		if !done {
			effects.Abandoned++
		}
	}
	return broken, effects
}
