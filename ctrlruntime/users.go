package ctrlruntime

import (
	"context"
	"maps"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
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
	// byUser has the manager, and each group that is not idle.
	byUser map[string]sets.Set[informerKey]

	// indexing is held while an index is added, which calls the program. Take it before mu.
	indexing sync.Mutex
	indexes  map[informerKey]map[string]*index
}

func newInformerUsers(c *followedCache) *informerUsers {
	return &informerUsers{
		cache: c, seesAll: isStock(c.inner),
		byUser: map[string]sets.Set[informerKey]{theManager: {}}, indexes: map[informerKey]map[string]*index{},
	}
}

func (u *informerUsers) addGroup(name string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.byUser[name] == nil {
		u.byUser[name] = sets.New[informerKey]()
	}
}

// informersOf returns the running informers that user has used.
func (u *informerUsers) informersOf(user string) (used []*informer) {
	if user == theManager && !u.seesAll {
		return u.cache.informers()
	}
	u.mu.RLock()
	defer u.mu.RUnlock()
	for key := range u.byUser[user] {
		used = append(used, u.cache.informersOf(key)...)
	}
	return used
}

// use must be called before the informer is asked for. It fails for a request that a
// stopped group has left behind, which would otherwise start the informer again.
func (u *informerUsers) use(ctx context.Context, user string, key informerKey) error {
	u.mu.RLock()
	known := u.byUser[user].Has(key)
	u.mu.RUnlock()
	if known { // as it is for nearly every read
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
	u.byUser[user].Insert(key)
	return nil
}

// remove is the cache's RemoveInformer. The indexes go with the informer.
func (u *informerUsers) remove(ctx context.Context, obj client.Object) error {
	u.indexing.Lock()
	defer u.indexing.Unlock()
	delete(u.indexes, keyOf(obj, u.cache.scheme))
	return u.cache.inner.RemoveInformer(ctx, obj)
}

// removeGroup gives up the group's indexes, and stops the informers that only it has used.
// ctx supplies only values.
func (u *informerUsers) removeGroup(ctx context.Context, name string) {
	ctx = context.WithoutCancel(ctx)
	u.indexing.Lock()
	defer u.indexing.Unlock()
	u.mu.Lock() // held throughout, so that nobody gets an informer that is about to stop
	defer u.mu.Unlock()

	unused := u.byUser[name]
	delete(u.byUser, name)
	for key := range unused {
		for _, i := range u.indexes[key] {
			if i.owner != nil && i.owner.group.Name() == name {
				i.owner = nil // it stays for as long as others keep the informer running
			}
		}
	}
	for _, uses := range u.byUser {
		maps.DeleteFunc(unused, func(key informerKey, _ sets.Empty) bool { return uses.Has(key) })
	}
	for key := range unused {
		u.cache.reportUnmapped(ctx, key, nil)
		// There is no example if the cache could never make the informer.
		if example, ok := u.cache.examples.LoadAndDelete(key); ok && u.seesAll {
			delete(u.indexes, key)
			if err := u.cache.inner.RemoveInformer(ctx, example.(client.Object)); err != nil {
				klog.FromContext(ctx).Error(err, "Cannot stop an informer of a group", "group", name, "kind", key.kind.GroupKind())
			}
		}
	}
}
