package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
)

// theManager stands for every user of an informer that is not a group.
const theManager = ""

// A form is one of the ways in which a cache can hold a kind. Each has its own informer.
type form int

const (
	typed form = iota
	untyped
	metadataOnly
)

func formOf(obj runtime.Object) form {
	switch obj.(type) {
	case runtime.Unstructured:
		return untyped
	case *metav1.PartialObjectMetadata, *metav1.PartialObjectMetadataList:
		return metadataOnly
	}
	return typed
}

type informerKey struct {
	kind schema.GroupVersionKind
	form form
}

// informerUsers knows which groups use each informer of the manager's cache, and stops
// an informer when the last of them has gone, unless anything else has ever used it.
type informerUsers struct {
	cache  *followedCache
	scheme *runtime.Scheme

	// seesAll is false for a cache of the program's own type. The adapter does not see
	// who reads that, so it stops none of its informers.
	seesAll bool

	mu     sync.RWMutex
	byKey  map[informerKey]sets.Set[string]
	groups sets.Set[string] // those that are not idle

	// indexing is held while an index is added, which can take a discovery request.
	// Take it before mu.
	indexing sync.Mutex
	indexes  map[informerKey]map[string]*index
}

func newInformerUsers(c *followedCache, scheme *runtime.Scheme) *informerUsers {
	return &informerUsers{
		cache: c, scheme: scheme, seesAll: isStock(c.inner),
		byKey: map[informerKey]sets.Set[string]{}, groups: sets.New[string](), indexes: map[informerKey]map[string]*index{},
	}
}

func (u *informerUsers) keyOf(obj client.Object) informerKey {
	kind, _ := apiutil.GVKForObject(obj, u.scheme) // the cache reports a type that is not registered
	return informerKey{kind, formOf(obj)}
}

func (u *informerUsers) addGroup(name string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.groups.Insert(name)
}

// keep records a use that never ends.
func (u *informerUsers) keep(key informerKey) {
	_ = u.use(context.Background(), theManager, key) // fails only for a group
}

// use must be called before the informer is asked for. It fails for a request that a
// stopped group has left behind, which would otherwise start the informer again.
func (u *informerUsers) use(ctx context.Context, group string, key informerKey) error {
	u.mu.RLock()
	known := u.byKey[key].HasAny(theManager, group)
	u.mu.RUnlock()
	if known {
		return nil
	}

	u.mu.Lock()
	defer u.mu.Unlock()
	if group != theManager && !u.groups.Has(group) {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		group = theManager
	}
	if u.byKey[key] == nil {
		u.byKey[key] = sets.New[string]()
	}
	u.byKey[key].Insert(group)
	return nil
}

// remove is the cache's RemoveInformer.
func (u *informerUsers) remove(ctx context.Context, obj client.Object) error {
	u.indexing.Lock()
	defer u.indexing.Unlock()
	return u.removeLocked(ctx, obj)
}

func (u *informerUsers) removeLocked(ctx context.Context, obj client.Object) error {
	if err := u.cache.inner.RemoveInformer(ctx, obj); err != nil {
		return err
	}
	delete(u.indexes, u.keyOf(obj))
	return nil
}

// removeGroup stops the informers that only this group has used.
func (u *informerUsers) removeGroup(ctx context.Context, name string) error {
	u.indexing.Lock()
	defer u.indexing.Unlock()
	u.mu.Lock() // held throughout, so that nobody gets an informer that is about to stop
	defer u.mu.Unlock()
	u.groups.Delete(name)

	var errs []error
	for key, users := range u.byKey {
		for _, i := range u.indexes[key] {
			if i.owner != nil && i.owner.group.Name() == name {
				i.owner = nil
			}
		}
		if users.Delete(name).Len() > 0 || !u.seesAll {
			continue
		}
		delete(u.byKey, key)
		u.cache.clearUnmapped(key.kind.GroupKind().String())
		if obj := u.exampleOf(key); obj != nil {
			if err := u.removeLocked(ctx, obj); err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", key.kind.GroupKind(), err))
			}
		}
	}
	return errors.Join(errs...)
}

// exampleOf returns nil for a key that can have no informer.
func (u *informerUsers) exampleOf(key informerKey) client.Object {
	var obj client.Object
	switch key.form {
	case untyped:
		obj = &unstructured.Unstructured{}
	case metadataOnly:
		obj = &metav1.PartialObjectMetadata{}
	case typed:
		made, _ := u.scheme.New(key.kind)
		obj, _ = made.(client.Object)
	}
	if obj == nil || key.kind.Empty() {
		return nil
	}
	obj.GetObjectKind().SetGroupVersionKind(key.kind)
	return obj
}
