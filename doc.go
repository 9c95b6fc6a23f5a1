// Package stepdown provides leader election and graceful shutdown for Kubernetes
// operators. A leader that stops hands its Lease to a standby in milliseconds,
// only the leader can write to the cluster, and a shutdown that hangs names the
// goroutine responsible.
//
// [New] combines the other packages in the way that most operators need:
//
//   - lifecycle starts and stops named goroutines in a safe order, and handles
//     signals;
//   - lease elects the leader, and refuses the writes of every other replica;
//   - informers keeps caches in sync on standbys, and brings them up to date
//     when a replica becomes the leader;
//   - metricsserver serves metrics and probes until everything else has stopped.
//
// Each of them can also be used alone. Packages workers and conditions help you
// write a reconcile loop, and package ctrlruntime runs a controller-runtime
// manager on stepdown. Package stepdowntest lets you unit-test your loops, and the
// command stepdown-drill tests the failover of a whole operator.
package stepdown
