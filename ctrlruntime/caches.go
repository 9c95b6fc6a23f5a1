package ctrlruntime

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/stepdown/stepdown/internal/catchup"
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

	mu      sync.Mutex
	all     []*followedCache
	owners  map[*sync.RWMutex]*followedCache // by informer map
	tapped  sets.Set[*http.Client]
	running bool
	waiting []*controller // to be warmed when Run begins
}

func newCaches() *caches {
	primary := newFollowedCache(nil)
	primary.primary = true
	return &caches{primary: primary, all: []*followedCache{primary}, owners: map[*sync.RWMutex]*followedCache{}, tapped: sets.New[*http.Client]()}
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
			return c.primary.follow(newInformer(lw, example, resync, indexers), kind)
		}
		inner, err := newCache(cfg, opts)
		if err != nil {
			return nil, err
		}

		c.primary.inner = inner
		c.tapped.Insert(opts.HTTPClient)
		maps := findInformerMaps(inner)
		if custom != nil && len(maps) > 0 { // it may have dropped the options
			if err := c.primary.takeOver(maps, c.tapped); err != nil {
				return nil, err
			}
		}
		c.own(c.primary, maps)
		c.start(nameInformers, c.primary, inner.Start)
		return &managerCache{inner, c.primary, opts.Scheme}, nil
	}
}

// add starts a runnable that fills inner, along with the other caches. It reports
// false if they are already stopping.
func (c *caches) add(name string, inner cache.Cache, run func(context.Context) error) bool {
	if inner == nil || c.ownerOf(inner) != nil {
		return c.starter.start(name, run)
	}
	followed, maps := newFollowedCache(inner), findInformerMaps(inner)
	c.mu.Lock()
	err := followed.takeOver(maps, c.tapped)
	if c.all = append(c.all, followed); err == nil {
		c.own(followed, maps)
	}
	c.mu.Unlock()
	if err != nil {
		klog.Background().Info("Warning: a cache will not be caught up after a win, so a new leader may read stale objects from it", "name", name, "reason", err)
	}
	return c.start(name, followed, run)
}

func (c *caches) own(followed *followedCache, maps []informerMapFields) {
	for _, m := range maps {
		c.owners[m.mu] = followed
	}
}

func (c *caches) start(name string, followed *followedCache, run func(context.Context) error) bool {
	return c.starter.start(name, func(ctx context.Context) error {
		followed.set.Start(ctx)
		return run(ctx)
	})
}

// ownerOf returns the followed cache that inner is or embeds, or nil.
func (c *caches) ownerOf(inner cache.Cache) *followedCache {
	if own, ok := inner.(*managerCache); ok && own.followed == c.primary {
		return c.primary
	}
	maps := findInformerMaps(inner)
	if len(maps) == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.owners[maps[0].mu]
}

func (c *caches) list() []*followedCache {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.all)
}

// warm starts the informers that a controller will use, on every replica.
func (c *caches) warm(controller *controller) {
	c.mu.Lock()
	running := c.running
	if !running {
		c.waiting = append(c.waiting, controller)
	}
	c.mu.Unlock()
	if !running {
		return
	}
	c.starter.start(controller.name+"/informers", lifecycle.Task(func(ctx context.Context) error {
		if sleep.For(ctx, lateWatchDelay) {
			startInformers(ctx, controller.prepare(), func(error) {})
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
	c.running, c.waiting = true, nil
	c.mu.Unlock()

	sources := map[*followedCache][]*kindSource{}
	for _, controller := range controllers {
		for _, source := range controller.prepare() {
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

// awaitReady is awaitSync, except that it stops waiting for a secondary cache once
// all that it lacks is failing for any reason. Its whole cluster may be down.
func (c *followedCache) awaitReady(ctx context.Context, report func(error)) error {
	if c.primary {
		return c.awaitSync(ctx, report)
	}
	waiting, giveUp := context.WithCancel(ctx)
	defer giveUp()
	_ = c.awaitSync(waiting, func(reason error) { // fails only when waiting ends
		report(reason)
		if !slices.ContainsFunc(c.set.Informers(), func(i *catchup.Informer) bool { return !i.HasSynced() && i.Problem() == nil }) {
			giveUp()
		}
	})
	return ctx.Err()
}

// CatchUp returns once each informer is current, or is marked as behind so that
// reads of it wait.
func (c *caches) CatchUp(ctx context.Context) error {
	all := c.list()
	errs := make([]error, len(all))
	var group sync.WaitGroup
	for n, followed := range all {
		group.Go(func() { errs[n] = followed.catchUp(ctx) })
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
