package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stepdown/stepdown/internal/catchup"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	warmPollInterval = 10 * time.Millisecond
	reminderInterval = 5 * time.Second
)

// A managerCache is the manager's cache as a lifecycle.Cache. It is warm once its
// informers have synced and the controllers' queues are filled.
type managerCache struct {
	inner cache.Cache
	// These start what runs for as long as the cache does.
	onStart, onSync func(context.Context)
	// servesConversion is set where the cache may need this process's own conversion
	// webhook, which a Service calls only once the process is ready.
	servesConversion bool
	// synced is where the stock manager's cache is: it can be read, and has filled
	// the informers that were asked for before the start, as by an indexer.
	synced, warm chan struct{}

	mu            sync.Mutex
	running       []*catchup.Informer
	warmingUp     sets.Set[string]
	mappingErrors map[schema.GroupKind]error
}

func newManagerCache() *managerCache {
	return &managerCache{
		synced: make(chan struct{}), warm: make(chan struct{}),
		warmingUp: sets.New[string](), mappingErrors: map[schema.GroupKind]error{},
	}
}

// instrument changes opts so that c follows every informer of the manager's cache.
func (c *managerCache) instrument(opts manager.Options) manager.Options {
	newCache := opts.NewCache
	if newCache == nil {
		newCache = cache.New
	}
	opts.NewCache = func(cfg *rest.Config, o cache.Options) (_ cache.Cache, err error) {
		newInformer := o.NewInformer
		if newInformer == nil {
			newInformer = toolscache.NewSharedIndexInformer
		}
		o.NewInformer = func(lw toolscache.ListerWatcher, example runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
			followed, _ := catchup.Follow(newInformer(withConsistentFirstList(lw), example, resync, indexers)) // it has not been started
			return &informer{followed, c}
		}
		o.Mapper = mapper{o.Mapper, c}
		c.inner, err = newCache(cfg, o)
		return c.inner, err
	}
	return opts
}

// withConsistentFirstList rules out a stale first list. A reconciler's first read of a kind
// starts its informer, which is then too late to be caught up.
func withConsistentFirstList(lw toolscache.ListerWatcher) toolscache.ListerWatcher {
	inner := toolscache.ToListerWatcherWithContext(lw)
	return &toolscache.ListWatch{
		WatchFuncWithContext: inner.WatchWithContext,
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			if options.ResourceVersion == "0" {
				options.ResourceVersion = ""
			}
			return inner.ListWithContext(ctx, options)
		},
	}
}

func (c *managerCache) locked(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

func (c *managerCache) informers() (running []*catchup.Informer) {
	c.locked(func() { running = slices.Clone(c.running) })
	return running
}

func (c *managerCache) expectWarmup(controller string) (done func()) {
	c.locked(func() { c.warmingUp.Insert(controller) })
	return func() { c.locked(func() { c.warmingUp.Delete(controller) }) }
}

func (c *managerCache) Run(ctx context.Context, report func(error)) error {
	lifecycle.Go(ctx, nameInformers, c.inner.Start)
	c.onStart(ctx)
	var syncing sync.WaitGroup
	defer syncing.Wait()
	syncing.Go(func() {
		if c.inner.WaitForCacheSync(ctx) {
			close(c.synced)
			c.onSync(ctx)
		}
	})
	if c.servesConversion {
		report(nil)
	}

	remindAt := time.Now().Add(reminderInterval)
	err := wait.PollUntilContextCancel(ctx, warmPollInterval, false, func(context.Context) (bool, error) {
		reason := c.whyNotWarm()
		if reason == nil {
			return true, nil
		}
		if report(reason); time.Now().After(remindAt) {
			remindAt = remindAt.Add(reminderInterval)
			klog.FromContext(ctx).Info("Waiting for the cache to sync", "reason", reason)
		}
		return false, nil
	})
	// The last wait is for informers whose goroutines had yet to begin.
	if err == nil && c.inner.WaitForCacheSync(ctx) {
		close(c.warm)
		report(nil)
	}
	<-ctx.Done()
	return nil
}

// afterSync delays run until the cache has synced. The runner does not wait for
// that in a process that serves a conversion webhook.
func (c *managerCache) afterSync(run func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		select {
		case <-c.synced:
			return run(ctx)
		case <-ctx.Done():
			return nil
		}
	}
}

// whyNotWarm says why the cache is not warm, or is nil.
func (c *managerCache) whyNotWarm() error {
	reasons := []error{catchup.Unsynced(c.informers())}
	c.locked(func() {
		if len(c.warmingUp) == 0 {
			return
		}
		reasons = append(reasons, fmt.Errorf("controllers are waiting for their sources: %v", sets.List(c.warmingUp)))
		for kind, err := range c.mappingErrors {
			reasons = append(reasons, fmt.Errorf("cannot sync %s: %w", kind, err))
		}
	})
	return errors.Join(reasons...)
}

func (c *managerCache) CatchUp(ctx context.Context) error {
	select {
	case <-c.warm:
	case <-ctx.Done():
		return catchup.Interrupted(ctx, c.whyNotWarm())
	}

	// A stray read of a forbidden kind leaves an informer that never syncs, and
	// that must not keep every replica from leading.
	var synced []*catchup.Informer
	for _, i := range c.informers() {
		settled := func(context.Context) (bool, error) { return i.HasSynced() || i.Problem() != nil || i.IsStopped(), nil }
		if wait.PollUntilContextCancel(ctx, time.Millisecond, true, settled) != nil {
			return catchup.Interrupted(ctx, c.whyNotWarm())
		}
		if i.HasSynced() {
			synced = append(synced, i)
		}
	}
	return catchup.All(ctx, synced)
}

// An informer is known to its managerCache for as long as it runs.
type informer struct {
	*catchup.Informer
	cache *managerCache
}

func (i *informer) RunWithContext(ctx context.Context) {
	c := i.cache
	c.locked(func() { c.running = append(c.running, i.Informer) })
	defer c.locked(func() {
		c.running = slices.DeleteFunc(c.running, func(other *catchup.Informer) bool { return other == i.Informer })
	})
	i.Informer.RunWithContext(ctx)
}

// A mapper records the kinds that cannot be mapped to a resource, for example
// because their CRD is missing. The cache makes no informer for such a kind.
type mapper struct {
	meta.RESTMapper
	cache *managerCache
}

func (m mapper) RESTMapping(kind schema.GroupKind, versions ...string) (*meta.RESTMapping, error) {
	mapping, err := m.RESTMapper.RESTMapping(kind, versions...)
	m.cache.locked(func() {
		if delete(m.cache.mappingErrors, kind); err != nil {
			m.cache.mappingErrors[kind] = err
		}
	})
	return mapping, err
}
