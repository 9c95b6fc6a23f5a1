package catchup

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/tools/cache"
)

// A diff is how a store differs from a consistent list.
//
// Waiting for the store to reach the list's version is not enough, since on a
// quiet resource that takes a bookmark, which comes once a minute. Nor is
// waiting for the newest listed object, which misses a deletion.
type diff struct {
	store   cache.Store
	version string // of the list
	listed  int
	missing []entry
}

type entry struct{ key, version string }

// add is a visitor. It keeps only what the store lacks, which is mostly nothing.
func (g *diff) add(key, version string) {
	g.listed++
	if e := (entry{key, version}); !g.has(e) {
		g.missing = append(g.missing, e)
	}
}

func (g *diff) has(e entry) bool {
	cached, exists := g.cachedVersion(e.key)
	return exists && (cached == e.version || atLeast(cached, e.version))
}

func (g *diff) cachedVersion(key string) (version string, exists bool) {
	item, exists, _ := g.store.GetByKey(key) // a store in memory cannot fail
	if object, err := meta.Accessor(item); exists && err == nil {
		return object.GetResourceVersion(), true
	}
	return "", false
}

// closed reports whether the store has applied all that the list reflects. The
// store may change meanwhile: a key that has matched can only move on.
func (g *diff) closed() bool {
	if atLeast(g.store.LastStoreSyncResourceVersion(), g.version) {
		return true
	}
	g.missing = slices.DeleteFunc(g.missing, g.has)
	return len(g.missing) == 0 && len(g.store.ListKeys()) == g.listed
}

// ordered reports whether the store's version can be held against the list's. If
// not, a change made after the list can keep the diff open for good.
func (g *diff) ordered() bool {
	_, err := resourceversion.CompareResourceVersion(g.store.LastStoreSyncResourceVersion(), g.version)
	return err == nil
}

func (g *diff) String() string {
	if len(g.missing) == 0 {
		return "it holds objects that have been deleted"
	}
	first := g.missing[0].key
	if version, exists := g.cachedVersion(first); exists && version == "" {
		return fmt.Sprintf("its copy of %q has no resourceVersion: keep that field in the informer's transform", first)
	}
	return fmt.Sprintf("it is behind on %d of %d objects, such as %q", len(g.missing), g.listed, first)
}

func atLeast(version, wanted string) bool {
	order, err := resourceversion.CompareResourceVersion(version, wanted)
	return err == nil && order >= 0
}
