package ctrlruntime

import (
	"context"
	"errors"
	"net/http"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	// secondaryCatchUpTimeout is how long a new leader waits for a cache other than
	// the manager's. It may be of another cluster, and that cluster may be down.
	secondaryCatchUpTimeout = 5 * time.Second

	// lateWatchDelay is how long a program gets to add the watches of a controller
	// that it adds to a running manager. controller.New adds it before it has any.
	lateWatchDelay = time.Second
)

// caches is the manager's cache, and every cache that was added as a runnable, as
// one lifecycle.Cache.
type caches struct {
	starter deferredStarter
	primary *followedCache

	// parent is nil for the manager. The caches of a group share the manager's
	// primary cache, which the manager runs.
	parent *caches

	// users knows who uses each informer of the primary cache.
	users *informerUsers

	// httpClient is that of the manager's cache, which is tapped already.
	httpClient *http.Client

	mu      sync.Mutex
	all     []*followedCache
	running atomic.Bool
	waiting []*controller    // to be warmed when Run begins
	held    []cache.Informer // those that a group's setup has asked for
}

func newCaches() *caches {
	c := &caches{}
	c.primary = newFollowedCache(&c.running)
	c.primary.primary, c.all = true, []*followedCache{c.primary}
	return c
}

// forGroup returns the caches of one run of a group.
func (c *caches) forGroup() *caches {
	return &caches{parent: c, primary: c.primary, users: c.users, httpClient: c.httpClient, all: []*followedCache{c.primary}}
}

// newPrimary returns the manager's NewCache option. custom is the program's, or nil.
func (c *caches) newPrimary(custom cache.NewCacheFunc) cache.NewCacheFunc {
	return func(cfg *rest.Config, opts cache.Options) (cache.Cache, error) {
		newCache, newInformer := custom, opts.NewInformer
		if newCache == nil {
			newCache = cache.New
		}
		if newInformer == nil {
			newInformer = toolscache.NewSharedIndexInformer
		}
		opts.NewInformer = func(lw toolscache.ListerWatcher, example runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
			kind, _ := apiutil.GVKForObject(example, opts.Scheme) // the cache has just done the same
			return c.primary.follow(newInformer(lw, example, resync, indexers), informerKey{kind, formOf(example)})
		}
		inner, err := newCache(cfg, opts)
		if err != nil {
			return nil, err
		}

		c.primary.inner, c.primary.maps, c.httpClient = inner, findInformerMaps(inner), opts.HTTPClient
		if custom == nil {
			c.primary.followed.Store(true)
		} else if len(c.primary.maps) > 0 { // it may have dropped the options
			if err := c.primary.takeOver(c.httpClient); err != nil {
				return nil, err
			}
		}
		c.start(nameInformers, c.primary, inner.Start)
		c.users = newInformerUsers(c.primary, opts.Scheme)
		if !isStock(inner) {
			return inner, nil // the program may assert its type
		}
		return &managerCache{inner, c.primary, opts.Scheme, c.users}, nil
	}
}

// add starts a runnable that fills inner, along with the other caches. It reports
// false if they are already stopping.
func (c *caches) add(name string, inner cache.Cache, run func(context.Context) error) bool {
	if inner == nil || c.ownerOf(inner) != nil {
		return c.starter.start(name, run)
	}
	followed := newFollowedCache(&c.running)
	followed.inner, followed.maps = inner, findInformerMaps(inner)
	if err := followed.takeOver(c.httpClient); err != nil {
		followed.maps = nil
		warnNotFollowed(klog.Background(), name, err)
	}
	c.mu.Lock()
	// A program that adds clusters as they come also stops them as they go.
	c.all = append(slices.DeleteFunc(c.all, (*followedCache).hasStopped), followed)
	c.mu.Unlock()
	return c.start(name, followed, run)
}

func warnNotFollowed(logger klog.Logger, name string, reason error) {
	logger.Info("Warning: a cache may not be caught up after a win, so a standby does not fill it for its controllers", "name", name, "reason", reason)
}

func (c *caches) start(name string, followed *followedCache, run func(context.Context) error) bool {
	return c.starter.start(name, func(ctx context.Context) error {
		followed.set.Start(ctx)
		return run(ctx)
	})
}

// ownerOf returns the followed cache that inner is or embeds, or nil.
func (c *caches) ownerOf(inner cache.Cache) *followedCache {
	if view, ok := inner.(*groupCache); ok {
		inner = view.Cache
	}
	if own, ok := inner.(*managerCache); ok && own.followed == c.primary {
		return c.primary
	}
	if reflect.ValueOf(inner).Comparable() && inner == c.primary.inner {
		return c.primary
	}
	if maps := findInformerMaps(inner); len(maps) > 0 {
		for _, followed := range c.list() {
			if slices.ContainsFunc(followed.maps, func(m informerMapFields) bool { return m.mu == maps[0].mu }) {
				return followed
			}
		}
	}
	if c.parent != nil {
		return c.parent.ownerOf(inner)
	}
	return nil
}

// hold makes afterHeld wait for an informer that a group uses directly.
func (c *caches) hold(informer cache.Informer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.held = append(c.held, informer)
}

func (c *caches) heldHaveSynced() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !slices.ContainsFunc(c.held, func(i cache.Informer) bool { return !i.HasSynced() && !i.IsStopped() })
}

// afterHeld delays run until the informers that the program uses directly can be trusted.
func (c *caches) afterHeld(run func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		for _, followed := range c.list() {
			if !followed.awaitHeld(ctx) {
				return nil
			}
		}
		for !c.heldHaveSynced() {
			if !sleep.For(ctx, currentPoll) {
				return nil
			}
		}
		return run(ctx)
	}
}

func (c *caches) list() []*followedCache {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.all)
}

// warm starts the informers that a controller will use, on every replica.
func (c *caches) warm(controller *controller) {
	c.mu.Lock()
	running := c.running.Load()
	if !running {
		c.waiting = append(c.waiting, controller)
	}
	c.mu.Unlock()
	if !running {
		return
	}
	c.starter.start(controller.name+"/informers", lifecycle.Task(func(ctx context.Context) error {
		if sleep.For(ctx, lateWatchDelay) {
			startInformers(ctx, controller.sourcesToWarm(), func(error) {})
		}
		return nil
	}))
}

// Run reports that the caches are ready once every informer that the program or its
// controllers need has synced, or has a problem of its own. It must not wait for
// such a problem to go away: a runnable that has yet to start may install the CRD,
// and a conversion webhook may be reachable only once this replica is ready.
func (c *caches) Run(ctx context.Context, report func(error)) error {
	c.starter.open(ctx)
	c.mu.Lock()
	controllers := c.waiting
	c.running.Store(true)
	c.waiting = nil
	c.mu.Unlock()
	if c.parent == nil && !c.primary.followed.Load() {
		warnNotFollowed(klog.FromContext(ctx), nameCache, errors.New("NewCache returned a type that does not embed the result of cache.New"))
	}

	sources := map[*followedCache][]*kindSource{}
	for _, controller := range controllers {
		for _, source := range controller.sourcesToWarm() {
			sources[source.owner] = append(sources[source.owner], source)
		}
	}
	var retrying, tried sync.WaitGroup
	defer retrying.Wait()
	for _, sources := range sources {
		tried.Add(1)
		done := sync.OnceFunc(tried.Done)
		retrying.Go(func() {
			defer done()
			startInformers(ctx, sources, func(outage error) {
				if outage != nil && sources[0].owner.primary {
					report(outage)
				} else {
					done()
				}
			})
		})
	}
	tried.Wait()

	for _, followed := range c.list() {
		if err := followed.awaitReady(ctx, report); err != nil {
			return err
		}
	}
	report(nil)
	<-ctx.Done()
	return nil
}

// CatchUp returns once each informer is current, or is marked as behind so that
// reads of it wait.
func (c *caches) CatchUp(ctx context.Context) error {
	all := c.list()
	errs := make([]error, len(all))
	var group sync.WaitGroup
	for n, followed := range all {
		// The manager catches up the primary cache at a win, and only then.
		if c.parent == nil || !followed.primary || scope.GroupOf(ctx).JoinedLate() {
			group.Go(func() { errs[n] = followed.catchUp(ctx) })
		}
	}
	group.Wait()
	return errors.Join(errs...)
}

func (c *followedCache) catchUp(ctx context.Context) error {
	if c.primary {
		return c.set.CatchUp(ctx)
	}
	limited, cancel := context.WithTimeout(ctx, secondaryCatchUpTimeout)
	defer cancel()
	err := c.set.CatchUp(limited)
	if limited.Err() != nil && ctx.Err() == nil {
		return nil // the set goes on by itself
	}
	return err
}
