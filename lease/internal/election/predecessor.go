package election

import (
	"time"

	"github.com/stepdown/stepdown/internal/handover"
)

// A succession is what a Lock remembers in order to say whom it was taken from. It is
// only reported, and no decision depends on it.
type succession struct {
	// lastHolder outlasts a release. It is empty if we may have missed a holder.
	lastHolder string
	// sawChange is set once the claim has changed since we first read it.
	sawChange bool
	// renewedAt is when we last saw a holder renew, and renewalMark says whether that was
	// only our first sight of it. Freeing the lock of a dead holder changes neither.
	renewedAt   time.Time
	renewalMark handover.Mark
	// predecessor describes the state that our latest claim replaced.
	predecessor handover.Predecessor
}

// Predecessor says whom the locks were taken from. Call it when a term has begun.
//
// That is the Lease's predecessor, unless the legacy lock had a different one. An older
// release holds only the legacy lock, and it was then the one doing the work.
func (c *Candidate) Predecessor() handover.Predecessor {
	p := c.locks[0].succession.predecessor
	for _, l := range c.locks[1:] {
		legacy := l.succession.predecessor
		if legacy.Cause != handover.FirstElection && (legacy.Holder != p.Holder || p.Cause == handover.FirstElection) {
			p = legacy
		}
	}
	return p
}

// noteSuccession is called when the view has taken in a record.
func (l *Lock) noteSuccession(before View) {
	s, v := &l.succession, &l.view
	// A holder that creates its deleted lock again takes it from nobody.
	if v.Holder != "" && v.Holder == l.ids.current && before.Holder != v.Holder && l.state != Holding {
		s.predecessor = l.predecessorIn(before)
	}
	switch {
	case v.Holder != "":
		s.lastHolder = v.Holder
	case v.Exists && v.Transitions != before.Transitions:
		s.lastHolder = ""
	}
	if v.Holder != "" && (v.Holder != before.Holder || v.Renewed != before.Renewed) {
		s.renewedAt, s.renewalMark = v.ChangedAt, handover.LastRenewal
		if !before.Known {
			s.renewalMark = handover.FirstRead
		}
	}
	s.sawChange = s.sawChange || before.Known && (v.Claim != before.Claim || v.Exists != before.Exists)
}

// predecessorIn describes a view that a claim of ours has just replaced.
func (l *Lock) predecessorIn(v View) handover.Predecessor {
	s := &l.succession
	p := handover.Predecessor{Holder: s.lastHolder, GapStart: v.ChangedAt, GapFrom: handover.LastRenewal}
	// A manifest can create a Lease that nobody has held yet.
	unused := v.Exists && !v.ForLife && s.lastHolder == "" && v.Renewed <= 0 && v.Transitions == 0
	_, proved := l.ids.provedDeadAt(v.Holder)
	switch {
	case proved, v.Note.Dead && v.Note.Holder == s.lastHolder:
		// The work stopped when the holder died, and not when its lock was freed.
		p.Cause, p.GapStart, p.GapFrom = handover.ProvedDead, s.renewedAt, s.renewalMark
	case l.ids.hasEnded(v.Holder):
		p.Cause = handover.Rejoined
	case v.Holder != "":
		p.Cause = handover.Expired
	case !v.EverExisted, unused:
		return handover.Predecessor{Cause: handover.FirstElection}
	case v.isRelease(), v.Duration <= 0 && v.ForLife:
		p.Cause, p.GapFrom, p.Drain = handover.Released, handover.Release, v.farewell().Drain
	default:
		p.Cause, p.GapFrom = handover.Cleared, handover.Clearing
	}
	if !s.sawChange {
		p.GapFrom = handover.FirstRead
	}
	return p
}
