package lease

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/driver"
)

// reminderInterval is how often a campaign logs again what it is waiting for.
const reminderInterval = driver.MaxIdle

var errStoodAside = errors.New("the campaign is giving the Lease back")

// A campaign is one attempt to begin a term, under one identity.
type campaign struct {
	elector  *Elector
	identity string

	reason, logged waitReason
	loggedAt       time.Time
	// blockingSince is when the campaign began to keep others from the Lease for no
	// good reason, or zero.
	blockingSince time.Time
}

// A waitReason says why a campaign has not won yet.
type waitReason struct {
	lock, text string
	// requestsFailing is set if the lock may well be free, but cannot be reached.
	requestsFailing bool
}

// run waits for a term. If it returns errStoodAside, the caller should try again with
// a new campaign.
func (c *campaign) run(ctx context.Context) (won *term, err error) {
	e := c.elector
	e.stateDir.Record(c.identity)
	e.driver.Update(func(s driver.State) {
		if err = context.Cause(e.closing); err == nil {
			err = s.Campaign(c.identity)
		}
	})
	if err != nil {
		return nil, err
	}

	c.loggedAt = time.Now()
	finished := e.driver.Await(ctx, func(s driver.State) bool {
		won, err = c.step(s)
		return won != nil || err != nil
	})
	if won != nil {
		return won, nil
	}
	e.driver.Update(func(s driver.State) { s.Withdraw(s.Now) })
	if errors.Is(err, errStoodAside) {
		finished = c.awaitGivenBack(ctx)
	}
	if !finished {
		return nil, fmt.Errorf("%w: waiting for the %s: %s", context.Cause(ctx), c.reason.lock, c.reason.text)
	}
	return nil, err
}

// awaitGivenBack waits for the release of a campaign that stood aside, and reports
// whether ctx allowed that. The legacy lock gets one renew deadline, and is then left to
// expire. There is no such limit for the Lease: it is no longer renewed, and a new
// campaign would gain nothing while writes to it fail.
func (c *campaign) awaitGivenBack(ctx context.Context) bool {
	began := time.Now()
	return c.elector.driver.Await(ctx, func(s driver.State) bool {
		limit := began.Add(s.Timings.RenewDeadline)
		s.UpdateAt(limit)
		return !s.Releasing() || !s.Now.Before(limit) && !s.Locks()[0].NeedsRelease()
	})
}

// step begins the term if it can. It returns neither a term nor an error if the
// campaign has to go on waiting.
func (c *campaign) step(s driver.State) (*term, error) {
	e := c.elector
	if err := context.Cause(e.closing); err != nil {
		return nil, err
	}
	for _, l := range s.Locks() {
		if err := l.View().Unusable; err != nil {
			return nil, err
		}
	}
	first := s.LastTerm() == nil
	if state := s.BeginTerm(s.Now); state != nil {
		e.term = newTerm(e, state)
		e.term.predecessor = s.Predecessor()
		e.term.predecessor.Holder = clip.Name(e.term.predecessor.Holder)
		if first && e.opts.WriteBeforeFirstTerm {
			e.term.adopt(s.Now, e.standbyWrites)
			clear(e.standbyWrites)
		}
		e.term.reportStart(s)
		return e.term, nil
	}

	// Log a new reason at once, except for failed requests, which log themselves.
	c.reason = whyWaiting(s)
	if c.reason != c.logged && !c.reason.requestsFailing || s.Now.Sub(c.loggedAt) >= reminderInterval {
		c.logged, c.loggedAt = c.reason, s.Now
		s.Logger.Info("Waiting for the lock", "lock", c.reason.lock, "reason", c.reason.text)
	}

	if c.blockedOthersTooLong(s) {
		s.Logger.Info("Warning: giving the Lease back so that a standby can try, because no term could begin within the renew deadline",
			"lock", c.reason.lock, "reason", c.reason.text)
		s.Withdraw(s.Now)
		s.LetOthersTryFirst(s.Timings.HeadStart())
		return nil, errStoodAside
	}
	return nil, nil
}

// blockedOthersTooLong reports whether the Lease has named this campaign for a renew
// deadline while failing requests kept its term from beginning. That happens if our
// claims land but their answers are lost, or if we cannot write the legacy lock.
// Waiting for an older release to give up the legacy lock does not count, because that
// release is doing the work.
func (c *campaign) blockedOthersTooLong(s driver.State) bool {
	switch {
	case !c.reason.requestsFailing || s.Locks()[0].View().Holder != c.identity:
		c.blockingSince = time.Time{}
		return false
	case c.blockingSince.IsZero():
		c.blockingSince = s.Now
	}
	deadline := c.blockingSince.Add(s.Timings.RenewDeadline)
	s.UpdateAt(deadline)
	return !s.Now.Before(deadline)
}

func whyWaiting(s driver.State) waitReason {
	switch l := s.UnheldLock(); {
	case l == nil:
		return waitReason{lock: s.Locks()[0].Name(), text: "it is held again, but writes that the last term cancelled may still land"}
	case l.View().Known && !l.Free(s.Now):
		return waitReason{lock: l.Name(), text: l.WhyNotFree()}
	default:
		return waitReason{lock: l.Name(), text: fmt.Sprint("requests for it have not succeeded: ", s.LastError(l)), requestsFailing: true}
	}
}
