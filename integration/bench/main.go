// Bench measures the store, mostly beside a baseline in the same run, and prints the
// tables of docs/performance.md. Run it with make bench, which starts the servers.
package main

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime/pprof"
	"time"

	"github.com/idempotency/idempotency/integration/internal/testdb"
)

var (
	only       = flag.String("run", "^(calls|latency|inputs|features|frameworks|peers|flows|purge)/", "regular expression for table/row/backend")
	docPath    = flag.String("doc", "", "Markdown file in which to replace the tables that were measured")
	roundTime  = flag.Duration("round", 700*time.Millisecond, "length of one round")
	rounds     = flag.Int("rounds", 5, "how often each side is measured, after a warm-up")
	largeTable = flag.Int("keys", 1_000_000, "number of keys in a large table")
	outageTime = flag.Duration("outage", time.Minute, "how long the database is down")
	cpuProfile = flag.String("cpuprofile", "", "file for a CPU profile")
)

func main() {
	flag.Parse()
	if *cpuProfile != "" {
		check(pprof.StartCPUProfile(must(os.Create(*cpuProfile))))
		defer pprof.StopCPUProfile()
	}
	filter := regexp.MustCompile(*only)
	for _, t := range tables() {
		lines := t.run(filter)
		if len(lines) == 0 {
			continue
		}
		text := markdown(lines)
		fmt.Printf("## %s\n\n%s\n", t.name, text)
		if *docPath != "" {
			check(replaceTable(*docPath, t.name, text))
		}
	}
}

// run takes the measurements that filter selects, on the servers that are there.
func (t table) run(filter *regexp.Regexp) (lines []line) {
	for _, m := range t.measurements {
		cells := map[string][]string{}
		for _, backend := range m.on {
			name := t.name + "/" + m.rows[0] + "/" + backend
			if filter.MatchString(name) && (backend == "sqlite" || testdb.URL(backend) != "") {
				cells[backend] = m.take(backend)
				fmt.Fprintln(os.Stderr, name, cells[backend])
			}
		}
		if len(cells) == 0 {
			continue
		}
		for i, label := range m.rows {
			l := line{label: label, cells: map[string]string{}}
			for backend, column := range cells {
				l.cells[backend] = column[i]
			}
			lines = append(lines, l)
		}
	}
	return lines
}

func (m measurement) take(backend string) []string {
	r := newRig(backend, m.proxied)
	defer r.cleanUp()
	return m.measure(r)
}
