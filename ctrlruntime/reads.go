package ctrlruntime

import (
	"context"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/stepdown/stepdown/internal/scope"
)

// A managerCache is what GetCache returns, and what the manager's client reads
// from. It keeps trouble with one kind from holding up those who use another.
type managerCache struct {
	cache.Cache
	followed *followedCache
	scheme   *runtime.Scheme
	users    *informerUsers
}

func (c *managerCache) Get(ctx context.Context, key client.ObjectKey, obj client.Object, opts ...client.GetOption) error {
	if err := c.awaitCurrent(ctx, obj, ""); err != nil {
		return err
	}
	return c.Cache.Get(ctx, key, obj, opts...)
}

func (c *managerCache) List(ctx context.Context, list client.ObjectList, opts ...client.ListOption) error {
	if err := c.awaitCurrent(ctx, list, "List"); err != nil {
		return err
	}
	return c.Cache.List(ctx, list, opts...)
}

// awaitCurrent fails a read whose kind stays behind the server, so that the worker
// is free for other items. A read of a kind that has never synced is left to wait,
// because programs rely on that at start-up.
func (c *managerCache) awaitCurrent(ctx context.Context, obj runtime.Object, kindSuffix string) error {
	kind, _ := apiutil.GVKForObject(obj, c.scheme) // the read itself reports a type that is not registered
	if kind.Empty() {
		return nil
	}
	kind.Kind = strings.TrimSuffix(kind.Kind, kindSuffix)
	if err := c.users.use(ctx, scope.GroupOf(ctx).Name(), informerKey{kind, formOf(obj)}); err != nil {
		return err
	}
	// If one of the kind's informers is current, the read may be for that one. If it is
	// not, the cache makes it wait.
	informers := c.followed.informersOf(kind)
	if slices.ContainsFunc(informers, (*informer).HasSynced) {
		return nil
	}
	for _, i := range informers {
		if i.Informer.HasSynced() {
			return i.AwaitCurrent(ctx)
		}
	}
	return nil
}

// Whoever gets an informer or an index from the manager's own cache may rely on it for
// ever, so the next three methods keep any group from stopping that informer.

func (c *managerCache) GetInformer(ctx context.Context, obj client.Object, opts ...cache.InformerGetOption) (cache.Informer, error) {
	c.users.keep(c.users.keyOf(obj))
	return c.Cache.GetInformer(ctx, obj, opts...)
}

func (c *managerCache) GetInformerForKind(ctx context.Context, kind schema.GroupVersionKind, opts ...cache.InformerGetOption) (cache.Informer, error) {
	c.users.keep(informerKey{kind, typed})
	return c.Cache.GetInformerForKind(ctx, kind, opts...)
}

func (c *managerCache) IndexField(ctx context.Context, obj client.Object, field string, extract client.IndexerFunc) error {
	c.users.keep(c.users.keyOf(obj))
	return c.Cache.IndexField(ctx, obj, field, extract)
}

func (c *managerCache) RemoveInformer(ctx context.Context, obj client.Object) error {
	return c.users.remove(ctx, obj)
}

// WaitForCacheSync does not wait for a kind that is in trouble, unless the program
// uses its informer directly. Readiness checks and Kind sources call it, whichever
// kinds they need.
func (c *managerCache) WaitForCacheSync(ctx context.Context) bool {
	return c.followed.awaitReady(ctx, func(error) {}) == nil && c.followed.awaitHeld(ctx)
}
