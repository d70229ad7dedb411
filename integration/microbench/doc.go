// Package microbench holds the Benchmark functions of the main calls. Compare two commits
// by running make microbench on each, and passing both outputs to benchstat.
package microbench
