package election

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// A Candidate is one process's part in an election: its locks, its campaigns and
// its terms. The zero Candidate has no locks, and admits no writes.
//
// Call [Candidate.Expire] before a batch of other calls, and [Candidate.Advance]
// after it.
type Candidate struct {
	timings Timings
	ids     identities
	// locks are in the order in which they are taken.
	locks []*Lock

	// At most one of campaigning and releasing is set, and neither during a term.
	campaigning, releasing bool
	// withdrawn is set if the latest campaign ended without a term.
	withdrawn bool
	// term is the current term, or else the last one.
	term *Term

	// quietUntil is the end of the quiet period, in which a write that we sent
	// may still land. Until then the locks may be taken again, but no term begins
	// and no lock is released.
	quietUntil time.Time

	slow slowWrites
	// hasUncountedWork is set for good by [Term.HasUncountedWork].
	hasUncountedWork bool
}

// A LockConfig describes one of the locks that a term needs.
type LockConfig struct {
	// Name is the kind and name of the object, for messages.
	Name string
	// ForLife is set for a leader-for-life lock, which is released by deleting it.
	ForLife bool
}

// NewCandidate returns a Candidate that takes the given locks in order.
// The first is the Lease.
func NewCandidate(timings Timings, locks []LockConfig, dead Dead) *Candidate {
	c := &Candidate{timings: timings, ids: identities{dead: dead}}
	for i, config := range locks {
		c.locks = append(c.locks, &Lock{
			name: config.Name, isLease: i == 0, timings: timings, ids: &c.ids, stale: true,
			view: View{DefaultDuration: timings.RecordedDuration(), ForLife: config.ForLife},
		})
	}
	return c
}

// Locks returns the locks in the order in which they are taken.
func (c *Candidate) Locks() []*Lock { return c.locks }

// Identity is that of the campaign under way, or else that of the last term.
func (c *Candidate) Identity() string {
	switch {
	case c.campaigning:
		return c.ids.current
	case c.term != nil:
		return c.term.identity
	default:
		return ""
	}
}

// Leading reports whether a term is under way.
func (c *Candidate) Leading() bool { return c.term != nil && c.term.err == nil }

// LastTerm is the current term, or else the last one. It is nil before the first.
func (c *Candidate) LastTerm() *Term { return c.term }

// Campaigning reports whether a campaign is under way.
func (c *Candidate) Campaigning() bool { return c.campaigning }

// Releasing reports whether a release has begun and not yet finished.
func (c *Candidate) Releasing() bool { return c.releasing }

// QuietUntil is the end of the latest quiet period.
func (c *Candidate) QuietUntil() time.Time { return c.quietUntil }

// Deadline is when the current term ends, unless its locks are renewed.
func (c *Candidate) Deadline() time.Time {
	return slices.MinFunc(c.locks, func(a, b *Lock) int { return a.Deadline().Compare(b.Deadline()) }).Deadline()
}

// Campaign starts to take the locks under an identity that has never been used.
// The caller promises that all the work of the last term has stopped, so a lock
// that still names that term is taken at once.
func (c *Candidate) Campaign(identity string) error {
	if c.Leading() {
		return errors.New("the last term has not ended: release or abandon it first")
	}
	if c.term != nil {
		c.ids.markEnded(c.term.identity)
	}
	if c.releasing {
		c.ids.unreleased = appendBounded(c.ids.unreleased, c.ids.current)
	} else {
		c.ids.unreleased = nil
	}
	c.observeOnly()
	c.ids.current, c.campaigning, c.releasing, c.withdrawn = identity, true, false, false
	return nil
}

// Withdraw ends a campaign that has not begun a term, and starts to release
// whatever the campaign has taken. It does nothing if there is no such campaign.
func (c *Candidate) Withdraw(now time.Time) {
	if !c.campaigning {
		return
	}
	c.ids.markEnded(c.ids.current)
	c.campaigning, c.releasing, c.withdrawn = false, true, true
	c.prepareFarewell(now, 0)
	for _, l := range c.locks {
		if l.state == Acquiring {
			l.state = Observing
		}
	}
}

// LetOthersTryFirst makes the next campaign leave the Lease alone until the other
// candidates have had headStart in which to take it.
func (c *Candidate) LetOthersTryFirst(headStart time.Duration) { c.locks[0].headStart = headStart }

// UnheldLock returns the first lock that has not been read, or else the first that is
// not held. It returns nil if all the locks are held.
func (c *Candidate) UnheldLock() *Lock {
	if l := c.findLock(func(l *Lock) bool { return !l.view.Known }); l != nil {
		return l
	}
	return c.findLock(func(l *Lock) bool { return l.state != Holding })
}

// BeginTerm turns the campaign into a term. It returns nil unless every lock is
// held and the quiet period is over.
func (c *Candidate) BeginTerm(now time.Time) *Term {
	c.Expire(now)
	if !c.campaigning || c.UnheldLock() != nil || now.Before(c.quietUntil) {
		return nil
	}
	c.campaigning, c.term = false, &Term{candidate: c, identity: c.ids.current}
	return c.term
}

// Expire ends each hold whose deadline has passed, and ends the term if any of
// its locks is no longer held.
func (c *Candidate) Expire(now time.Time) {
	for _, l := range c.locks {
		l.expire(now)
	}
	if l := c.UnheldLock(); l != nil && c.Leading() {
		c.term.lost = true
		c.term.Abandon(now, fmt.Errorf("lost the %s: %w", l.name, l.loss))
	}
}

// Advance moves a campaign or a release on to its next lock.
func (c *Candidate) Advance(now time.Time) {
	c.Expire(now)
	switch {
	case c.campaigning:
		if c.locks[0].view.farewell().SlowWrites {
			c.slow.until = now.Add(slowPeriod)
		}
		c.acquireInOrder()
	case c.releasing:
		c.releaseInReverse(now)
	}
}

// acquireInOrder tries for a lock only while all the locks before it are held. It
// writes nothing until every lock has been read and found usable.
func (c *Candidate) acquireInOrder() {
	allowed := c.findLock(func(l *Lock) bool { return !l.view.Known || l.view.Unusable != nil }) == nil
	for _, l := range c.locks {
		switch {
		case !allowed:
			l.state = Observing
		case l.state == Observing:
			l.state = Acquiring
		}
		allowed = allowed && l.state == Holding
	}
}

// releaseInReverse starts to release the locks once the quiet period is over. After a
// term, it releases a lock only when all the locks after it are released, and renews it
// until then. A withdrawn campaign releases them all at once, because the reason for
// withdrawing may be that it cannot write a later lock.
func (c *Candidate) releaseInReverse(now time.Time) {
	c.releasing = false
	for _, l := range slices.Backward(c.locks) {
		if !l.NeedsRelease() {
			l.state = Observing
			continue
		}
		c.releasing = true
		if !now.Before(c.quietUntil) {
			l.state = Releasing
		}
		if !c.withdrawn {
			return
		}
	}
}

// GiveUpRelease stops a release that has not finished. It returns the last of the
// locks that are left to expire, or nil if there is none.
func (c *Candidate) GiveUpRelease() (unreleased *Lock) {
	if !c.releasing {
		return nil
	}
	for _, l := range c.locks {
		if l.NeedsRelease() {
			unreleased = l
		}
	}
	c.observeOnly()
	c.releasing = false
	return unreleased
}

// stayQuietUntil starts or extends the quiet period.
func (c *Candidate) stayQuietUntil(t time.Time) { c.quietUntil = latest(c.quietUntil, t) }

// observeOnly stops all writes to the locks, and leaves them as they are.
func (c *Candidate) observeOnly() {
	for _, l := range c.locks {
		l.state = Observing
	}
}

func (c *Candidate) findLock(match func(*Lock) bool) *Lock {
	if i := slices.IndexFunc(c.locks, match); i >= 0 {
		return c.locks[i]
	}
	return nil
}
