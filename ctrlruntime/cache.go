package ctrlruntime

import (
	"errors"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"

	"github.com/stepdown/stepdown/internal/catchup"
)

// A followedCache is a controller-runtime cache whose informers the adapter
// follows, so that it can catch them up and tell which of them are in trouble.
type followedCache struct {
	inner cache.Cache
	maps  []informerMapFields
	set   catchup.Set

	// primary is true for the manager's own cache.
	primary bool
	// followed is true once the adapter knows that it is given the cache's informers.
	followed       atomic.Bool
	managerStarted *atomic.Bool

	mu     sync.RWMutex
	byKind map[schema.GroupVersionKind][]*informer
	// unmapped has, for each kind that the cache can make no informer for, the
	// function that clears the report of it.
	unmapped map[string]func()
}

func newFollowedCache(managerStarted *atomic.Bool) *followedCache {
	return &followedCache{managerStarted: managerStarted, byKind: map[schema.GroupVersionKind][]*informer{}, unmapped: map[string]func(){}}
}

// follow wraps an informer that has not been started.
func (c *followedCache) follow(plain toolscache.SharedIndexInformer, key informerKey) toolscache.SharedIndexInformer {
	if _, followed := plain.(*informer); followed {
		return plain
	}
	c.followed.Store(true)
	return &informer{Informer: c.set.Follow(plain), cache: c, kind: key.kind, form: key.form, early: !c.managerStarted.Load()}
}

// takeOver follows the present and future informers of a cache that the program
// made without the adapter's options, and taps its HTTP client unless that is the
// manager's.
func (c *followedCache) takeOver(managers *http.Client) error {
	if len(c.maps) == 0 {
		return errors.New("it was not made by cache.New")
	}
	tapped := map[*http.Client]*http.Client{managers: managers}
	for _, m := range c.maps {
		if err := c.takeOverMap(m, tapped); err != nil {
			return err
		}
	}
	c.followed.Store(true)
	return nil
}

// takeOverMap keeps in tapped the tapped copy of each client that it has seen.
func (c *followedCache) takeOverMap(m informerMapFields, tapped map[*http.Client]*http.Client) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if *m.started {
		return errors.New("it was started before it was added to the manager")
	}

	client, existing := *m.httpClient, m.informers()
	if tapped[client] == nil {
		clone := *client
		var err error
		if clone.Transport, err = wrapTransport(*m.config, client, catchup.Tap); err != nil {
			return err
		}
		tapped[client] = &clone
	}
	*m.httpClient = tapped[client]
	if len(existing) > 0 && tapped[client] != client {
		// These informers hold the original client, so it has to change in place. The tap
		// leaves its other users alone.
		client.Transport = tapped[client].Transport
	}

	for _, informer := range existing {
		*informer = c.follow(*informer, informerKey{})
		if *m.onWatchError != nil {
			if err := (*informer).SetWatchErrorHandlerWithContext(*m.onWatchError); err != nil {
				return err
			}
		}
	}
	newInformer := *m.newInformer
	*m.newInformer = func(lw toolscache.ListerWatcher, example runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
		return c.follow(newInformer(lw, example, resync, indexers), informerKey{})
	}
	return nil
}

// hasStopped is false for a cache that the adapter cannot see into.
func (c *followedCache) hasStopped() bool {
	return len(c.maps) > 0 && !slices.ContainsFunc(c.maps, func(m informerMapFields) bool { return !m.hasStopped() })
}

// clearUnmapped withdraws the report that kind cannot be watched, if there is one.
func (c *followedCache) clearUnmapped(kind string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if clearReport, reported := c.unmapped[kind]; reported {
		clearReport()
		delete(c.unmapped, kind)
	}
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
