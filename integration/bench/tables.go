package main

import (
	"fmt"
	"slices"

	"github.com/idempotency/idempotency/integration/internal/proxy"
)

// table is one table of the report.
type table struct {
	name         string
	measurements []measurement
}

// measurement fills one or more rows of a table, a backend at a time.
type measurement struct {
	rows    []string
	on      []string
	proxied bool // The rig connects through a proxy.
	// measure returns a cell for each of the rows.
	measure func(*rig) []string
}

// pair returns the store's call and its baseline.
type pair func(*rig) (ours, baseline op)

func tables() []table {
	var (
		sqlServers = []string{"mysql", "mariadb", "postgres"}
		sql        = []string{"mysql", "mariadb", "postgres", "sqlite"}
		servers    = []string{"mysql", "mariadb", "postgres", "redis"}
		all        = []string{"mysql", "mariadb", "postgres", "sqlite", "redis"}
		postgres   = []string{"postgres"}
		redis      = []string{"redis"}

		call, write = step{name: "call"}, step{name: "write", inTx: true}
	)
	return []table{
		{"calls", slices.Concat(
			ratios("`DoTx` against GORM", sql, doTx, 1, 64),
			ratios("`Do`", all, do(text(200)), 1, 64),
			ratios("Replay", all, replay(text(200), 1000), 1, 64),
			ratios("`TryReserve`", all, reserveNew(newKey), 1, 64),
			ratios("`TryReserve` against GORM", sql, againstGORM, 64),
			ratios("`Exists`", all, exists, 64),
			ratios("`ReserveAll` of 1,000 keys against a loop", all, reserveAll, 1),
		)},
		{"latency", slices.Concat(
			latencies("`DoTx`", sql, doTx),
			latencies("`Do`", all, do(text(200))),
			latencies("Replay", all, replay(text(200), 1000)),
			latencies("`TryReserve`", all, reserveNew(newKey)),
			latencies("`DoBatchTx` of 20", sql, sideBySide(consumeWithDoBatchTx(20), consumeWithInboxTable(20))),
			latencies("`idemhttp`", all, overHTTP),
			latencies("`idemgrpc`", all, overGRPC),
			latencies("A flow of `StepTx`, `Step`, `StepTx`", postgres, flowAgainstDBOS(200, write, call, write)),
		)},
		{"inputs", slices.Concat(
			ratios("Half are duplicates", all, mixed(2000, .5), 1, 64),
			ratios("All on one key", all, mixed(1, 1), 64),
			ratios("500-character keys", all, reserveNew(func() string { return text(502) }), 64),
			ratios("`Do` with 1 MiB results", all, do(text(1<<20)), 4),
			ratios("Replay of 1 MiB results", all, replay(text(1<<20), 8), 4),
			ratios("`Do` with a result of 100 structs", all, do(newOrderItems(100)), 4),
			ratios("Replay of 100 structs", all, replay(newOrderItems(100), 100), 4),
			delayed(ratios("1 ms of network delay", servers, reserveNew(newKey), 64)),
			delayed(ratios("`DoTx` with 1 ms of network delay", sqlServers, doTx, 1)),
		)},
		{"features", slices.Concat(
			ratios("`Do` with a cipher against `Do` without", all, withCipher(200), 64),
			ratios("The same with 1 MiB results", all, withCipher(1<<20), 4),
			ratios("`idemhttp` against a hand-written handler", all, overHTTP, 64),
			ratios("`idemhttp` with 256 KiB bodies", all, withLargeBodies(overHTTP), 4),
			ratios("`idemgrpc` against a hand-written interceptor", all, overGRPC, 64),
			ratios("`idemgrpc` with 256 KiB messages", all, withLargeBodies(overGRPC), 4),
			ratios("`DoBatchTx` of 200 against `DoTx` for each", sql, sideBySide(consumeWithDoBatchTx(200), consumeWithDoTx(200)), 1),
			ratios("`DoBatchTx` of 200 against an inbox table", sql, sideBySide(consumeWithDoBatchTx(200), consumeWithInboxTable(200)), 1),
			ratios("`NewTransport` against `http.Transport`, with no store", []string{"sqlite"}, compareTransports, 1, 64),
			ratios("Start-up against `AutoMigrate`", sql, startUp, 1),
		)},
		{"frameworks", slices.Concat(
			ratios("`idemgin` against `idemhttp` around gin", all, overGin, 64),
			ratios("`idemecho` against `idemhttp` around echo", all, overEcho, 64),
			ratios("`idemfiber` against `idemhttp`", all, sideBySide(serveFiber, serveHTTP), 64),
			ratios("`idemgin` with 256 KiB bodies", redis, withLargeBodies(overGin), 4),
			ratios("`idemecho` with 256 KiB bodies", redis, withLargeBodies(overEcho), 4),
			ratios("`idemfiber` with 256 KiB bodies", redis, withLargeBodies(sideBySide(serveFiber, serveHTTP)), 4),
			ratios("`idemhttp` against Fiber's own middleware", redis, sideBySide(serveHTTP, serveFibersOwn), 64),
			ratios("`idemfiber` against Fiber's own middleware", redis, sideBySide(serveFiber, serveFibersOwn), 1, 64),
		)},
		{"peers", slices.Concat(
			ratios("A flow of three `Step` against DBOS", postgres, flowAgainstDBOS(200, call, call, call), 1, 64),
			ratios("A flow of `StepTx`, `Step`, `StepTx` against DBOS", postgres, flowAgainstDBOS(200, write, call, write), 1, 64),
			ratios("A flow of 50 `Step` with 4 KiB results against DBOS", postgres, flowAgainstDBOS(4096, slices.Repeat([]step{call}, 50)...), 4),
			ratios("`Do` against a DBOS workflow", postgres, doAgainstDBOS, 1, 64),
			ratios("`TryReserve` against a unique insert in river", postgres, againstRiver, 1, 64),
		)},
		{"flows", listFlowMeasurements()},
		{"purge", []measurement{
			{rows: []string{"Rows purged for each row inserted", "Rows purged a second"}, on: sql, measure: purgeBesideCallers},
		}},
		{"replicas", ratios("`Do` against `WAIT` after each write", []string{"sentinel"}, do(text(200)), 1, 64)},
		{"slow-disk", slices.Concat(
			ratios("`DoTx` against GORM", sql, doTx, 1, 64),
			ratios("`Do`", sql, do(text(200)), 1, 64),
			ratios("`TryReserve`", sql, reserveNew(newKey), 1, 64),
		)},
		{"large", []measurement{{rows: largeRows(), on: all, measure: smallAndLarge}}},
		{"leases", []measurement{
			{rows: []string{"Calls that kept their lease", "Most keys seen as abandoned", "Most connections"}, on: all, measure: manyLeases},
		}},
		{"outage", []measurement{{
			rows: []string{"Results written", "Most heap and stack in use", "Time to write everything afterwards"},
			on:   servers, proxied: true, measure: outage,
		}}},
		{"locked", []measurement{{rows: []string{"Slowest call on another key"}, on: sqlServers, measure: besideALockedKey}}},
	}
}

// ratios compares a pair at each number of callers.
func ratios(label string, on []string, setup pair, callers ...int) (list []measurement) {
	for _, n := range callers {
		row := fmt.Sprintf("%s, %d callers", label, n)
		if n == 1 {
			row = label + ", 1 caller"
		}
		list = append(list, measurement{rows: []string{row}, on: on, measure: func(r *rig) []string {
			ours, baseline := setup(r)
			return []string{compare(ours, baseline, n)}
		}})
	}
	return list
}

// delayed holds back each reply of the server for a millisecond.
func delayed(list []measurement) []measurement {
	for i, m := range list {
		list[i].proxied = true
		list[i].measure = func(r *rig) []string {
			check(r.proxy.Delay(proxy.Replies, 1))
			return m.measure(r)
		}
	}
	return list
}
