package ctrlruntime

import (
	"context"
	"fmt"
	"sync"

	"github.com/stepdown/stepdown/lifecycle"
)

// A deferredStarter starts functions as children of a runner's goroutine. If that
// goroutine is not running yet, it holds the functions back until it is.
type deferredStarter struct {
	mu      sync.Mutex
	parent  context.Context
	waiting []func(parent context.Context)
}

// open starts the functions that are waiting, as children of parent.
func (d *deferredStarter) open(parent context.Context) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, start := range d.waiting {
		start(parent)
	}
	d.parent, d.waiting = parent, nil
}

// run is the body of a goroutine that does nothing but be the parent.
func (d *deferredStarter) run(ctx context.Context) error {
	d.open(ctx)
	<-ctx.Done()
	return nil
}

// start runs the function now, or once open has been called. It fails if the parent's
// stage is already stopping.
func (d *deferredStarter) start(name string, run func(context.Context) error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	start := func(parent context.Context) { lifecycle.Go(parent, name, run) }
	if d.parent == nil {
		d.waiting = append(d.waiting, start)
		return nil
	}
	start(d.parent)
	if d.parent.Err() != nil {
		return fmt.Errorf("cannot add %s: its manager or group is shutting down", name)
	}
	return nil
}
