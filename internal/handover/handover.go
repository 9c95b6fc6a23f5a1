// Package handover carries what the election knows about a change of leader to the
// lifecycle.Runner, which reports it once the new leader may write, and from there to
// the metrics server. It all travels in contexts, which keeps it out of the public API
// and lets it pass through an Elector that wraps ours.
package handover

import (
	"context"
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
}

// A Notice is what an Elector tells the Runner about a term that it has won.
type Notice struct {
	Predecessor

	// RecordEvent records an Event on the Lease in the background. It may be nil.
	RecordEvent func(message string)
}

type receiverKey struct{}

// WithReceiver makes [Notify] call receive.
func WithReceiver(ctx context.Context, receive func(Notice)) context.Context {
	return context.WithValue(ctx, receiverKey{}, receive)
}

// Notify is called by a campaign that has won, before it returns. Outside a Runner it
// does nothing.
func Notify(ctx context.Context, n Notice) {
	if receive, ok := ctx.Value(receiverKey{}).(func(Notice)); ok {
		receive(n)
	}
}
