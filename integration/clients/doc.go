// Package clients tests the retrying clients end to end, and the recipes of
// docs/calling-services.md and docs/gateways.md.
package clients
