package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// theManager stands for every user of an informer that is not a group. Its uses never end.
const theManager = ""

// informerUsers knows who uses each informer of the manager's cache. Each user waits only
// for its own, and an informer stops when its last user has gone.
type informerUsers struct {
	cache *followedCache

	// seesAll is false for a cache of the program's own type. The adapter does not see
	// who reads that, so it stops none of its informers.
	seesAll bool

	mu sync.RWMutex
	// byUser has the manager and each group that is not idle. The informer is nil for a
	// key that the user has only read, because a read does its own waiting.
	byUser map[string]map[informerKey]cache.Informer
	count  map[informerKey]int

	// indexing is held while an index is added. Take it before mu.
	indexing sync.Mutex
	indexes  map[informerKey]map[string]*index
}

func newInformerUsers(c *followedCache) *informerUsers {
	return &informerUsers{
		cache: c, seesAll: isStock(c.inner),
		byUser: map[string]map[informerKey]cache.Informer{theManager: {}}, count: map[informerKey]int{}, indexes: map[informerKey]map[string]*index{},
	}
}

func (u *informerUsers) addGroup(name string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.byUser[name] == nil {
		u.byUser[name] = map[informerKey]cache.Informer{}
	}
}

func (u *informerUsers) of(user string) map[informerKey]cache.Informer {
	u.mu.RLock()
	defer u.mu.RUnlock()
	return maps.Clone(u.byUser[user])
}

// use must be called before the informer is asked for. It fails for a request that a
// stopped group has left behind, which would otherwise start the informer again.
func (u *informerUsers) use(ctx context.Context, user string, key informerKey) error {
	u.mu.RLock()
	_, known := u.byUser[user][key]
	u.mu.RUnlock()
	if known {
		return nil
	}

	u.mu.Lock()
	defer u.mu.Unlock()
	if u.byUser[user] == nil {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		user = theManager // this is no leftover, so it outlives the group on purpose
	}
	if _, known := u.byUser[user][key]; !known {
		u.byUser[user][key] = nil
		u.count[key]++
	}
	return nil
}

// request is use for an informer that the user is going to wait for. get must not block.
func (u *informerUsers) request(ctx context.Context, user string, key informerKey, get func() (cache.Informer, error)) (cache.Informer, error) {
	if err := u.use(ctx, user, key); err != nil {
		return nil, err
	}
	informer, err := get()
	if err != nil {
		return nil, err
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if _, stillUses := u.byUser[user][key]; stillUses {
		u.byUser[user][key] = informer
	}
	return informer, nil
}

// remove is the cache's RemoveInformer.
func (u *informerUsers) remove(ctx context.Context, obj client.Object) error {
	u.indexing.Lock()
	defer u.indexing.Unlock()
	u.mu.Lock()
	defer u.mu.Unlock()
	if err := u.cache.inner.RemoveInformer(ctx, obj); err != nil {
		return err
	}
	key := keyOf(obj, u.cache.scheme)
	delete(u.indexes, key)
	for _, uses := range u.byUser {
		if uses[key] != nil {
			uses[key] = nil
		}
	}
	return nil
}

// removeGroup gives up the group's indexes, and stops the informers that only it has used.
func (u *informerUsers) removeGroup(ctx context.Context, name string) error {
	u.indexing.Lock()
	defer u.indexing.Unlock()
	u.mu.Lock() // held throughout, so that nobody gets an informer that is about to stop
	defer u.mu.Unlock()
	defer delete(u.byUser, name)

	var errs []error
	for key := range u.byUser[name] {
		for _, i := range u.indexes[key] {
			if i.owner != nil && i.owner.group.Name() == name {
				i.owner = nil
			}
		}
		if u.count[key]--; u.count[key] > 0 {
			continue
		}
		delete(u.count, key)
		u.cache.reportUnmapped(ctx, key, nil)
		if obj := u.exampleOf(key); obj != nil && u.seesAll {
			delete(u.indexes, key)
			if err := u.cache.inner.RemoveInformer(ctx, obj); err != nil {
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
		made, _ := u.cache.scheme.New(key.kind)
		obj, _ = made.(client.Object)
	}
	if obj == nil || key.kind.Empty() {
		return nil
	}
	obj.GetObjectKind().SetGroupVersionKind(key.kind)
	return obj
}
