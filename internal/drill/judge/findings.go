package judge

import (
	"fmt"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/drill/plain"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// The kinds of finding, each of which is completed with what happened.
var (
	writeAfterLoss = Finding{
		Kind: "write-without-lease",
		Why:  "Another replica may be leading by then. The two undo each other's work, and repeat what must happen only once.",
		Fix: "Before every write, check that the last renewal is recent and that the Lease has not been released. " +
			"Waiting for the elector to report the loss is too late. stepdown makes this check in the client's transport.",
	}
	writeOnStandby = Finding{
		Kind: "write-on-standby",
		Why:  "The election does not protect these writes: every replica makes them, at the same time as the leader.",
		Fix:  "Start the code that makes them only once the replica has won the Lease.",
	}
	earlyRelease = Finding{
		Kind: "release-with-writes-in-flight",
		Why:  "A release lets the next leader start at once. The old write can land after the new leader's, and undo it.",
		Fix: "Release only when the workers have returned and each write has its answer, or else let the Lease expire. " +
			"Cancelling a request does not take it back. stepdown waits for the answers before it releases.",
	}
	staleCache = Finding{
		Kind: "write-from-stale-cache",
		Why: "The new leader acted on a state that was already gone. The server refuses such a write if it carries a resourceVersion, " +
			"but a patch, a delete or a call to another system takes effect.",
		Fix: "After winning the Lease, bring the caches up to date before the workers start. " +
			"HasSynced only says that a cache was filled once. stepdown catches the caches up after every win.",
	}
	liveLeaseTaken = Finding{
		Kind: "live-lease-overwritten",
		Why:  "The holder goes on working until it notices, so two replicas can lead at once.",
		Fix:  "Take the Lease only after a whole lease duration without a renewal, and clear it only if it still names this replica.",
	}
	noExit = Finding{
		Kind: "no-exit",
		Why:  "The kubelet kills a Pod after its grace period, 30 s by default, in the middle of whatever it is doing. Every rollout waits that long.",
		Fix:  "Stop the workers on TERM, and put a time limit on the shutdown. If a script starts the operator, have it use exec.",
	}
	noTakeover = Finding{
		Kind: "no-takeover",
		Why:  "The operator does no work until a replica takes the Lease.",
		Fix:  "Have a standby keep trying for the Lease, whatever errors it meets, and have a leader stop renewing once it no longer works.",
	}
)

func (f Finding) saying(format string, args ...any) Finding {
	f.What = fmt.Sprintf(format, args...)
	return f
}

func (t *trial) findings() []Finding {
	found := []Finding{}
	for _, r := range t.Replicas {
		found = append(found, t.writeFindings(r.Name)...)
	}
	for _, h := range t.holdings {
		if t.robbed(h) {
			found = append(found, liveLeaseTaken.saying("Replica %s overwrote the Lease while it was replica %s's for another %s.",
				h.EndedBy.Client, h.Client, plain.Duration(h.Expiry.Sub(h.Until))))
		}
	}
	_, succeeded := t.successor()
	switch standby := t.Replicas[len(t.Replicas)-1]; {
	case t.Overdue > 0:
		found = append(found, noExit.saying("Replica %s still ran %s after TERM, and was killed.", t.leader().Name, plain.Duration(t.Overdue)))
	case !succeeded && !t.Fault.Began.IsZero() && standby.Exited.IsZero():
		found = append(found, noTakeover.saying("Replica %s was running, but had not taken the Lease %s after the fault began.",
			standby.Name, plain.Duration(t.End.Sub(t.Fault.Began))))
	}
	return found
}

// robbed reports whether a holding was cut short while its holder still ran.
func (t *trial) robbed(h Holding) bool {
	// client-go compares renewal times in whole seconds, so it can miss the renewals of one second.
	if h.Ending != Taken || h.Expiry.Sub(h.Until) <= time.Second {
		return false
	}
	return !slices.ContainsFunc(t.Replicas, func(r Replica) bool {
		return r.Name == h.Client && !r.Exited.IsZero() && r.Exited.Before(h.Until)
	})
}

func (t *trial) writeFindings(replica string) (found []Finding) {
	var onStandby, afterLoss []write
	own := func(class Class) []write {
		return filter(t.of(class), func(w write) bool { return w.Client == replica })
	}
	for _, w := range own(WithoutLease) {
		if _, hasLed := t.lastHolding(replica, w.Arrived); hasLed {
			afterLoss = append(afterLoss, w)
		} else {
			onStandby = append(onStandby, w)
		}
	}

	if len(onStandby) > 0 {
		found = append(found, writeOnStandby.saying("Replica %s sent %s while it was a standby. %s",
			replica, plain.Count(len(onStandby), "write"), outcome(onStandby)))
	}
	if len(afterLoss) > 0 {
		final := afterLoss[len(afterLoss)-1]
		lost, _ := t.lastHolding(replica, final.Arrived)
		found = append(found, writeAfterLoss.saying("Replica %s sent %s without the Lease, up to %s after %s. %s",
			replica, plain.Count(len(afterLoss), "write"), plain.Duration(final.Arrived.Sub(lost.Until)), t.loss(lost, final.Arrived), outcome(afterLoss)))
	}
	if inFlight := own(InFlightAtRelease); len(inFlight) > 0 {
		found = append(found, earlyRelease.saying("Replica %s released the Lease with %s still in flight. %s",
			replica, plain.Count(len(inFlight), "write"), outcome(inFlight)))
	}
	if stale := own(FromStaleCache); len(stale) > 0 {
		found = append(found, staleCache.saying("Replica %s won the Lease and sent %s based on older data than the last leader had written. %s",
			replica, plain.Count(len(stale), "write"), outcome(stale)))
	}
	return found
}

// loss says how a holding ended, and who had the Lease at a later moment.
func (t *trial) loss(h Holding, at time.Time) string {
	text := map[Ending]string{
		Expired:  "its Lease had expired",
		Released: "it had released it",
		Taken:    "it had been taken away",
	}[h.Ending]
	for _, r := range t.Replicas {
		if t.holds(r.Name, at) {
			return fmt.Sprintf("%s, and while replica %s was leading", text, r.Name)
		}
	}
	return text
}

// outcome says what the server made of some writes, and gives one as an example.
func outcome(writes []write) string {
	accepted := len(filter(writes, func(w write) bool { return proxy.Succeeded(w.Request) }))
	example := describe(writes[0].Request)
	switch {
	case len(writes) > 1 && accepted == 0:
		return fmt.Sprintf("The server accepted none of them. The first one sent was: %s.", example)
	case len(writes) > 1:
		return fmt.Sprintf("The server accepted %d of them. The first one sent was: %s.", accepted, example)
	case accepted == 1:
		return fmt.Sprintf("The server accepted it: %s.", example)
	}
	return fmt.Sprintf("The server did not accept it: %s.", example)
}
