package election

import (
	"errors"
	"fmt"
	"time"

	"github.com/stepdown/stepdown/lease/internal/clip"
)

// A State is what a candidate is doing about one lock.
//
//	Observing --> Acquiring --> Holding --> Releasing --> Observing
//
// Any state can fall back to Observing, and a campaign that is withdrawn goes on
// from there to Releasing if one of its writes may have landed.
type State int

const (
	// Observing only follows the lock.
	Observing State = iota
	// Acquiring takes the lock as soon as it is free.
	Acquiring
	// Holding renews the lock.
	Holding
	// Releasing frees the lock, and makes any unanswered write of ours conflict.
	Releasing
)

// A Lock is one candidate's dealings with one lock object.
type Lock struct {
	name    string
	isLease bool
	timings Timings
	ids     *identities

	state State
	view  View
	// stale is set when the view is, or may be, behind the server.
	stale bool

	// headStart, if set, is how long the lock must have been free for others before we
	// try to take it.
	headStart time.Duration
	// container is the one that our claims name. It is zero if they name none.
	container Container

	// claim and note are from our last claim that the server confirmed, and renewedAt is
	// when we sent it.
	claim     Claim
	note      Note
	renewedAt time.Time
	// No standby can take the lock before covered, so writes rely on it. wanted is what slow
	// writes have asked for. It never moves back, so each new claim covers at least as much
	// as the one before, and covered holds whichever of them land.
	covered, wanted time.Time
	// farewell goes into our next release.
	farewell Farewell

	// loss is why the state last fell from Holding to Observing.
	loss error

	// unresolved counts our writes on the current view that may have landed, or may
	// still land. A write on an earlier view can only conflict from now on. The one
	// exception is a create, which succeeds if the lock has been deleted again. That can
	// delay a takeover, but it cannot replace anyone's claim.
	unresolved int
	// writesSent counts all our writes.
	writesSent int

	succession succession
}

// Name is the kind and name of the lock object, for messages.
func (l *Lock) Name() string { return l.name }

// State is what the candidate is doing about the lock.
func (l *Lock) State() State { return l.state }

// View returns a copy of what is known about the lock.
func (l *Lock) View() View { return l.view }

// RenewedAt is when the last successful Acquire or Renew was sent.
func (l *Lock) RenewedAt() time.Time { return l.renewedAt }

// Deadline is when the candidate stops holding the lock, unless it renews. It is
// counted from when the last renewal was sent, and not from its answer, because a
// standby may have seen the renewal at any moment in between.
func (l *Lock) Deadline() time.Time { return l.renewedAt.Add(l.timings.RenewDeadline) }

// Free reports whether the lock may be taken at the given time, if it does not
// change until then.
func (l *Lock) Free(at time.Time) bool {
	v := &l.view
	switch {
	case !v.Known || v.Pinned != "" || v.Unusable != nil:
		return false
	case l.isLease && l.mustBeFreed():
		return false // it is released first, so that a standby can take it
	case !at.Before(l.MayTryAt()):
		return true
	case l.headStart > 0:
		return false
	default:
		// There is no need to wait for this campaign of ours, or for an earlier one.
		return v.PossibleLeader != "" && (v.PossibleLeader == l.ids.current || l.ids.hasEnded(v.PossibleLeader))
	}
}

// MayTryAt is when the claim has expired, and the others have had their head start.
// The claim of a holder that is proved dead lasts only for the quiet period, in which its
// last writes can land. Without a head start, a claim of our own can be taken sooner.
func (l *Lock) MayTryAt() time.Time {
	expiry := l.view.ExpiresAt
	if at, dead := l.ids.provedDeadAt(l.view.PossibleLeader); dead && at.Add(UncertainWriteWait).Before(expiry) {
		expiry = at.Add(UncertainWriteWait)
	}
	return expiry.Add(l.headStart)
}

// WhyNotFree says why the lock cannot be taken yet.
func (l *Lock) WhyNotFree() string {
	switch _, dead := l.ids.provedDeadAt(l.view.PossibleLeader); {
	case dead && l.view.Pinned == "":
		return fmt.Sprintf("its holder %q is dead, but its last writes may still land", clip.Name(l.view.Holder))
	case l.headStart > 0 && l.view.Note.Dead:
		return "this replica has restarted, and lets the others try first"
	case l.headStart > 0:
		return "this replica could not use it, and lets the others try first"
	default:
		return l.view.WhyNotFree()
	}
}

// NeedsRelease reports whether the lock names this candidate, or will if a write
// that is still unresolved lands.
func (l *Lock) NeedsRelease() bool { return l.unresolved > 0 || l.ids.isOurs(l.view.Holder) }

// NeedsRead reports whether the lock has to be read before anything else is done.
func (l *Lock) NeedsRead() bool {
	return l.stale || l.state == Releasing && l.NeedsRelease() && l.cannotInvalidate()
}

// cannotInvalidate is true while a leader-for-life lock is missing. No write can make
// our unanswered create conflict and also leave such a lock free, so all we can do
// is read it once more. If our create lands after that read, the lock stays until
// it expires or our Pod is deleted.
func (l *Lock) cannotInvalidate() bool { return l.view.ForLife && !l.view.Exists }

// NextVerb is what a request would do if it were sent now.
func (l *Lock) NextVerb(now time.Time) Verb {
	switch {
	case l.NeedsRead():
		return Read
	case l.state == Holding:
		return Renew
	case l.state == Acquiring && l.Free(now):
		return Acquire
	case l.state != Releasing || !l.NeedsRelease():
		if l.mustBeFreed() {
			return l.freeingVerb(now)
		}
		return Read
	case l.view.Exists && !l.ids.isOurs(l.view.Holder):
		// The claim is not ours to erase, but a write of ours may yet replace it.
		return Invalidate
	default:
		// If the lock is missing, this creates it with no holder, which makes an
		// earlier create of ours conflict.
		return Release
	}
}

// NewRequest returns the request to send now. It is safe to call at any time and
// any number of times, because the caller has no say in what the request does.
func (l *Lock) NewRequest(now time.Time) *Request {
	l.expire(now)
	base := l.view.Record
	req := &Request{
		Verb: l.NextVerb(now), Base: base, Sender: l.ids.current,
		SentAt: now, Generation: l.view.Generation, writesBefore: l.writesSent,
	}
	if req.Verb == Read {
		return req
	}
	l.writesSent++
	l.unresolved++

	// The server ignores an update that changes nothing, so standbys would not see
	// a renewal that repeated the last timestamp.
	stamp := now.UnixMicro()
	if stamp == base.Renewed {
		stamp++
	}
	switch req.Verb {
	case Acquire:
		req.Note = l.ownNote()
		req.Claim = Claim{Holder: req.Sender, Acquired: stamp, Renewed: stamp, Transitions: base.Transitions}
		if base.Exists && base.Holder != req.Sender {
			req.Claim.Transitions = max(0, base.Transitions+1) // the server refuses a count that has overflowed
		}
		l.setDuration(req)
	case Renew:
		req.Claim, req.Note = l.claim, l.ownNote()
		req.Claim.Renewed = stamp
		l.setDuration(req)
	case Release:
		req.Claim = Claim{Duration: ReleasedDuration, Acquired: stamp, Renewed: stamp, Transitions: base.Transitions}
		req.Note = Note{Holder: req.Sender, Farewell: l.farewell}
		if l.mustBeFreed() {
			req.Note = l.freeingNote()
			req.Note.Farewell.Drained = true // the quiet period is over
		}
		req.Note.Farewell.Transitions = base.Transitions
	case Shorten:
		req.Claim, req.Note = base.Claim, l.freeingNote()
		req.Claim.Duration = shortenedDuration
		req.Claim.Acquired = min(base.Acquired, base.Renewed-1) // see Record.isRelease
	case Invalidate, Read:
	}
	return req
}

// setDuration gives a claim the lease duration, or as much more as our writes rely on.
func (l *Lock) setDuration(req *Request) {
	req.covers = latest(l.wanted, req.SentAt.Add(l.timings.LeaseDuration))
	req.Claim.Duration = wholeSeconds(req.covers.Sub(req.SentAt))
}

// RenewalIsUrgent reports whether we hold the lock, and should not wait for the retry period
// to renew it: because our claim is gone, names the wrong container, or is too short for a
// write that is waiting.
func (l *Lock) RenewalIsUrgent() bool {
	return l.state == Holding && (l.view.isEmpty() || l.note != l.ownNote() || l.wanted.After(l.covered))
}

// Watched takes in a record from the watch, and reports whether it was newer than
// the view. A watch can lag by any amount, so a record from it can end a term, but
// never begins or extends one.
func (l *Lock) Watched(now time.Time, r Record) (newer bool) {
	newer, ok := l.view.compare(r)
	switch {
	case !ok:
		l.stale = l.stale || r.Key() != l.view.Key()
	case newer:
		l.observe(now, r)
	}
	return ok && newer
}

// Failed takes in the error that a request ended with.
func (l *Lock) Failed(req *Request, err error) {
	switch {
	case req.Generation != l.view.Generation:
		// The lock has changed since, so the request no longer matters.
	case req.Conflicted(err):
		// The write stays unresolved until we see the new state. If a proxy sent it
		// twice, it has landed and then conflicted with itself.
		l.stale = true
	case req.Verb != Read && Rejected(err):
		l.unresolved--
	}
}

// Succeeded takes in the record that a successful request returned, and reports
// whether it changed the view. This is the only way to gain or extend a hold on
// the lock.
func (l *Lock) Succeeded(now time.Time, req *Request, r Record) (changed bool) {
	l.expire(now) // an answer that comes after the deadline must not revive the hold

	onCurrentView := req.Generation == l.view.Generation
	switch {
	case req.Verb != Read && onCurrentView:
		l.unresolved--
	case req.Verb == Read && l.state == Releasing && l.cannotInvalidate() && req.writesBefore == l.writesSent:
		l.unresolved = 0 // this was the final read, sent after all our writes
	}

	switch newer, ok := l.view.compare(r); {
	case onCurrentView || newer:
		// If we learned nothing while the request was out, its answer is the latest
		// state even if its version is lower, as it is after a restore of etcd.
		changed = l.observe(now, r)
	case !ok:
		l.stale = l.stale || r.Key() != l.view.Key()
	case r.Key() == l.view.Key():
		l.observe(now, r) // the state is the same, but only a read updates Pinned
	}

	claimed := (req.Verb == Acquire || req.Verb == Renew) && req.Sender == l.ids.current
	if !claimed || req.SentAt.Before(l.renewedAt) {
		return changed
	}
	// A claim does not win if its own deadline has passed, or if we have already
	// seen someone else replace it.
	won := l.state == Acquiring && now.Before(req.SentAt.Add(l.timings.RenewDeadline)) && l.view.Holder == l.ids.current
	if won || l.state == Holding {
		l.state, l.claim, l.note, l.renewedAt = Holding, req.Claim, req.Note, req.SentAt
		l.covered = latest(l.covered, req.covers)
	}
	return changed
}

// observe makes r the view, and ends our hold if r shows that it is over.
func (l *Lock) observe(now time.Time, r Record) (changed bool) {
	before := l.view
	if changed = l.view.Observe(now, r); changed {
		l.unresolved = 0
	}
	l.noteSuccession(before)
	l.stale = false

	if l.isLease && l.ids.exit.holder != "" && l.ids.exit.contradiction(r) != nil {
		l.ids.exit = exit{}
	}

	// The head start is over when a new campaign has taken the lock. Our identity does
	// not count unless we are acquiring, because it may be that of the term just given up.
	takenByOther := r.Holder != "" && r.Holder != l.ids.current && !l.ids.hasEnded(r.Holder)
	takenByUs := r.Holder == l.ids.current && l.state == Acquiring
	switch {
	case l.isLease && l.mustBeFreed():
		l.headStart = max(l.headStart, RestartHeadStart)
	case takenByOther || takenByUs:
		l.headStart = 0
	}

	// A lock that was deleted or emptied is not lost. Standbys wait a full lease duration
	// after that, and our next renewal puts the claim back.
	if l.state == Holding && !r.isEmpty() && r.Holder != l.ids.current {
		l.state, l.loss = Observing, fmt.Errorf("it is now held by %q", clip.Name(r.Holder))
		if r.Holder == "" {
			l.loss = errors.New("its holder was blanked")
		}
	}
	return changed
}

// expire ends our hold if its deadline has passed.
func (l *Lock) expire(now time.Time) {
	if l.state == Holding && !now.Before(l.Deadline()) {
		l.state, l.loss = Observing, fmt.Errorf("no renewal succeeded within the renew deadline of %v", l.timings.RenewDeadline)
	}
}
