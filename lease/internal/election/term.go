package election

import (
	"errors"
	"time"
)

// UncertainWriteWait is the quiet period that an [Uncertain] write starts, before
// the lock is released or a new term begins. A server that has seen the cancellation
// stops at once, so this only has to cover a write that is already on its way to etcd.
const UncertainWriteWait = 500 * time.Millisecond

// An Outcome is what is known about a write that is no longer in flight.
type Outcome int

const (
	// Certain means that the write has been applied, or never will be.
	Certain Outcome = iota
	// Uncertain means that the server may still apply the write.
	Uncertain
)

var errReleased = errors.New("the lease was released")

// A Term is one unbroken period in which a [Candidate] holds all its locks. It
// admits writes from Open until TryRelease is first called, or until it ends.
type Term struct {
	candidate *Candidate
	identity  string

	opened, admitsBeforeOpen, releaseRequested bool
	// inFlight counts the writes that were admitted and have not finished.
	inFlight int

	// err is nil until the term ends, and never changes after that.
	err  error
	lost bool
	// takeoverAt is set if the term ends without a release.
	takeoverAt time.Time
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
// The term takes over that many writes in flight, and admits more before it is opened.
func (t *Term) ContinueStandbyWrites(inFlight int) {
	t.admitsBeforeOpen = true
	t.inFlight += inFlight
}

// Opened reports whether Open was called before the term ended.
func (t *Term) Opened() bool { return t.opened }

// ReleaseRequested reports whether TryRelease has ever been called.
func (t *Term) ReleaseRequested() bool { return t.releaseRequested }

// WriteFinished records that a write which [Candidate.Admit] let through has been
// answered, or has failed.
func (t *Term) WriteFinished(now time.Time, outcome Outcome) {
	t.inFlight--
	if outcome == Uncertain {
		t.candidate.stayQuietUntil(now.Add(UncertainWriteWait))
	}
}

// TryRelease stops admitting writes. If none is in flight, it also ends the term and
// starts to release the locks. Otherwise the term goes on and its locks are
// renewed, and the caller tries again when a write has finished.
func (t *Term) TryRelease() {
	t.releaseRequested = true
	if t.err == nil && t.inFlight == 0 {
		t.err, t.candidate.releasing = errReleased, true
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
	t.err, t.takeoverAt = cause, c.Deadline().Add(c.timings.Margin())
	c.observeOnly()
	if t.inFlight > 0 {
		// A cancelled write can still land. The next term in this process must give
		// it the same margin as a successor in another process would.
		c.stayQuietUntil(now.Add(c.timings.Margin()))
	}
}
