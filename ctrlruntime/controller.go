package ctrlruntime

import (
	"context"
	"slices"
	"sync/atomic"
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

	// prepared has the sources that prepare has made. The controller's lock guards it.
	prepared []*kindSource
}

// asController returns nil if runnable is not a controller.
func asController(name string, runnable manager.Runnable, caches *caches) *controller {
	fields, ok := findController(runnable)
	if !ok {
		return nil
	}
	return &controller{controllerFields: fields, name: name, caches: caches, originalTimeout: *fields.syncTimeout}
}

// wantsWarmInformers is false if the program has turned EnableWarmup off, which
// asks for a standby that holds nothing for this controller.
func (c *controller) wantsWarmInformers() bool { return ptr.Deref(*c.warmup, true) }

// prepare puts a kindSource into each Kind source on a followed cache, and returns all that
// it has made so far. It also reports whether those are the controller's only sources. It
// can be called again, to cover the watches that were added since.
func (c *controller) prepare() (_ []*kindSource, only bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	kinds, waitsForOthers := c.sources()
	for _, kind := range kinds {
		if _, done := (*kind.cache).(*kindSource); done {
			continue
		}
		key, owner := informerKey{}, c.caches.ownerOf(*kind.cache)
		if owner != nil && owner.followed.Load() {
			key = keyOf(kind.object, owner.scheme)
		}
		if key.kind.Empty() {
			// Leave the source alone. An informer that cannot be proved is better started after
			// the win. A type that is not in the scheme is a mistake, which waiting would hide.
			waitsForOthers = true
			continue
		}
		source := &kindSource{*kind.cache, owner, c.caches, kind.object, key}
		*kind.cache, c.prepared = source, append(c.prepared, source)
	}

	// A controller whose sources time out ends the process, and with it every other
	// controller. It can wait instead where the adapter sees what it is waiting for.
	*c.syncTimeout = c.originalTimeout
	if len(c.prepared) > 0 && !waitsForOthers {
		*c.syncTimeout = forever
	}
	// The count is zero if the sources are yet to be added, or a warm-up has started them.
	// Either way they could be of any sort.
	return slices.Clone(c.prepared), c.sourceCount() > 0 && c.sourceCount() == len(c.prepared)
}

// starting wraps the controller's Start.
func (c *controller) starting(start func(context.Context) error, policy *releasePolicy) func(context.Context) error {
	return func(ctx context.Context) error {
		defer time.AfterFunc(c.originalTimeout, func() { c.logIfStillStarting(ctx) }).Stop()
		var returned atomic.Bool
		defer returned.Store(true)
		defer context.AfterFunc(ctx, func() {
			// The last round comes after the workers have gone, and frees the queue's own goroutine.
			for last := false; !last; {
				last = returned.Load()
				time.Sleep(waitPoll)
				c.unblockQueue()
			}
		})()

		sources, only := c.prepare()
		if ptr.Deref(*c.warmup, false) {
			// These sources did their waiting on the standby, where nothing is proved.
			for _, source := range sources {
				if _, err := source.GetInformer(ctx, source.object); err != nil {
					return err
				}
			}
		}
		if !only { // another source may be fed by any informer
			if err := c.caches.awaitHeld(ctx); err != nil {
				return err
			}
		}
		return c.runGracefully(ctx, start, policy)
	}
}

func (c *controller) logIfStillStarting(ctx context.Context) {
	if c.mu.TryLock() {
		c.mu.Unlock()
		return
	}
	klog.FromContext(ctx).Error(nil, "The controller has not started, because a source has not synced or its Start blocks", "waited", c.originalTimeout)
}
