package ctrlruntime

import (
	"context"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

// lateWatchDelay is how long a program gets to add the watches of a controller that it
// adds to a running manager. controller.New adds it before it has any.
const lateWatchDelay = time.Second

// caches is what the manager, or one run of a group, has in caches: its part of the
// manager's cache, and each cache that it has added as a runnable. It is their one
// lifecycle.Cache, whose methods are in waits.go.
type caches struct {
	// user is the name of the group, or theManager. parent is nil for the manager.
	user   string
	parent *caches

	*primary
	starter deferredStarter

	// inSetup is true until Run begins. It changes under mu.
	inSetup atomic.Bool

	mu      sync.Mutex
	added   []*followedCache
	waiting []*controller // to be warmed when Run begins

	// requested has the informers of the manager's cache that this user waits for as it
	// starts. held has the keys of those that were handed to the program before Run.
	requested map[informerKey]cache.Informer
	held      sets.Set[informerKey]
}

// primary is the manager's own cache, which the groups share.
type primary struct {
	own   *followedCache
	users *informerUsers

	// httpClient is that of the cache, which is tapped already.
	httpClient *http.Client

	// synced is closed when the replica need not wait for the cache any longer.
	synced chan struct{}
}

// newCaches returns those of the manager if parent is nil, and else those of one run of a group.
func newCaches(user string, parent *caches) *caches {
	c := &caches{user: user, parent: parent, requested: map[informerKey]cache.Informer{}, held: sets.New[informerKey]()}
	c.inSetup.Store(true)
	if parent != nil {
		c.primary = parent.primary
	} else {
		c.primary = &primary{own: newFollowedCache(nameInformers, &c.inSetup), synced: make(chan struct{})}
	}
	return c
}

// newPrimary returns the manager's NewCache option. newCache is the program's, or nil.
func (c *caches) newPrimary(newCache cache.NewCacheFunc) cache.NewCacheFunc {
	return func(cfg *rest.Config, opts cache.Options) (_ cache.Cache, err error) {
		own, custom := c.own, newCache != nil
		if !custom {
			newCache = cache.New
			own.followed.Store(true)
		}
		if opts.NewInformer == nil {
			opts.NewInformer = toolscache.NewSharedIndexInformer
		}
		own.scheme, c.httpClient, opts.NewInformer = opts.Scheme, opts.HTTPClient, own.following(opts.NewInformer)
		if own.inner, err = newCache(cfg, opts); err != nil {
			return nil, err
		}

		// The program's function may have dropped the options.
		if own.parts = findInformerMaps(own.inner); custom && len(own.parts) > 0 {
			if err := own.takeOver(c.httpClient); err != nil {
				return nil, fmt.Errorf("cannot catch up the cache that NewCache has returned: %w", err)
			}
		}
		c.users = newInformerUsers(own)
		_ = c.start(own, asTask(own.inner.Start)) // nothing is stopping yet
		if !c.users.seesAll {
			return own.inner, nil // the program may assert its type
		}
		return &cacheView{own.inner, c}, nil
	}
}

// add starts a runnable that fills inner, along with the other caches. It fails
// if they are already stopping.
func (c *caches) add(logger klog.Logger, name string, inner cache.Cache, run func(context.Context) error) error {
	if inner == nil || c.ownerOf(inner) != nil {
		return c.starter.start(name, run)
	}
	added := newFollowedCache(name, &c.inSetup)
	added.inner, added.parts = inner, findInformerMaps(inner)
	if err := added.takeOver(c.httpClient); err != nil {
		added.parts = nil
		warnNotFollowed(logger, name, err)
	}

	c.mu.Lock()
	// A program that adds clusters as they come also stops them as they go.
	c.added = append(slices.DeleteFunc(c.added, (*followedCache).hasStopped), added)
	late := !c.inSetup.Load()
	c.mu.Unlock()
	if late { // nothing waits for it, but the stock manager too asks it to sync
		_ = c.starter.start(name+"/sync", lifecycle.Task(func(ctx context.Context) error { c.awaitAdded(ctx, added, nil); return nil }))
	}
	return c.start(added, run)
}

func warnNotFollowed(logger klog.Logger, name string, reason error) {
	logger.Info("Warning: a cache may not be caught up after a win, so a standby does not fill it for its controllers", "name", name, "reason", reason)
}

func (c *caches) start(followed *followedCache, run func(context.Context) error) error {
	return c.starter.start(followed.name, func(ctx context.Context) error {
		followed.ctx.Store(&ctx)
		defer followed.returned.Store(true)
		return run(ctx)
	})
}

func (c *caches) addedCaches() []*followedCache {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.added)
}

// ownerOf returns the followed cache that inner is or embeds, or nil.
func (c *caches) ownerOf(inner cache.Cache) *followedCache {
	if reflect.ValueOf(inner).Comparable() && inner == c.own.inner {
		return c.own
	}
	parts := findInformerMaps(inner)
	for owner := c; owner != nil && len(parts) > 0; owner = owner.parent {
		for _, followed := range append(owner.addedCaches(), c.own) {
			if slices.ContainsFunc(followed.parts, parts[0].is) {
				return followed
			}
		}
	}
	return nil
}

// request starts an informer of the manager's cache if need be, and records that this user
// waits for it. get must not block.
func (c *caches) request(ctx context.Context, key informerKey, get func() (cache.Informer, error)) (cache.Informer, error) {
	if err := c.users.use(ctx, c.user, key); err != nil {
		return nil, err
	}
	informer, err := get()
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.requested[key] = informer
	return informer, nil
}

// hold records that an informer of the manager's cache is being handed out. It reports
// false if Run has begun, so that it is too late for the runnables to wait for it.
func (c *caches) hold(key informerKey) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inSetup.Load() {
		c.held.Insert(key)
	}
	return c.inSetup.Load()
}

// heldOf returns the informers of a cache that the program uses directly, through a
// handler or a store. No gate can make those reads wait. A group's code can reach the
// manager's informers too, so they count for it.
func (c *caches) heldOf(followed *followedCache) (held []*informer) {
	if followed != c.own || !c.users.seesAll {
		return slices.DeleteFunc(followed.informers(), func(i *informer) bool { return !i.seemsHeld() })
	}
	if c.parent != nil {
		held = c.parent.heldOf(followed)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for key := range c.held {
		held = append(held, followed.informersOf(key)...)
	}
	return held
}

// warm starts the informers that a controller will use, on every replica.
func (c *caches) warm(controller *controller) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inSetup.Load() {
		c.waiting = append(c.waiting, controller)
		return
	}
	_ = c.starter.start(controller.name+"/informers", lifecycle.Task(func(ctx context.Context) error {
		if sleep.For(ctx, lateWatchDelay) {
			sources, _ := controller.prepare()
			c.startInformers(ctx, sources, func(error) {})
		}
		return nil
	}))
}
