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

	// These are zero if the adapter cannot see into the cache.
	parts  []informerMapFields
	server string

	// followed is true once the adapter knows that it is given the cache's informers.
	followed atomic.Bool

	// inSetup is true until the manager or the group that the cache belongs to starts.
	inSetup *atomic.Bool

	// ctx is that of the goroutine that runs the cache. It is nil until the start.
	ctx atomic.Pointer[context.Context]

	// returned is true once the runnable that runs the cache has returned.
	returned atomic.Bool

	// examples has an object for each informerKey, which is what RemoveInformer takes.
	examples sync.Map

	mu      sync.RWMutex
	running map[informerKey][]*informer
	// unmapped has, for each kind that the cache can make no informer for, the
	// function that clears the report of it.
	unmapped map[informerKey]func()
}

func newFollowedCache(name string, inSetup *atomic.Bool) *followedCache {
	return &followedCache{name: name, inSetup: inSetup, running: map[informerKey][]*informer{}, unmapped: map[informerKey]func(){}}
}

// following returns a NewInformer option whose informers are followed.
func (c *followedCache) following(newInformer newInformerFunc) newInformerFunc {
	return func(lw toolscache.ListerWatcher, example runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
		key := keyOf(example, c.scheme)
		c.examples.Store(key, example.DeepCopyObject()) // the original is a reader's
		i := c.follow(newInformer(lw, example, resync, indexers), key)
		// Through the wrapper, the handler also tells it of objects that cannot be decoded.
		_ = i.SetWatchErrorHandlerWithContext(toolscache.DefaultWatchErrorHandler) // which fails only after the start
		return i
	}
}

// follow wraps an informer that has not been started.
func (c *followedCache) follow(plain toolscache.SharedIndexInformer, key informerKey) toolscache.SharedIndexInformer {
	if _, followed := plain.(*informer); followed {
		return plain
	}
	c.followed.Store(true)
	return &informer{Informer: catchup.Wrap(plain), cache: c, key: key, early: c.inSetup.Load()}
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

// hasStopped looks at the informers too, since a runnable may leave its cache running.
func (c *followedCache) hasStopped() bool { return c.returned.Load() && len(c.informers()) == 0 }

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
