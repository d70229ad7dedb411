// Package proof checks the guarantees under concurrency and faults. Its tests
// restart servers, so no other package may run beside it.
package proof
