package flow

import (
	"slices"
	"sync"
)

// Registry connects the calls that make a flow due with a store's running calls of Recover. The
// zero value is ready to use.
type Registry struct {
	mu      sync.RWMutex
	wakeups map[string][]chan struct{} // The index is the flow's name.
}

// subscribe returns a channel that receives a value after each call of Wake for name.
func (r *Registry) subscribe(name string) (wakeup <-chan struct{}, unsubscribe func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.wakeups == nil {
		r.wakeups = map[string][]chan struct{}{}
	}
	channel := make(chan struct{}, 1)
	r.wakeups[name] = append(r.wakeups[name], channel)
	return channel, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.wakeups[name] = slices.DeleteFunc(r.wakeups[name], func(c chan struct{}) bool { return c == channel })
	}
}

// Has reports whether a call of Recover has the flow with this name.
func (r *Registry) Has(name string) bool {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return len(r.wakeups[name]) > 0
}

// Wake makes Recover poll for the flow with this name now, and then at short intervals that grow.
// Those find a flow whose transaction commits soon after the call.
func (r *Registry) Wake(name string) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, channel := range r.wakeups[name] {
		select {
		case channel <- struct{}{}:
		default:
		}
	}
}
