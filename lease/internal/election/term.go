package election

import (
	"cmp"
	"errors"
	"time"
)

var (
	errReleased = errors.New("the lease was released")

	// ErrCutOff ends a term that could not be released because of a [CutOff].
	ErrCutOff = errors.New("the lease is left to expire, because work that was cut off may still be running")
)

// A Term is one unbroken period in which a [Candidate] holds all its locks. It
// admits work from Open until TryRelease is first called, or until it ends.
type Term struct {
	candidate *Candidate
	identity  string

	opened, admitsBeforeOpen, releaseRequested bool
	// inFlight counts the tickets that have not been handed back.
	inFlight int
	// mustExpireUntil is when work that was cut off stops standing in the way of a release.
	mustExpireUntil time.Time
	// drainBegan is when the program asked its work to stop, or zero.
	drainBegan time.Time

	// err is nil until the term ends, and never changes after that.
	err  error
	lost bool
	// These are set if the term ends without a release. coveredUntil is later than
	// takeoverAt if the claim had been lengthened.
	takeoverAt, coveredUntil time.Time
}

// Identity is the name that the locks know this term by.
func (t *Term) Identity() string { return t.identity }

// Err is nil while the term lasts, and then says why it ended.
func (t *Term) Err() error { return t.err }

// Lost reports whether the term ended because a lock expired or was taken.
func (t *Term) Lost() bool { return t.lost }

// Released reports whether the term ended through [Term.TryRelease].
func (t *Term) Released() bool { return errors.Is(t.err, errReleased) }

// TakeoverAt is the earliest time at which the claim of a lost or abandoned term can
// expire for a standby. The lock may have been taken from it before that.
func (t *Term) TakeoverAt() time.Time { return t.takeoverAt }

// Open lets the term admit writes. The program calls it once its caches reflect
// the previous leader's writes.
func (t *Term) Open() { t.opened = t.opened || t.err == nil }

// ContinueStandbyWrites is for the first term of a program that may write as a standby.
// The term then admits writes before it is opened. It should also [Term.Adopt] those in flight.
func (t *Term) ContinueStandbyWrites() { t.admitsBeforeOpen = true }

// BeginDrain records that the program has asked its work to stop.
func (t *Term) BeginDrain(now time.Time) { t.drainBegan = now }

// HasUncountedWork stops admitting work, and records that the process may have work
// that never asked for a ticket. That work lasts until the process exits, so its releases
// no longer say that the term was drained.
func (t *Term) HasUncountedWork() { t.releaseRequested, t.candidate.hasUncountedWork = true, true }

// Opened reports whether Open was called before the term ended.
func (t *Term) Opened() bool { return t.opened }

// ReleaseRequested reports whether TryRelease has ever been called.
func (t *Term) ReleaseRequested() bool { return t.releaseRequested }

// TryRelease stops admitting work. While some is in flight, the term goes on and its
// locks are renewed, and the caller tries again when a piece has finished. Once none is,
// the term ends: with a release, or by being abandoned if work has lately been cut off.
func (t *Term) TryRelease(now time.Time) {
	t.releaseRequested = true
	switch c := t.candidate; {
	case t.err != nil || t.inFlight > 0:
	case now.Before(t.mustExpireUntil):
		t.Abandon(now, ErrCutOff)
	default:
		t.err, c.releasing = errReleased, true
		// The work stays stopped during the quiet period, so that counts as part of the drain.
		c.prepareFarewell(now, latest(now, c.quietUntil).Sub(cmp.Or(t.drainBegan, now)))
	}
}

// Abandon ends the term, stops renewing its locks and leaves them to expire. The
// caller should cancel the writes in flight. It does nothing to a term that has
// already ended.
func (t *Term) Abandon(now time.Time, cause error) {
	if t.err != nil {
		return
	}
	c := t.candidate
	t.err, t.takeoverAt, t.coveredUntil = cause, c.Deadline().Add(c.timings.Margin()), c.coveredUntil()
	c.observeOnly()
	if t.inFlight > 0 || now.Before(t.mustExpireUntil) {
		// Cancelled work can go on. This process could take its own lock back at once, but
		// its next term must leave that work as much time as a standby would.
		c.stayQuietUntil(latest(now.Add(c.timings.Margin()), t.coveredUntil))
	}
}
