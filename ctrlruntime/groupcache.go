package ctrlruntime

import (
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stepdown/stepdown/internal/scope"
)

// A groupCache is a group's view of the manager's cache. It records which informers
// the group uses, and lets each call of the setup function add the same indexes.
type groupCache struct {
	cache.Cache
	manager *groupManager
}

func (c *groupCache) Get(ctx context.Context, key client.ObjectKey, obj client.Object, opts ...client.GetOption) error {
	return c.Cache.Get(scope.WithGroup(ctx, c.manager.group), key, obj, opts...)
}

func (c *groupCache) List(ctx context.Context, list client.ObjectList, opts ...client.ListOption) error {
	return c.Cache.List(scope.WithGroup(ctx, c.manager.group), list, opts...)
}

func (c *groupCache) IndexField(ctx context.Context, obj client.Object, field string, extract client.IndexerFunc) error {
	users := c.manager.shared.users
	key := users.keyOf(obj)
	if err := users.use(ctx, c.manager.group.Name(), key); err != nil {
		return err
	}
	values := func(obj any) ([]string, error) { return extract(obj.(client.Object)), nil } // the cache has checked the type
	return users.addIndex(c.manager, key, "field:"+field, values, func(current toolscache.IndexFunc) error {
		return users.cache.inner.IndexField(ctx, obj, field, func(obj client.Object) []string {
			values, _ := current(obj) // a field's function has no error to return
			return values
		})
	})
}

func (c *groupCache) GetInformer(ctx context.Context, obj client.Object, opts ...cache.InformerGetOption) (cache.Informer, error) {
	users := c.manager.shared.users
	return c.informer(ctx, users.keyOf(obj), opts, func(opts []cache.InformerGetOption) (cache.Informer, error) {
		return users.cache.inner.GetInformer(ctx, obj, opts...)
	})
}

func (c *groupCache) GetInformerForKind(ctx context.Context, kind schema.GroupVersionKind, opts ...cache.InformerGetOption) (cache.Informer, error) {
	return c.informer(ctx, informerKey{kind, typed}, opts, func(opts []cache.InformerGetOption) (cache.Informer, error) {
		return c.manager.shared.users.cache.inner.GetInformerForKind(ctx, kind, opts...)
	})
}

// informer treats a request during the setup as the manager treats one before its
// start: the call does not wait for the informer to sync, and the runnables do.
func (c *groupCache) informer(ctx context.Context, key informerKey, opts []cache.InformerGetOption, get func([]cache.InformerGetOption) (cache.Informer, error)) (cache.Informer, error) {
	m := c.manager
	if err := m.shared.users.use(ctx, m.group.Name(), key); err != nil {
		return nil, err
	}
	inSetup := !m.runnables.caches.running.Load()
	if inSetup {
		opts = append(slices.Clone(opts), cache.BlockUntilSynced(false))
	}
	informer, err := get(opts)
	if err != nil {
		return nil, err
	}
	if inSetup {
		m.runnables.caches.hold(informer)
	}
	return &groupInformer{informer, m, key}, nil
}

// A groupInformer removes the handlers that a group adds when that group stops.
type groupInformer struct {
	cache.Informer
	manager *groupManager
	key     informerKey
}

func (i *groupInformer) AddEventHandler(handler toolscache.ResourceEventHandler) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{})
}

func (i *groupInformer) AddEventHandlerWithResyncPeriod(handler toolscache.ResourceEventHandler, period time.Duration) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{ResyncPeriod: &period})
}

func (i *groupInformer) AddEventHandlerWithOptions(handler toolscache.ResourceEventHandler, opts toolscache.HandlerOptions) (toolscache.ResourceEventHandlerRegistration, error) {
	registration, err := i.Informer.AddEventHandlerWithOptions(handler, opts)
	if err == nil {
		i.manager.onStop(func() { _ = i.RemoveEventHandler(registration) }) // fails only for another informer's registration
	}
	return registration, err
}

func (i *groupInformer) AddIndexers(indexers toolscache.Indexers) error {
	for name, extract := range indexers {
		err := i.manager.shared.users.addIndex(i.manager, i.key, name, extract, func(current toolscache.IndexFunc) error {
			return i.Informer.AddIndexers(toolscache.Indexers{name: current})
		})
		if err != nil {
			return err
		}
	}
	return nil
}
