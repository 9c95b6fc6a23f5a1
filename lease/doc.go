// Package lease is leader election on a Kubernetes Lease, with a guard that stops
// every replica but the leader from writing.
//
// An [Elector] reads and writes the same Lease record as client-go's
// leaderelection package, so the two can share a Lease during a rollout. Unlike
// that package it watches the Lease, which makes a handover as quick as a few
// API writes, and it knows exactly when its right to write ends, which
// [Elector.Guard] enforces on every request.
//
// Give an Elector to a lifecycle.Runner, or use it alone: call
// [Elector.Campaign], open the term, work until it is lost or you are done,
// release it, and call [Elector.Close].
//
// The documentation of the internal package election explains why there is never a
// second writer.
package lease
