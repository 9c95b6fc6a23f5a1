package catchup

import (
	"fmt"
	"hash/maphash"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"
)

// A diff is how a store differs from a list. The store keeps changing while the
// diff is in use.
//
// It is not enough to wait for the store to reach the list's version: on a quiet
// resource that takes a bookmark, which comes once a minute at best. Nor is it
// enough to wait for the newest listed object, which would miss a deletion.
type diff struct {
	store cache.Store
	// version is that of the list, and before is the store's from before the list.
	version, before string
	// listed has a hash of each key in the list, which takes less memory than the key.
	listed []uint64
	seed   maphash.Seed
	// pending holds the entries that the store has not been seen to hold.
	pending []entry
}

type entry struct{ key, version string }

// A verdict is what a diff says about its store.
type verdict int

const (
	// lagging means that the store has not got as far as the list yet.
	lagging verdict = iota
	current
	// wrong means that the store contradicts a part of the list that its version
	// claims to cover.
	wrong
	// unsure means that the store is past the list and lacks some of its objects.
	// Either they were deleted after the list, or their events were lost.
	unsure
)

func newDiff(store cache.Store) *diff {
	return &diff{store: store, before: store.LastStoreSyncResourceVersion(), seed: maphash.MakeSeed()}
}

// add is the visitor for the list.
func (d *diff) add(key, version string) {
	d.listed = append(d.listed, maphash.String(d.seed, key))
	if stored, exists := d.storedVersion(key); !exists || stored != version {
		d.pending = append(d.pending, entry{key, version})
	}
}

// judge gives the verdict as of now. suspects are the entries that an earlier
// diff was unsure about, or nil if there was none.
func (d *diff) judge(suspects sets.Set[entry]) verdict {
	// The version is read first, so that all it covers is in the store by the time
	// that we look.
	reached := d.store.LastStoreSyncResourceVersion()
	covers, outdated := atLeast(reached, d.version), false
	d.pending = slices.DeleteFunc(d.pending, func(e entry) bool {
		switch stored, exists := d.storedVersion(e.key); {
		case !exists:
			// Short of the list's version, it cannot have been deleted yet.
			outdated = outdated || atLeast(reached, e.version) && isBefore(d.store.LastStoreSyncResourceVersion(), d.version)
			return false
		case stored == e.version:
			return true
		case stored == "": // a transform has dropped the version, so only the store's own counts
			return covers
		case isBefore(d.version, stored):
			return true
		}
		outdated = outdated || atLeast(reached, e.version)
		return false
	})

	switch {
	case outdated:
		return wrong
	case !covers && len(d.pending) == 0 && len(d.store.ListKeys()) == len(d.listed) && !d.hasUnlisted(covers):
		return current
	case !covers:
		return lagging
	case d.hasUnlisted(covers):
		return wrong
	case len(d.pending) == 0:
		return current
	case d.store.LastStoreSyncResourceVersion() == d.version, slices.ContainsFunc(d.pending, suspects.Has):
		return wrong // what is missing has not been deleted
	case suspects == nil:
		return unsure
	}
	return current
}

// hasUnlisted reports whether the store holds an object that the list says is gone.
// If the store covers the list, only an object that is no newer than the list counts.
func (d *diff) hasUnlisted(covers bool) bool {
	keys := d.store.ListKeys()
	// If the store has not changed, it still holds every listed key, and the counts tell.
	if len(d.pending) == 0 && d.before != "" && d.store.LastStoreSyncResourceVersion() == d.before {
		return len(keys) != len(d.listed)
	}
	slices.Sort(d.listed)
	return slices.ContainsFunc(keys, func(key string) bool {
		if _, listed := slices.BinarySearch(d.listed, maphash.String(d.seed, key)); listed {
			return false
		}
		version, _ := d.storedVersion(key)
		return !covers || atLeast(d.version, version)
	})
}

func (d *diff) storedVersion(key string) (version string, exists bool) {
	item, exists, _ := d.store.GetByKey(key) // a store in memory cannot fail
	if !exists {
		return "", false
	}
	return versionOf(item), true
}

// comparable reports whether the store's version can be compared with the list's.
// If not, one change after the list can keep the two different for good.
func (d *diff) comparable() bool {
	_, err := resourceversion.CompareResourceVersion(d.store.LastStoreSyncResourceVersion(), d.version)
	return err == nil
}

func (d *diff) String() string {
	if len(d.pending) == 0 {
		return "it holds objects that have been deleted"
	}
	first := d.pending[0].key
	if version, exists := d.storedVersion(first); exists && version == "" {
		return fmt.Sprintf("its copy of %q has no resourceVersion: keep that field in the informer's transform", first)
	}
	return fmt.Sprintf("it is behind on %d of %d objects, such as %q", len(d.pending), len(d.listed), first)
}

// versionOf takes an item of a store, which has no type.
func versionOf(item any) string {
	object, err := meta.Accessor(item)
	if err != nil {
		return ""
	}
	return object.GetResourceVersion()
}

// atLeast and isBefore are both false for versions that cannot be compared.
func atLeast(version, wanted string) bool {
	order, err := resourceversion.CompareResourceVersion(version, wanted)
	return err == nil && order >= 0
}

func isBefore(version, other string) bool { return version != other && atLeast(other, version) }
