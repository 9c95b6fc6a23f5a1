package ctrlruntime

import (
	"cmp"
	"context"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stepdown/stepdown/internal/scope"
)

// A cacheView is the manager's cache as the manager or one group sees it. It is what
// GetCache returns, and what the manager's client reads from. It lets no read through to
// an informer that is not current, and records who uses each informer.
type cacheView struct {
	cache.Cache
	caches *caches
}

func (c *cacheView) Get(ctx context.Context, key client.ObjectKey, obj client.Object, opts ...client.GetOption) error {
	if err := c.beforeRead(ctx, c.keyOf(obj), key.Namespace); err != nil {
		return err
	}
	return c.Cache.Get(ctx, key, obj, opts...)
}

func (c *cacheView) List(ctx context.Context, list client.ObjectList, opts ...client.ListOption) error {
	key := c.keyOf(list)
	key.kind.Kind = strings.TrimSuffix(key.kind.Kind, "List")
	if err := c.beforeRead(ctx, key, new(client.ListOptions).ApplyOptions(opts).Namespace); err != nil {
		return err
	}
	return c.Cache.List(ctx, list, opts...)
}

func (c *cacheView) keyOf(obj runtime.Object) informerKey { return keyOf(obj, c.caches.own.scheme) }

// beforeRead is the gate. It waits for the informers that the read may touch. If the
// server keeps refusing one, it fails, so that the worker is free for other items.
func (c *cacheView) beforeRead(ctx context.Context, key informerKey, namespace string) error {
	// All groups share the manager's client, so only the context tells whose read it is.
	if err := c.caches.users.use(ctx, cmp.Or(c.caches.user, scope.GroupOf(ctx).Name()), key); err != nil {
		return err
	}
	for _, i := range c.caches.own.informersOf(key) {
		if its := i.Namespace(); namespace != "" && its != "" && its != namespace {
			continue
		}
		// If the informer is removed meanwhile, the read starts another.
		if err := i.BeforeRead(ctx); err != nil && !i.IsStopped() {
			return err
		}
	}
	return nil
}

func (c *cacheView) GetInformer(ctx context.Context, obj client.Object, opts ...cache.InformerGetOption) (cache.Informer, error) {
	return c.handOut(ctx, c.keyOf(obj), opts, func(opts ...cache.InformerGetOption) (cache.Informer, error) {
		return c.Cache.GetInformer(ctx, obj, opts...)
	})
}

func (c *cacheView) GetInformerForKind(ctx context.Context, kind schema.GroupVersionKind, opts ...cache.InformerGetOption) (cache.Informer, error) {
	return c.handOut(ctx, informerKey{kind, typed}, opts, func(opts ...cache.InformerGetOption) (cache.Informer, error) {
		return c.Cache.GetInformerForKind(ctx, kind, opts...)
	})
}

// handOut gives the program an informer. During the setup of the manager or of a group
// the call does not wait for it to sync, and the runnables do.
func (c *cacheView) handOut(ctx context.Context, key informerKey, opts []cache.InformerGetOption, get func(...cache.InformerGetOption) (cache.Informer, error)) (cache.Informer, error) {
	// The call that may block comes second, so that WaitForCacheSync knows of the informer meanwhile.
	informer, err := c.caches.request(ctx, key, func() (cache.Informer, error) { return get(cache.BlockUntilSynced(false)) })
	if err != nil || c.caches.hold(key) && c.caches.parent != nil {
		return informer, err
	}
	return get(opts...)
}

func (c *cacheView) IndexField(ctx context.Context, obj client.Object, field string, extract client.IndexerFunc) error {
	if err := c.request(ctx, obj); err != nil {
		return err
	}
	return c.Cache.IndexField(ctx, obj, field, extract)
}

// request starts an informer that the program will not use directly.
func (c *cacheView) request(ctx context.Context, obj client.Object) error {
	_, err := c.caches.request(ctx, c.keyOf(obj), func() (cache.Informer, error) {
		return c.Cache.GetInformer(ctx, obj, cache.BlockUntilSynced(false))
	})
	return err
}

func (c *cacheView) RemoveInformer(ctx context.Context, obj client.Object) error {
	c.caches.mu.Lock()
	delete(c.caches.requested, c.keyOf(obj)) // before the start, nothing else would end the wait for it
	c.caches.mu.Unlock()
	return c.caches.users.remove(ctx, obj)
}

// WaitForCacheSync waits neither for the informers of other groups, nor for a kind that
// is in trouble, unless the program uses its informer directly. Readiness checks and Kind
// sources call it, whichever kinds they need.
func (c *cacheView) WaitForCacheSync(ctx context.Context) bool {
	select {
	case <-c.caches.synced:
	case <-ctx.Done():
		return false
	}
	c.caches.awaitUsed(ctx, func(error) {})
	return awaitCurrent(ctx, c.caches.heldOf(c.caches.own)) == nil && ctx.Err() == nil
}
