package catchup

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/tap"
)

// A diff is how a store differs from a list. The store keeps changing while the diff is in
// use, and each difference is struck off when the store has overcome it.
//
// It is not enough to wait for the store to reach the list's version: on a quiet resource
// that takes a bookmark, which comes once a minute at best, and it would not reveal a lost
// event. Nor is it enough to wait for the newest listed object, which would miss a deletion.
type diff struct {
	store cache.Store
	// version is that of the list, and before is the store's from before the list.
	version, before string
	horizon         horizon
	listed          int

	// unlisted begins as the version of each object that the store held before the list,
	// and loses each object that the list turns out to have.
	unlisted map[cache.ObjectName]string
	// pending has the listed objects that the store did not hold at their listed version.
	pending []entry
}

type entry struct{ key, version string }

// A horizon lets a second comparison end, however fast the objects change and however slow
// the watch is. The zero value is for a first comparison.
type horizon struct {
	// version is that of an earlier list of the same check, and the store has been seen to
	// reach it. Later writes came after the win, so the comparison need not wait for them.
	version string
	// suspects are the objects that the store lacked then. They are waited for at any version.
	suspects []entry
}

func (h horizon) isSet() bool { return h.version != "" }

func (h horizon) excuses(name cache.ObjectName, version string) bool {
	return tap.IsBefore(h.version, version) && !slices.ContainsFunc(h.suspects, func(e entry) bool { return e.key == name.String() })
}

// A verdict is what a diff says about its store.
type verdict int

const (
	// lagging means that the store has not got as far as the list yet.
	lagging verdict = iota
	current
	// wrong means that the store's watch will never put it right.
	wrong
	// unsure means that the store is past the list, and lacks some of its objects. Either
	// they were deleted after the list, or their events were lost. Another list will tell.
	unsure
)

func newDiff(store cache.Store, before string, h horizon) *diff {
	items := store.List()
	d := &diff{store: store, before: before, horizon: h, unlisted: make(map[cache.ObjectName]string, len(items))}
	for _, item := range items {
		if object, err := meta.Accessor(item); err == nil { // an informer stores nothing else
			d.unlisted[cache.MetaObjectToName(object)] = object.GetResourceVersion()
		}
	}
	return d
}

// add is the visitor for the list.
func (d *diff) add(name cache.ObjectName, version string) {
	held, exists := d.unlisted[name]
	delete(d.unlisted, name)
	d.listed++
	switch {
	case exists && held == version:
	case d.horizon.excuses(name, version):
	case exists && held == "" && d.horizon.isSet():
		// A transform has dropped the version, so all that can be checked is that it is there.
	default:
		d.pending = append(d.pending, entry{name.String(), version})
	}
}

// isAhead reports whether the store had a version that the server has not reached. Its watch
// would then skip events, even if it agrees with the list now.
//
// Where several servers share one SQL database, an empty list can have a version that is a
// second old. That may cost one rebuild, but must not cause one after another.
func (d *diff) isAhead() bool {
	return tap.IsBefore(d.version, d.before) && (d.listed > 0 || !d.horizon.isSet())
}

// judge gives the verdict as of now.
func (d *diff) judge() verdict {
	// The version is read first, so that all it covers is in the store by the time that we look.
	reached := d.store.LastStoreSyncResourceVersion()
	var lost, missing bool

	d.pending = slices.DeleteFunc(d.pending, func(e entry) bool {
		stored, exists := d.storedVersion(e.key)
		switch {
		case exists && (stored == e.version || tap.IsBefore(d.version, stored)):
			return true
		case !tap.AtLeast(reached, e.version):
			// Its event is still to come.
		case exists && stored == "":
			// There is no version to compare. Only a rebuild can settle it.
		case exists:
			lost = true
		case !d.horizon.isSet() && tap.IsBefore(d.version, d.store.LastStoreSyncResourceVersion()):
			missing = true // it may have been deleted after the list
		default:
			// Either the store has seen nothing after the list, or it lacked the object
			// before this list too. No deletion explains that.
			lost = true
		}
		return false
	})

	// What the list lacks was deleted before it. With a horizon, the store has already been
	// found to have every deletion that matters.
	for name := range d.unlisted {
		stored, exists := d.storedVersion(name.String())
		if !exists || tap.IsBefore(d.version, stored) || d.horizon.isSet() {
			delete(d.unlisted, name)
		} else if tap.AtLeast(reached, d.version) {
			lost = true
		}
	}

	switch {
	case lost:
		return wrong
	case len(d.pending) == 0 && len(d.unlisted) == 0:
		return current
	case missing && len(d.unlisted) == 0 && tap.AtLeast(reached, d.version):
		return unsure
	}
	return lagging
}

func (d *diff) storedVersion(key string) (version string, exists bool) {
	item, exists, _ := d.store.GetByKey(key) // a store in memory cannot fail
	return versionOf(item), exists
}

// isShortOfList reports whether the store's version is known to be below the list's.
func (d *diff) isShortOfList() bool {
	return tap.IsBefore(d.store.LastStoreSyncResourceVersion(), d.version)
}

// describe names a difference.
func (d *diff) describe() error {
	if len(d.pending) == 0 {
		return fmt.Errorf("it holds %d objects that have been deleted", len(d.unlisted))
	}
	first := d.pending[0].key
	if version, exists := d.storedVersion(first); exists && version == "" {
		return fmt.Errorf("its copy of %q has no resourceVersion: keep that field in the informer's transform", first)
	}
	return fmt.Errorf("it is behind on %d of %d objects, such as %q", len(d.pending), d.listed, first)
}

// versionOf takes an item of a store, which has no type.
func versionOf(item any) string {
	object, err := meta.Accessor(item)
	if err != nil {
		return ""
	}
	return object.GetResourceVersion()
}
