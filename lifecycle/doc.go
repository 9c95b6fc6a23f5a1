// Package lifecycle starts and stops the goroutines of an operator in a safe
// order, and knows each of them by name.
//
// A goroutine's role decides its place. The order of registration never does.
//
//	up:   servers → caches → background → campaign → catch up → guard opens → leader init → write loops
//	down: unready → write loops → guard closes → writes in flight → release → background → caches → servers
//
// A stage starts once the one before it is ready, and is cancelled once every
// later stage has been collected. So the lease is renewed for as long as a
// write loop runs, and metrics are served until everything else is gone.
//
// The package has no Kubernetes client. Package lease supplies an [Elector],
// package informers a [Cache], and package metricsserver the servers.
package lifecycle
