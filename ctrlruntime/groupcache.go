package ctrlruntime

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// A groupCache is a group's view of the manager's cache. Unlike the manager, a group is
// set up many times and can stop, so its indexes need an owner and its handlers an end.
type groupCache struct {
	*cacheView
	run *groupManager
}

func (c *groupCache) IndexField(ctx context.Context, obj client.Object, field string, extract client.IndexerFunc) error {
	if err := c.request(ctx, obj); err != nil {
		return err
	}
	values := func(obj any) ([]string, error) { return extract(obj.(client.Object)), nil } // the cache has checked the type
	return c.caches.users.addIndex(c.run, c.keyOf(obj), "field:"+field, values, func(current toolscache.IndexFunc) error {
		return c.Cache.IndexField(ctx, obj, field, func(obj client.Object) []string {
			values, _ := current(obj) // a field's function has no error to return
			return values
		})
	})
}

func (c *groupCache) GetInformer(ctx context.Context, obj client.Object, opts ...cache.InformerGetOption) (cache.Informer, error) {
	informer, err := c.cacheView.GetInformer(ctx, obj, opts...)
	if err != nil {
		return nil, err
	}
	return &groupInformer{informer, c.run, c.keyOf(obj)}, nil
}

func (c *groupCache) GetInformerForKind(ctx context.Context, kind schema.GroupVersionKind, opts ...cache.InformerGetOption) (cache.Informer, error) {
	informer, err := c.cacheView.GetInformerForKind(ctx, kind, opts...)
	if err != nil {
		return nil, err
	}
	return &groupInformer{informer, c.run, informerKey{kind, typed}}, nil
}

// A groupInformer removes the handlers that a group adds when that group stops.
type groupInformer struct {
	cache.Informer
	run *groupManager
	key informerKey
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
		i.run.group.Defer(func() { _ = i.RemoveEventHandler(registration) }) // fails only for another informer's registration
	}
	return registration, err
}

func (i *groupInformer) AddIndexers(indexers toolscache.Indexers) error {
	for name, extract := range indexers {
		err := i.run.cache.caches.users.addIndex(i.run, i.key, name, extract, func(current toolscache.IndexFunc) error {
			return i.Informer.AddIndexers(toolscache.Indexers{name: current})
		})
		if err != nil {
			return err
		}
	}
	return nil
}
