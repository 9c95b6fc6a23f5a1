// Package informers runs client-go informers as the caches of a
// [lifecycle.Runner]. They are filled before the election, and are current before
// the first write.
//
// A standby's watch can lag, so a new leader may not have seen its predecessor's
// last writes. After each win, every cache is therefore compared with a consistent
// list, and the write loops start only when the two agree. A cache that does not
// catch up is repaired: first with a new watch, and then with a rebuild.
//
// [Factory] makes a cache of a whole informer factory. [Required], [Optional] and
// [LeaderOnly] make one of single informers. Those three run the informers themselves
// and replace their watch error handlers, so do not start their factory, and set any
// handler of your own after making the cache. In both cases, make the informers' client
// from a config that has been through [Tap].
//
// # Event handlers
//
// Informers run on standbys, where no worker takes anything from a work queue. A handler
// that is added at startup would fill its queue with every key that has ever existed. So
// ask for the informers at startup, but make the queue and add its handlers in the write
// loop. A new handler is first told of each object in the store, so it misses nothing.
package informers

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/catchup"
	"github.com/stepdown/stepdown/internal/tap"
	"github.com/stepdown/stepdown/lifecycle"
)

// awaitTimeout is the default catch-up timeout.
const awaitTimeout = 2 * time.Minute

// Tap returns a copy of cfg through which a cache sees the requests of its
// informers. That is how it learns their resource, namespace and selectors, and how
// it retries them during an outage, reopens a silent watch and rebuilds a store.
// Other requests pass untouched.
//
// The Config of a stepdown.Operator is already tapped.
func Tap(cfg *rest.Config) *rest.Config { return tap.Config(cfg) }

// Required returns a cache that syncs before the election and catches up after
// each win. The process is unready, and says why, until the cache has synced and is
// known to be able to catch up.
//
// If the server later stops serving a resource, or forbids it, its informer cannot catch
// up. The write loops then do not start, and the replica gives up the Lease after the
// catch-up timeout. A leader whose loops have started gives it up after 15 s. To go on
// without a resource, use [Optional], or a group, which then stops until the resource is back.
func Required(informers ...cache.SharedIndexInformer) lifecycle.Cache {
	return required{newGroup(informers)}
}

// Factory returns a cache of all the informers of a factory: typed, generated for a
// CRD, dynamic or metadata. It treats those that exist at the start as [Required]
// does.
//
// The cache starts the factory. It also starts any informer that the factory is asked
// for later, and includes it in later catch-ups.
//
// A factory that is already running works too. Its informers are then recognised by
// their resource and namespace, so it is an error if another running informer watches
// the same ones.
func Factory[K comparable](factory interface {
	Start(stopCh <-chan struct{})
	WaitForCacheSync(stopCh <-chan struct{}) map[K]bool
}) lifecycle.Cache {
	f, err := catchup.NewFactory[K](factory)
	if err != nil {
		return required{group{err: err}}
	}
	return f
}

// Optional returns a cache that the runner never waits for, as for a resource that
// may not be installed. Call [Await] before reading it, or else check HasSynced and
// expect it to lag.
func Optional(informers ...cache.SharedIndexInformer) lifecycle.Cache {
	return optional{newGroup(informers)}
}

// LeaderOnly returns a cache that is first filled when this process wins. It saves
// a standby's memory, and adds a full list to the handover.
func LeaderOnly(informers ...cache.SharedIndexInformer) lifecycle.Cache {
	won := make(chan struct{})
	return leaderOnly{newGroup(informers), won, sync.OnceFunc(func() { close(won) })}
}

// Await waits until an [Optional] cache has synced and caught up. It gives up after
// two minutes, unless ctx has a deadline of its own.
//
// Call it in leader init for a cache that cannot sync any sooner: because leader
// init installs its CustomResourceDefinition, or because its conversion webhook is
// served by this operator and gets no traffic until a replica is ready.
func Await(ctx context.Context, c lifecycle.Cache) error {
	o, ok := c.(optional)
	switch {
	case !ok:
		return errors.New("informers.Await needs a cache from informers.Optional: the runner itself waits for the others")
	case o.err != nil:
		return o.err
	}
	if _, ok := ctx.Deadline(); !ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, awaitTimeout)
		defer cancel()
	}
	catchup.Doubt(o.informers) // the caller may have written since the win
	return catchup.All(ctx, o.informers)
}

// TrackHandlers wraps informer so that a catch-up also waits for its event handlers,
// until they have seen everything in the store. Add the handlers through the wrapper.
// The informer may belong to any kind of cache, a [Factory] included.
//
// Use it if a write loop reads state that a handler builds. A handler that only
// queues keys does not need it. It costs a map entry for each object and handler. A
// tracked handler must not wait for a write loop, which would be waiting for it: the
// catch-up then times out, with an error that says where the handler was added.
func TrackHandlers(informer cache.SharedIndexInformer) cache.SharedIndexInformer {
	if informer == nil {
		return nil
	}
	return catchup.Track(informer)
}

type required struct{ group }

func (c required) Run(ctx context.Context, report func(error)) error {
	if err := c.start(ctx); err != nil {
		return err
	}
	if err := catchup.AwaitSync(ctx, c.informers, report); err != nil {
		return err
	}
	if err := catchup.AwaitUsable(ctx, c.informers, report); err != nil {
		return err
	}
	report(nil)
	return catchup.Hold(ctx, func() []*catchup.Informer { return c.informers })
}

func (c required) CatchUp(ctx context.Context) error { return catchup.All(ctx, c.informers) }

type optional struct{ group }

func (c optional) Run(ctx context.Context, report func(error)) error {
	if err := c.start(ctx); err != nil {
		return err
	}
	report(nil)
	<-ctx.Done()
	return nil
}

func (optional) CatchUp(context.Context) error { return nil }

type leaderOnly struct {
	group
	won <-chan struct{}
	win func()
}

func (c leaderOnly) Run(ctx context.Context, report func(error)) error {
	if c.err != nil {
		return c.err
	}
	report(nil)
	select {
	case <-c.won:
		return optional{c.group}.Run(ctx, report)
	case <-ctx.Done():
		return nil
	}
}

func (c leaderOnly) CatchUp(ctx context.Context) error {
	c.win()
	return catchup.All(ctx, c.informers)
}

// A group is the informers of one cache. An error in making it is kept until Run,
// so that the runner reports it under the cache's name.
type group struct {
	informers []*catchup.Informer
	err       error
}

func newGroup(informers []cache.SharedIndexInformer) (g group) {
	for _, informer := range informers {
		if informer == nil {
			return group{err: errors.New("an informer is nil: pass the result of Informer()")}
		}
		followed := catchup.Wrap(informer)
		if followed.SetWatchErrorHandlerWithContext(cache.DefaultWatchErrorHandler) != nil {
			return group{err: fmt.Errorf("%s: %w", followed, catchup.ErrRunTwice)}
		}
		g.informers = append(g.informers, followed)
	}
	return g
}

// start runs each informer in a child goroutine that is named after its kind.
func (g group) start(ctx context.Context) error {
	for _, informer := range g.informers {
		lifecycle.Go(ctx, informer.Kind(), func(ctx context.Context) error {
			if informer.RunWithContext(ctx); ctx.Err() == nil {
				return catchup.ErrRunTwice
			}
			return nil
		})
	}
	return g.err
}
