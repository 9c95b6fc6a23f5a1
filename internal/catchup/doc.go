// Package catchup answers one question: is this informer's store current?
//
// # The problem
//
// A standby's informers are warm, but their watches can lag, stall or lose an event. If
// the standby wins the Lease and starts to write at once, it may act on data that is older
// than its predecessor's last write. It may undo that write, or delete an object whose
// owner it has not heard of.
//
// # The proof
//
// There is one proof: a consistent list that was sent after the win. Such a list has every
// write that was complete at the win. A store is current once it has, for each object, what
// that list says or something later.
//
// Usually the list is one of metadata, which package tap reads for us and diff.go compares
// with the store. If the informer's own first list was sent after the win, the store is
// that list, and there is nothing to compare.
//
// Nothing else is proof. A store's version is not, because a store can reach any version
// with objects missing. An error is not, because objects go on changing while a resource is
// forbidden or not served. A store that cannot be proved is waited for.
//
// A proof holds for one [tap.Epoch]: until the term ends, or the tap has a reason to doubt
// the store. Whoever first needs a proof starts the check, and everybody else joins it. So
// an informer is proved once in a term, however many groups and readers use it.
//
// # Repairs
//
// A store that differs from the list is usually just behind, and is waited for. If its
// watch brings nothing, the check first tries a new watch, and after that a
// rebuild. A store that its watch can never put right is rebuilt at once: one that has lost
// an event, is ahead of the server, or cannot be watched. A rebuild is no proof either. It
// counts only when a new comparison agrees.
//
// # Where things are
//
//   - informer.go remembers the proof, and has the ways to wait for one informer.
//   - check.go is one check, from its first list to its last repair. diff.go judges a list.
//   - catchup.go waits for many informers, and handlers.go for their event handlers.
//     catchup.go also has [Hold], which stops the write loops whose store has stopped.
//   - factory.go finds the informers of a factory, and match.go the stream of each.
package catchup
