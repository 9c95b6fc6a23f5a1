// Package lifecycle starts and stops the goroutines of an operator in a safe
// order, and gives each of them a name.
//
// Each goroutine is registered with a role, such as server, cache or write loop.
// The role alone decides when it starts and stops, so the order of the calls that
// register goroutines does not matter.
//
//	up:   servers → caches → background → campaign → catch up → guard opens → leader init → write loops
//	down: unready → write loops → guard closes → writes in flight → release → background → caches → servers
//
// The goroutines of one step form a stage. A stage starts when the previous stage
// is ready. It is cancelled when every later stage has been collected, which
// means that all of its goroutines have returned and their errors have been
// recorded. As a result, the lease is renewed for as long as a write loop runs,
// and metrics are served until everything else has stopped.
//
// A [Group] is a set of caches and loops that starts and stops, in the same order,
// while the process runs. See [Runner.Group].
//
// The "guard" is the check that refuses this process's API writes unless it is
// the leader.
//
// This package has no Kubernetes client. Package lease supplies an [Elector],
// package informers supplies a [Cache], and package metricsserver supplies the
// servers.
package lifecycle
