// Package integration tests the module on real servers. It is a module of its own,
// so that its tools stay out of users' builds. Run it with make test.
package integration
