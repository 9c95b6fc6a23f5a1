package ctrlruntime

import (
	"fmt"
	"slices"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/util/sets"
	toolscache "k8s.io/client-go/tools/cache"
)

// An index is one that a group has added to an informer of the manager's cache.
//
// client-go can neither remove nor replace an index, so it lasts as long as its
// informer, which may be longer than its group. The informer therefore gets a function
// that calls the current owner's, and the index can change hands.
//
// Go cannot tell whether two functions do the same, so ownership decides. While a group
// has the index, any other that asks for its name gets an error, as the second of two
// controllers does on the stock manager.
type index struct {
	extract atomic.Pointer[toolscache.IndexFunc]

	// owner is the run of a group that asked for the index last. It is nil once that
	// group is idle.
	owner *groupManager
}

func (i *index) values(obj any) ([]string, error) { return (*i.extract.Load())(obj) }

// addIndex gives a run of a group the index of that name on an informer. It calls add
// if the informer has yet to get the index.
func (u *informerUsers) addIndex(run *groupManager, key informerKey, name string, extract toolscache.IndexFunc, add func(toolscache.IndexFunc) error) error {
	u.indexing.Lock()
	defer u.indexing.Unlock()

	i := u.indexes[key][name]
	switch {
	case i == nil:
		i = &index{}
		i.extract.Store(&extract)
		if err := add(i.values); err != nil {
			return err
		}
		if u.indexes[key] == nil {
			u.indexes[key] = map[string]*index{}
		}
		u.indexes[key][name] = i

	case i.owner == nil:
		// The last owner has stopped, and something else has kept the informer running.
		// Its entries cannot be made again, so they must be right for the new owner too.
		// The swap comes first, so that the comparison covers every older entry.
		previous := i.extract.Swap(&extract)
		if !u.agree(key, *previous, extract) {
			i.extract.Store(previous)
			return fmt.Errorf("indexer conflict: a group that has stopped left the index %q on %s with other values, and its informer is still in use: choose another name",
				name, key.kind.GroupKind())
		}

	case i.owner == run || i.owner.group.Name() != run.group.Name():
		return fmt.Errorf("indexer conflict: group %q has the index %q on %s already: choose another name, or add the index once on the manager if groups share it",
			i.owner.group.Name(), name, key.kind.GroupKind())

	default:
		// The same setup function runs again, after a term or a failure.
	}
	i.owner = run
	return nil
}

// agree reports whether two index functions give the same values for every cached object.
func (u *informerUsers) agree(key informerKey, a, b toolscache.IndexFunc) bool {
	differs := func(obj any) bool {
		ofA, errA := a(obj)
		ofB, errB := b(obj)
		return errA != nil || errB != nil || !sets.New(ofA...).Equal(sets.New(ofB...))
	}
	return !slices.ContainsFunc(u.cache.informersOf(key), func(i *informer) bool {
		return slices.ContainsFunc(i.GetStore().List(), differs)
	})
}
