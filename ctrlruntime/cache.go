package ctrlruntime

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"

	"github.com/stepdown/stepdown/internal/catchup"
)

// syncAttempt is how long one call of a cache's own WaitForCacheSync may take.
const syncAttempt = 20 * time.Millisecond

// A followedCache is a controller-runtime cache whose informers the adapter
// follows, so that it can catch them up and tell which of them are in trouble.
type followedCache struct {
	inner cache.Cache
	set   catchup.Set

	// primary is true for the manager's own cache.
	primary bool

	mu     sync.RWMutex
	byKind map[schema.GroupVersionKind][]*informer
	// unmapped has, for each kind that the cache can make no informer for, the
	// function that clears the report of it.
	unmapped map[string]func()
}

func newFollowedCache(inner cache.Cache) *followedCache {
	return &followedCache{inner: inner, byKind: map[schema.GroupVersionKind][]*informer{}, unmapped: map[string]func(){}}
}

// follow wraps an informer that has not been started.
func (c *followedCache) follow(plain toolscache.SharedIndexInformer, kind schema.GroupVersionKind) toolscache.SharedIndexInformer {
	if _, followed := plain.(*informer); followed {
		return plain
	}
	return &informer{c.set.Follow(plain), c, kind}
}

// takeOver follows the present and future informers of a cache that the program
// made without the adapter's options, and taps its HTTP client.
func (c *followedCache) takeOver(maps []informerMapFields, tapped sets.Set[*http.Client]) error {
	if len(maps) == 0 {
		return errors.New("it was not made by cache.New")
	}
	for _, m := range maps {
		if err := c.takeOverMap(m, tapped); err != nil {
			return err
		}
	}
	return nil
}

func (c *followedCache) takeOverMap(m informerMapFields, tapped sets.Set[*http.Client]) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if *m.started {
		return errors.New("it was started before it was added to the manager")
	}

	// The client is changed in place, because the existing informers hold it too.
	// The tap leaves every other user of the client alone.
	if client := *m.httpClient; !tapped.Has(client) {
		transport, err := wrapTransport(*m.config, client, catchup.Tap)
		if err != nil {
			return err
		}
		client.Transport = transport
		tapped.Insert(client)
	}

	for _, existing := range m.informers() {
		*existing = c.follow(*existing, schema.GroupVersionKind{})
	}
	newInformer := *m.newInformer
	*m.newInformer = func(lw toolscache.ListerWatcher, example runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
		return c.follow(newInformer(lw, example, resync, indexers), schema.GroupVersionKind{})
	}
	return nil
}

// index lists i under its kind until remove is called.
func (c *followedCache) index(i *informer) (remove func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.byKind[i.kind] = append(c.byKind[i.kind], i)
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		// Readers use the slice without the lock, so it is replaced and not changed.
		c.byKind[i.kind] = slices.DeleteFunc(slices.Clone(c.byKind[i.kind]), func(other *informer) bool { return other == i })
		if len(c.byKind[i.kind]) == 0 {
			delete(c.byKind, i.kind)
		}
	}
}

// informersOf returns the running informers of a kind. There is one for each
// namespace and representation.
func (c *followedCache) informersOf(kind schema.GroupVersionKind) []*informer {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.byKind[kind]
}

// awaitSync returns once the cache has started, and each of its informers has
// synced or has a problem of its own.
func (c *followedCache) awaitSync(ctx context.Context, report func(error)) error {
	for {
		awaited := c.set.Informers()
		if err := c.set.AwaitSync(ctx, report); err != nil {
			return err
		}
		if slices.ContainsFunc(awaited, func(i *catchup.Informer) bool { return !i.HasSynced() || !i.Current() }) {
			return c.set.AwaitSync(ctx, report) // for those that have begun to run meanwhile
		}
		// Only the cache itself knows whether it has started, and of informers whose
		// goroutines have yet to begin. It is asked briefly, because it would wait for
		// ever if one of those ran into trouble.
		if c.innerHasSynced(ctx) {
			return nil
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

func (c *followedCache) innerHasSynced(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, syncAttempt)
	defer cancel()
	if c.inner.WaitForCacheSync(ctx) {
		return true
	}
	<-ctx.Done() // in case it gave up early
	return false
}
