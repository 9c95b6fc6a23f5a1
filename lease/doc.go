// Package lease elects one writer among replicas, and stops the others from
// writing.
//
// An [Elector] reads and writes the same Lease record as client-go's
// leaderelection package, so the two can share a Lease during a rollout. Unlike
// that package it watches the Lease, which makes a handover as quick as a few
// API writes, and it knows to the moment when its right to write ends, which
// [Elector.Guard] enforces on every request.
//
// Give an Elector to a lifecycle.Runner, or use it alone: call
// [Elector.Campaign], open the term, work until it is lost or you are done,
// release it, and call [Elector.Close].
package lease
