// Package handover describes a change of leader. The election makes the description, the
// Runner logs it, and the metrics server exports it.
package handover

import (
	"time"
)

// A Cause says why the Lease could be taken. Causes appear in logs, Events and
// metrics, so they must not change.
type Cause string

const (
	// FirstElection means that there was no sign of an earlier holder.
	FirstElection Cause = "first-election"
	// Released means that the holder gave the Lease up.
	Released Cause = "released"
	// Expired means that the holder did not renew the Lease for a lease duration.
	Expired Cause = "expired"
	// ProvedDead means that the holder's process was proved to have exited.
	ProvedDead Cause = "proved-dead"
	// Rejoined means that the Lease still named an earlier campaign of this process.
	Rejoined Cause = "rejoined"
	// Cleared means that someone deleted the Lease, or erased its holder.
	Cleared Cause = "cleared"
)

// Causes returns every cause.
func Causes() []Cause {
	return []Cause{FirstElection, Released, Expired, ProvedDead, Rejoined, Cleared}
}

// A Mark names the observation from which a gap is counted.
type Mark string

const (
	// Release is when this process saw the Lease released.
	Release Mark = "release"
	// LastRenewal is when this process last saw the holder write the Lease.
	LastRenewal Mark = "last-renewal"
	// Clearing is when this process saw the Lease deleted, or its holder erased.
	Clearing Mark = "clearing"
	// FirstRead is when this process first read the Lease, which then did not change
	// until the takeover. The real gap is longer, by an unknown time.
	FirstRead Mark = "first-read"
)

// A Predecessor describes what a campaign took the Lease from.
type Predecessor struct {
	// Holder is empty if there was none, or if this process never saw who it was. It
	// is text from the cluster.
	Holder string
	Cause  Cause

	// GapStart is on this process's monotonic clock, and GapFrom says what happened
	// then. Both are zero in a first election.
	GapStart time.Time
	GapFrom  Mark

	// Drain is how long the holder took to stop its work before it released, if it said so.
	Drain time.Duration
}
