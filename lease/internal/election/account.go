package election

import (
	"errors"
	"time"
)

// A term's account counts everything that the term has started, until that is known to
// have ended: writes to the API server, and side effects anywhere else. Each piece of
// work gets a Ticket from Candidate.Admit, and hands it back with an Outcome.

const (
	// UncertainWriteWait is how long a write may take to land once the server has given up
	// on it, or its sender is gone. It only has to cover the way from the API server to etcd.
	UncertainWriteWait = 500 * time.Millisecond

	// MaxWriteTime is the API server's own limit on a request.
	MaxWriteTime = time.Minute
)

// An Outcome is what is known about work that is no longer in flight. It decides what the
// release has to wait for.
type Outcome int

const (
	// Certain means that the work has been done, or never will be.
	Certain Outcome = iota

	// Uncertain means that the API server has given up on a write, or was told to, but
	// may have passed it on to etcd just before. The release waits [UncertainWriteWait].
	Uncertain

	// Disconnected means that the API server may still be working on a write, unaware
	// that nobody is listening. The release waits until the write's deadline has passed.
	Disconnected

	// CutOff means that work outside Kubernetes was interrupted. It has no deadline, and
	// nothing will ever say that it has ended. So it gets what it would get from an
	// elector that never releases: for one lease duration, the term can only be left to expire.
	CutOff
)

// A Ticket stands for one piece of work in the account of a term.
type Ticket struct {
	term     *Term
	admitted time.Time
	granted  time.Duration // from admitted until the deadline that the term chose

	// Deadline is when the API server must give up on a write. No standby can take the
	// locks before that. Whoever tells the server an earlier time may lower it.
	Deadline time.Time
}

// Admit decides whether the program may start a piece of work now. If it may, the work
// is in flight until [Ticket.Finish]. Otherwise the error says why not.
func (c *Candidate) Admit(now time.Time) (*Ticket, error) {
	if err := c.refusal(now); err != nil {
		return nil, err
	}
	return c.term.Adopt(now, earliest(c.latestWriteDeadline(), now.Add(MaxWriteTime))), nil
}

func (c *Candidate) refusal(now time.Time) error {
	c.Expire(now)
	switch t := c.term; {
	case t == nil:
		return errors.New("this process has not been elected")
	case t.err != nil:
		return t.err
	case t.releaseRequested:
		return errors.New("this process is stepping down")
	case !t.opened && !t.admitsBeforeOpen:
		return errors.New("the term has not been opened yet")
	}
	return nil
}

// Adopt counts work that has begun without being admitted.
func (t *Term) Adopt(now, deadline time.Time) *Ticket {
	t.inFlight++
	return &Ticket{term: t, admitted: now, granted: deadline.Sub(now), Deadline: deadline}
}

// Finish records that the work is no longer in flight. For a write, it returns the time
// after which the write cannot land any more.
func (k *Ticket) Finish(now time.Time, outcome Outcome) (settled time.Time) {
	t, c := k.term, k.term.candidate
	t.inFlight--
	switch outcome {
	case Certain:
		return now
	case Uncertain:
		settled = now.Add(UncertainWriteWait)
	case Disconnected:
		settled = latest(now, k.Deadline).Add(UncertainWriteWait)
	case CutOff:
		t.mustExpireUntil = now.Add(c.timings.LeaseDuration)
		if t.err != nil {
			c.stayQuietUntil(t.coveredUntil) // as in Abandon
		}
		return now
	}
	c.stayQuietUntil(settled)
	return settled
}

// latestWriteDeadline leaves a little time before the earliest takeover.
func (c *Candidate) latestWriteDeadline() time.Time {
	return c.coveredUntil().Add(-c.timings.deadlineSlack())
}

// coveredUntil is the earliest time at which a standby can see one of our claims expire.
func (c *Candidate) coveredUntil() time.Time {
	until := c.locks[0].covered
	for _, l := range c.locks[1:] {
		until = earliest(until, l.covered)
	}
	return until
}

func earliest(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}

func latest(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
