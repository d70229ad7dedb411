package idemotel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"

	"github.com/idempotency/idempotency"
)

const (
	defaultInterval = time.Minute
	// By default the interval after a scan is at least intervalFactor times as long as the scan.
	intervalFactor = 100
	// A collection waits scanWait for a scan that it starts, and then reports the one before.
	scanWait    = time.Second
	scanTimeout = 5 * time.Minute
)

// ObserveBacklog registers five gauges for the keys of store, whichever process wrote them,
// so they include the keys of a process that crashed:
//
//	idempotency.abandoned.keys        how many keys are abandoned
//	idempotency.abandoned.oldest_age  the age of the oldest, in seconds
//	idempotency.unfinished.flows      how many flows have not finished
//	idempotency.unfinished.oldest_age the age of the oldest, in seconds, since its last wait
//	idempotency.waiting.flows         how many of those flows are suspended in Await
//
// Counting may scan the whole store, so the counts are cached for Options.BacklogInterval. After a
// scan fails, the gauges have no values until one succeeds. Call stop before closing the database.
func ObserveBacklog(store *idempotency.Store, o *Options) (stop func() error, err error) {
	if store == nil {
		return nil, errors.New("idemotel: the store is nil")
	}
	cache := &backlogCache{store: store}
	if o != nil {
		cache.interval = o.BacklogInterval
	}
	if cache.interval < 0 {
		return nil, fmt.Errorf("idemotel: BacklogInterval is negative: %v", cache.interval)
	}
	meter := o.meter()
	newGauge := func(name, unit, description string) metric.Float64ObservableGauge {
		g, gaugeErr := meter.Float64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description))
		err = errors.Join(err, gaugeErr)
		return g
	}
	keys := newGauge("idempotency.abandoned.keys", "{key}", "Keys whose work has an unknown outcome.")
	keyAge := newGauge("idempotency.abandoned.oldest_age", "s", "The age of the oldest abandoned key.")
	flows := newGauge("idempotency.unfinished.flows", "{flow}", "Flows that have not finished.")
	flowAge := newGauge("idempotency.unfinished.oldest_age", "s", "The age of the oldest unfinished flow, since its last wait.")
	waiting := newGauge("idempotency.waiting.flows", "{flow}", "Flows that are suspended until an outcome or a deadline.")
	if err != nil {
		return nil, fmt.Errorf("idemotel: %w", err)
	}

	scanCtx, cancel := context.WithCancel(context.Background())
	registration, err := meter.RegisterCallback(func(ctx context.Context, observer metric.Observer) error {
		if b := cache.get(ctx, scanCtx); b != nil {
			observer.ObserveFloat64(keys, float64(b.Abandoned))
			observer.ObserveFloat64(keyAge, b.OldestAbandoned.Seconds())
			observer.ObserveFloat64(flows, float64(b.UnfinishedFlows))
			observer.ObserveFloat64(flowAge, b.OldestFlow.Seconds())
			observer.ObserveFloat64(waiting, float64(b.WaitingFlows))
		}
		return nil
	}, keys, keyAge, flows, flowAge, waiting)
	if err != nil {
		cancel()
		return nil, fmt.Errorf("idemotel: %w", err)
	}
	return func() error {
		defer cache.scans.Wait()
		cancel()
		return registration.Unregister()
	}, nil
}

// backlogCache holds the result of the last scan.
type backlogCache struct {
	store    *idempotency.Store
	interval time.Duration
	scans    sync.WaitGroup

	mu       sync.Mutex
	backlog  *idempotency.Backlog // It is nil unless the last scan succeeded.
	scanning bool
	nextScan time.Time
}

// get returns the latest counts. If a scan is due it starts one, which runs under scanCtx.
func (c *backlogCache) get(ctx, scanCtx context.Context) *idempotency.Backlog {
	c.mu.Lock()
	due := !c.scanning && !time.Now().Before(c.nextScan)
	c.scanning = c.scanning || due
	c.mu.Unlock()
	if due {
		ctx, finished := context.WithTimeout(ctx, scanWait)
		c.scans.Go(func() {
			defer finished()
			c.scan(scanCtx)
		})
		<-ctx.Done()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.backlog
}

func (c *backlogCache) scan(ctx context.Context) {
	began := time.Now()
	limited, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()
	backlog, err := c.store.Backlog(limited)
	if err != nil && ctx.Err() == nil {
		// An error from the callback would make the SDK drop the application's other metrics too.
		otel.Handle(fmt.Errorf("idemotel: count the backlog: %w", err))
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	interval := defaultInterval
	if c.backlog = nil; err == nil {
		c.backlog, interval = &backlog, max(interval, intervalFactor*time.Since(began))
	}
	c.scanning, c.nextScan = false, time.Now().Add(cmp.Or(c.interval, interval))
}
