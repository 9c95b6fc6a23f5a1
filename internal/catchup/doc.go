// Package catchup keeps informers working, and proves that they are current.
//
// # The problem
//
// A standby's informers are warm, but their watches can lag, stall or lose an
// event. If the standby wins the Lease and starts to write at once, it may act on
// data that is older than its predecessor's last write, and undo that write.
//
// # The idea
//
// After a win, compare each informer's store with a consistent list of the same
// collection, and start writing only when the two agree. The list is of metadata
// only, and is scanned as it arrives.
//
// An informer does not say what it lists. But it passes its context to every
// request, so a wrapper in the transport, the tap, can tell whose request it is.
// The tap copies the address, the selectors and the credentials for the list. It
// can also end the informer's watch, or make it list again, which is how a store
// that does not agree gets repaired.
//
// # The invariant
//
// When a check of an informer finishes, its store reflects every write that was
// complete when the check began. A check finishes on one of three proofs:
//
//   - The store holds exactly the keys and versions of a list that was read after
//     the check began.
//   - The store has reached the version of such a list, and nothing in the list
//     contradicts it. A watch delivers changes in order, so a store at a later
//     version has applied all earlier changes.
//   - The store was rebuilt from a consistent list that was requested after the
//     check began.
//
// The checks that follow one win of the Lease all count as having begun at the win,
// so that they can share a consistent read ([scope.Win]).
//
// The second proof trusts the watch, and that trust is misplaced if etcd was
// restored from a backup or an event was lost. So evidence comes first: a store
// that is ahead of the server, or that disagrees with a list which its version
// claims to cover, is rebuilt. A large store may skip the full list, but only if
// its watch has not been broken since it was last compared. The version that it has to
// reach then comes from a consistent list that selects no object: a list's version is
// that of the whole resource, whatever it selects.
//
// # Where things are
//
//   - catchup.go waits for the checks of many informers. set.go and factory.go do
//     that for collections of informers that change.
//   - check.go is one check, with its repairs. list.go gets its evidence, and
//     diff.go judges it.
//   - stream.go handles one informer's own requests, and watch.go its open watch.
//   - server.go and retryqueue.go pace all requests to one API server.
//   - handlers.go waits for event handlers to catch up with their store.
package catchup
