// Package ctrlruntime runs a controller-runtime operator under stepdown.
//
// [NewManager] takes the place of ctrl.NewManager. Controllers, webhooks, health
// checks, indexers and event recorders are set up as before, while stepdown holds
// the Lease and decides the order in which things start and stop. It promises:
//
//   - The manager's clients and config can write only while this process leads.
//     [Manager.Unguarded] is for code that must write on every replica.
//   - A leader reads no cache that is not proved current in its term.
//   - A kind that is missing or forbidden holds up only those who use it.
//   - The Lease is released early only when all work is known to have ended. Otherwise it
//     is left to expire, as the stock manager leaves it.
//   - Controllers in a group start and stop while the manager runs, and can rejoin the
//     election after a loss: see [Manager.Group].
//
// # Design
//
// A stock manager makes the clients and the cache, and is never started. Each runnable
// becomes a goroutine of a lifecycle.Runner, in the role that matches its place in the
// stock order (runnables.go). The rest follows from four ideas.
//
// Informers are warm, and controllers are cold. A standby runs the informers that its
// controllers will use, and nothing else of them. After a win each controller starts as it
// does on the stock manager, and finds its informers full (controller.go, source.go).
//
// Whoever uses an informer waits for it. Every informer is wrapped as it is made, and
// package catchup proves it once in each term (cache.go, informer.go). There are three ways
// to use one, and each has its own wait. A read passes a gate (reads.go). A source waits
// before it adds its handler (source.go). Where the program holds the informer itself,
// the runnables wait before they start (waits.go). So safety never rests on a wait for the
// whole cache, and readiness and the catch-up can leave a kind behind.
//
// Each informer has users: the manager, or groups. A user waits only for its own informers,
// and an informer stops with its last user (users.go). A group is then no more than a
// second set of runnables, and a view of the manager that records what it adds (group.go).
// What cannot be taken out of a server or an informer again is reached through a table,
// in which it can be replaced (tables.go, indexes.go).
//
// A stop lets work finish, and reports what did not. Controllers take no new items, and
// their reconciles get a short grace (reconciles.go). Whatever has to be cancelled after
// that keeps the Lease from being released (release.go).
//
// Where controller-runtime has no API for this, internals.go uses reflection. When a manager
// is made, upstream.go checks that it still works.
package ctrlruntime
