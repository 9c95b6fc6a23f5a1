package ctrlruntime

import (
	"context"
	"reflect"
	"time"

	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/manager"
)

// forever stands in for a timeout that should never end.
const forever = 100 * 365 * 24 * time.Hour

// A controller is a runnable that controller.New has made, or one that embeds it.
//
// A standby runs the informers that the controller will use, and leaves the
// controller itself alone: it has no queue, and no predicate, map function or
// channel source runs. After a win the controller starts as it does on the stock
// manager, but on informers that are already full.
type controller struct {
	controllerFields
	name   string
	caches *caches

	// originalTimeout is the controller's CacheSyncTimeout before prepare lifts it.
	originalTimeout time.Duration
}

// asController returns nil if runnable is not a controller.
func asController(name string, runnable manager.Runnable, caches *caches) *controller {
	fields, ok := findController(runnable)
	if !ok {
		return nil
	}
	return &controller{fields, name, caches, *fields.syncTimeout}
}

// wantsWarmInformers is false if the program has turned EnableWarmup off, which
// asks for a standby that holds nothing for this controller.
func (c *controller) wantsWarmInformers() bool { return ptr.Deref(*c.warmup, true) }

// prepare puts a kindSource into each Kind source on a followed cache, and returns
// them. It also reports whether those are all of the controller's sources. It can be
// called again, to cover the watches that were added since.
func (c *controller) prepare() (sources []*kindSource, all bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	kinds, waitsForOthers := c.sources()
	for _, kind := range kinds {
		if source := c.sourceFor(kind); source != nil {
			*kind.cache = source
			sources = append(sources, source)
		} else {
			waitsForOthers = true
		}
	}

	// A controller whose sources time out ends the process, and with it every other
	// controller. It can wait instead where the adapter sees what it is waiting for.
	if len(sources) > 0 && !waitsForOthers {
		*c.syncTimeout = forever
	} else {
		*c.syncTimeout = c.originalTimeout
	}
	return sources, len(sources) == c.sourceCount()
}

// sourceFor returns nil for a source that is best left to controller-runtime.
func (c *controller) sourceFor(kind kindFields) *kindSource {
	if source, prepared := (*kind.cache).(*kindSource); prepared {
		return source
	}
	// Informers that might not be caught up are better started after the win, when their
	// first list is current.
	owner := c.caches.ownerOf(*kind.cache)
	if owner == nil || !owner.followed.Load() {
		return nil
	}
	key := keyOf(kind.object, owner.scheme)
	if key.kind.Empty() {
		return nil // a mistake in the program, which waiting would only hide
	}
	return &kindSource{*kind.cache, owner, c.caches, kind.object, key}
}

// starting wraps the controller's Start.
func (c *controller) starting(start func(context.Context) error, policy *releasePolicy) func(context.Context) error {
	return func(ctx context.Context) error {
		defer time.AfterFunc(c.originalTimeout, func() { c.logIfStillStarting(ctx) }).Stop()
		returned := make(chan struct{})
		defer close(returned)
		defer context.AfterFunc(ctx, func() { c.drainQueue(returned) })()

		run := func(ctx context.Context) error { return c.runGracefully(ctx, start, policy) }
		if _, all := c.prepare(); !all { // another source may be fed by any informer
			run = c.caches.afterHeld(run)
		}
		return run(ctx)
	}
}

// drainQueue discards the items that the queue hands out after it has shut down,
// until the controller has returned.
//
// In controller-runtime v0.24 the priority queue can be sending an item to an idle
// worker just as that worker leaves. It then blocks for ever with its locks held. So do
// the other workers, and the leader would keep the Lease until its shutdown timed out.
func (c *controller) drainQueue(returned <-chan struct{}) {
	shutDown, items, ok := c.queueChannels()
	if !ok {
		return
	}
	select {
	case <-shutDown:
	case <-returned:
		return
	}
	cases := []reflect.SelectCase{
		{Dir: reflect.SelectRecv, Chan: items},
		{Dir: reflect.SelectRecv, Chan: reflect.ValueOf(returned)},
	}
	for chosen := 0; chosen == 0; {
		chosen, _, _ = reflect.Select(cases)
	}
}

func (c *controller) logIfStillStarting(ctx context.Context) {
	if c.mu.TryLock() {
		c.mu.Unlock()
		return
	}
	klog.FromContext(ctx).Error(nil, "The controller has not started, because a source has not synced or its Start blocks", "waited", c.originalTimeout)
}
