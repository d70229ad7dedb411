package integration

import (
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/repository/memrepo"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m,
		// GORM's own cache of prepared statements never stops.
		goleak.IgnoreAnyFunction("gorm.io/gorm/internal/lru.NewLRU[...].func1"),
		// toxiproxy can strand its own goroutines when a connection closes under a toxic.
		goleak.IgnoreAnyFunction("github.com/Shopify/toxiproxy/v2/toxics.(*ToxicStub).Run"),
		goleak.IgnoreAnyFunction("github.com/Shopify/toxiproxy/v2.(*ToxicLink).read"),
		goleak.IgnoreAnyFunction("github.com/Shopify/toxiproxy/v2.(*ToxicLink).write"))
}

func TestConformance(t *testing.T) {
	t.Parallel()
	for _, name := range slices.Concat(testdb.All, testdb.ConformanceOnly, testdb.Distributed) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testdb.New(t, name) // This skips the whole backend if it is not there.
			testdb.Passed(t, name)
			idemtest.Run(t, setup(name, ""))
		})
	}
	t.Run("memory", func(t *testing.T) {
		t.Parallel()
		testdb.Passed(t, "memory")
		idemtest.Run(t, func(_ *testing.T, clock func() time.Time) [2]idemtest.Instance {
			repo := memrepo.New(&memrepo.Options{Clock: clock})
			return [2]idemtest.Instance{{Repository: repo}, {Repository: repo}}
		})
	})
}

func setup(name, options string) idemtest.Setup {
	return func(t *testing.T, clock func() time.Time) (instances [2]idemtest.Instance) {
		p := testdb.New(t, name)
		if options != "" {
			p = p.With(options)
		}
		for i := range instances {
			b := p.Connect(t)
			instances[i] = idemtest.Instance{Repository: p.Repository(t, b, clock), DB: b.DB}
		}
		return instances
	}
}
