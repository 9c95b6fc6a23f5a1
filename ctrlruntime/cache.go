package ctrlruntime

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/stepdown/stepdown/internal/catchup"
	"github.com/stepdown/stepdown/internal/scope"
)

// A form is one of the ways in which a cache can hold a kind.
type form int

const (
	typed form = iota
	untyped
	metadataOnly
)

// An informerKey is what a cache finds its informers by. It has one informer for each
// key and namespace.
type informerKey struct {
	kind schema.GroupVersionKind
	form form
}

// keyOf has an empty kind for a type that is not in scheme. The cache reports that itself.
func keyOf(obj runtime.Object, scheme *runtime.Scheme) informerKey {
	kind, _ := apiutil.GVKForObject(obj, scheme)
	switch obj.(type) {
	case runtime.Unstructured:
		return informerKey{kind, untyped}
	case *metav1.PartialObjectMetadata, *metav1.PartialObjectMetadataList:
		return informerKey{kind, metadataOnly}
	}
	return informerKey{kind, typed}
}

// A followedCache is a controller-runtime cache whose informers the adapter wraps as
// they are made, so that it can have them proved and tell which are in trouble.
type followedCache struct {
	name   string
	inner  cache.Cache
	scheme *runtime.Scheme
	maps   []informerMapFields // nil if the adapter cannot see into the cache

	// followed is true once the adapter knows that it is given the cache's informers.
	followed atomic.Bool

	// inSetup is true until the manager or the group that the cache belongs to starts.
	inSetup *atomic.Bool

	// ctx is that of the goroutine that runs the cache. It is nil until the start.
	ctx atomic.Pointer[context.Context]

	mu      sync.RWMutex
	running map[informerKey][]*informer
	// early has the keys that were asked for during the setup.
	early sets.Set[informerKey]
	// unmapped has, for each kind that the cache can make no informer for, the
	// function that clears the report of it.
	unmapped map[informerKey]func()
}

func newFollowedCache(name string, inSetup *atomic.Bool) *followedCache {
	return &followedCache{
		name: name, inSetup: inSetup,
		running: map[informerKey][]*informer{}, early: sets.New[informerKey](), unmapped: map[informerKey]func(){},
	}
}

// following returns a NewInformer option whose informers are followed.
func (c *followedCache) following(newInformer newInformerFunc) newInformerFunc {
	return func(lw toolscache.ListerWatcher, example runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
		return c.follow(newInformer(lw, example, resync, indexers), keyOf(example, c.scheme))
	}
}

// follow wraps an informer that has not been started.
func (c *followedCache) follow(plain toolscache.SharedIndexInformer, key informerKey) toolscache.SharedIndexInformer {
	if _, followed := plain.(*informer); followed {
		return plain
	}
	c.followed.Store(true)
	if c.inSetup.Load() {
		c.mu.Lock()
		c.early.Insert(key)
		c.mu.Unlock()
	}
	i := &informer{Informer: catchup.Wrap(plain), cache: c, key: key}
	_ = i.SetWatchErrorHandlerWithContext(toolscache.DefaultWatchErrorHandler) // which fails only after the start
	return i
}

// list lists i under its key until remove is called.
func (c *followedCache) list(i *informer) (remove func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.running[i.key] = append(c.running[i.key], i)
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		// Readers use the slice without the lock, so it is replaced and not changed.
		c.running[i.key] = slices.DeleteFunc(slices.Clone(c.running[i.key]), func(other *informer) bool { return other == i })
		if len(c.running[i.key]) == 0 {
			delete(c.running, i.key)
		}
	}
}

// informersOf returns the running informers of a key. One that is not running yet has
// sent no request, so it cannot hold anything from before this call.
func (c *followedCache) informersOf(key informerKey) []*informer {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.running[key]
}

func (c *followedCache) informers() []*informer {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Concat(slices.Collect(maps.Values(c.running))...)
}

// seemHeld returns the informers that the program seems to use directly. It has asked
// for them before the start, and not only for the sake of an index.
func (c *followedCache) seemHeld() (held []*informer) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for key := range c.early {
		for _, i := range c.running[key] {
			// Every informer has one index, for namespaces.
			if i.hasEarlyHandler.Load() || len(i.GetIndexer().GetIndexers()) <= 1 {
				held = append(held, i)
			}
		}
	}
	return held
}

// hasStopped is false for a cache that the adapter cannot see into.
func (c *followedCache) hasStopped() bool {
	return len(c.maps) > 0 && !slices.ContainsFunc(c.maps, func(m informerMapFields) bool { return !m.hasStopped() })
}

// reportUnmapped shows in the log and the status why the cache can make no informer for
// a key, once for all who ask. A nil error withdraws the report.
func (c *followedCache) reportUnmapped(ctx context.Context, key informerKey, err error) {
	problem := scope.CacheProblem{Resource: key.kind.GroupKind().String(), Reason: "Unavailable", Err: err}
	if meta.IsNoMatchError(err) {
		problem.Reason, problem.Err = "NotFound", fmt.Errorf("%w: install its CustomResourceDefinition", err)
	}

	c.mu.Lock()
	clearReport, reported := c.unmapped[key]
	switch {
	case err == nil && reported:
		clearReport()
		delete(c.unmapped, key)
	case err != nil && !reported:
		c.unmapped[key] = scope.ReportCache(ctx, problem)
	}
	c.mu.Unlock()

	if err != nil && !reported {
		klog.FromContext(ctx).Error(problem.Err, "Cannot watch a kind, so its controllers will wait", "kind", problem.Resource)
	}
}
