package election

import (
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/stepdown/stepdown/lease/internal/check"
)

var (
	start   = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)
	timings = Timings{LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second}
)

func newCandidate() *Candidate { return NewCandidate(timings, []LockConfig{{Name: "Lease"}}, Dead{}) }

// exchange sends the next request for c's lock to a server that nobody else uses.
func exchange(c *Candidate, now time.Time) Verb {
	c.Advance(now)
	l := c.Locks()[0]
	req := l.NewRequest(now)
	answer := req.Base
	if req.Verb != Read {
		answer = Record{Claim: req.Claim, Exists: true, Version: strconv.Itoa(req.Generation)}
	}
	l.Succeeded(now, req, answer)
	c.Advance(now)
	return req.Verb
}

func takeLock(t *testing.T, c *Candidate, identity string, now time.Time) {
	t.Helper()
	check.NoError(t, c.Campaign(identity))
	exchange(c, now)
	exchange(c, now)
	check.Equal(t, "state", c.Locks()[0].State(), Holding)
}

// leaderWithAWrite returns a candidate whose term has one write in flight.
func leaderWithAWrite(t *testing.T) (*Candidate, *Term, *Ticket) {
	t.Helper()
	c := newCandidate()
	takeLock(t, c, "first", start)
	c.BeginTerm(start).Open()
	ticket, err := c.Admit(start)
	check.NoError(t, err)
	return c, c.LastTerm(), ticket
}

func TestAdmitChecksTheDeadlineItself(t *testing.T) {
	c, term, _ := leaderWithAWrite(t)
	deadline := start.Add(timings.RenewDeadline)
	_, err := c.Admit(deadline.Add(-1))
	check.NoError(t, err)
	_, err = c.Admit(deadline)
	check.Error(t, err, "lost the Lease: no renewal succeeded")
	check.Equal(t, "lost", term.Lost(), true)
}

func TestLockIsRenewedUntilTheLastWriteHasFinished(t *testing.T) {
	c, term, write := leaderWithAWrite(t)
	term.TryRelease(start)
	_, err := c.Admit(start)
	check.Error(t, err, "stepping down")
	check.Equal(t, "request with a write in flight", exchange(c, start), Renew)

	write.Finish(start, Certain)
	term.TryRelease(start)
	check.Equal(t, "request with none", exchange(c, start), Release)
	check.Equal(t, "still releasing", c.Releasing(), false)
}

func TestQuietPeriodDelaysTheNextTermAndARelease(t *testing.T) {
	over := start.Add(timings.LeaseDuration) // when a standby could have begun
	rejoin := func() *Candidate {
		c, term, _ := leaderWithAWrite(t)
		term.Abandon(start, errors.New("abandoned"))
		takeLock(t, c, "second", over.Add(-time.Second))
		return c
	}

	c := rejoin()
	check.Equal(t, "a term begins in the quiet period", c.BeginTerm(over.Add(-1)) != nil, false)
	check.Equal(t, "a term begins after it", c.BeginTerm(over) != nil, true)

	c = rejoin()
	c.Withdraw(start)
	check.Equal(t, "request in the quiet period", exchange(c, over.Add(-1)), Renew)
	check.Equal(t, "request after it", exchange(c, over), Release)
}

func TestIdentitiesAreBounded(t *testing.T) {
	c := newCandidate()
	for i := range 1000 {
		takeLock(t, c, strconv.Itoa(i), start)
		c.BeginTerm(start).TryRelease(start)
	}
	check.Equal(t, "ended identities", len(c.ids.ended), maxIdentities)
	check.Equal(t, "unreleased identities", len(c.ids.unreleased), maxIdentities)
}
