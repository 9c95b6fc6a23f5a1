// Package pacing decides when to send the next request for a lock, and whether to
// send it on a new connection. Package election decides what that request does, so
// nothing here can cause a second writer. Like that package, this one does no I/O,
// reads no clock and is not safe for concurrent use.
//
// The aim is to keep a term through trouble, and to be quiet otherwise:
//
//   - A leader renews once per retry period. A standby relies on its watch, and
//     reads only if the watch is down or two renewals have failed to show up.
//   - Failures back off, and the server's Retry-After is honoured. While requests
//     fail the watch is not retried, so an outage sees one stream of retries.
//   - A request that is slow to be answered is hedged: a second one goes out on a
//     new connection, and the first is left to run.
//   - Just before its deadline a leader makes a last attempt, on a new connection
//     and regardless of all the above.
package pacing

import (
	"context"
	"errors"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/stepdown/stepdown/lease/internal/election"
)

const (
	firstBackoff = 50 * time.Millisecond

	// failuresPerConnection is how many server errors in a row lead to a new
	// connection. A load balancer keeps a connection on one server, even a broken one.
	failuresPerConnection = 5

	// maxMissedByWatch is how many changes of the lock we may learn from answers,
	// with nothing from the watch, before the watch counts as stalled.
	maxMissedByWatch = 3

	// A server that has just started forbids everything for a moment, so a forbidden
	// watch is retried as usual at first. After that the Role probably lacks the
	// verb, and the pause grows to maxForbiddenPause.
	quickForbiddenRetries = 8
	maxForbiddenPause     = 5 * time.Minute
)

// A Pacer times the requests and the watch of one lock.
type Pacer struct {
	lock    *election.Lock
	timings Timings
	random  func() float64

	// state and generation are the lock's, as of the last call of followLock.
	state      election.State
	generation int

	// pending is the latest request, until it is answered or stops mattering.
	pending *election.Request
	// hedges counts the requests that were hedged since the server last answered.
	hedges int
	// unreachable is set from a failure or a hedge until we hear from the server.
	unreachable bool
	// lastAttemptFor is the deadline for which the last attempt has been made.
	lastAttemptFor time.Time

	// conflicts counts the writes on the current view that conflicted.
	conflicts                     int
	errorBackoff, conflictBackoff backoff
	backoffUntil, retryAfter      time.Time
	// badConnection is set when a failure suggests that the connection is at fault.
	badConnection bool

	// The last successful request took latency, and was answered at succeededAt.
	latency             time.Duration
	succeededAt, readAt time.Time

	// polling is set while there is no watch.
	polling                        bool
	missedByWatch                  int
	watchBackoff, forbiddenBackoff backoff
}

// New returns a Pacer for lock. random returns numbers in [0, 1) for jitter. It is
// a parameter so that a simulation can seed it.
func New(lock *election.Lock, t Timings, random func() float64) *Pacer {
	usual := backoff{first: firstBackoff, limit: t.RetryPeriod / 2}
	return &Pacer{
		lock: lock, timings: t, random: random,
		errorBackoff: usual, conflictBackoff: usual, watchBackoff: usual,
		forbiddenBackoff: backoff{first: t.RetryPeriod, limit: maxForbiddenPause},
	}
}

// An Attempt is a request that is due.
type Attempt struct {
	*election.Request
	// Reconnect asks for the request to be sent on a new connection.
	Reconnect bool
}

// Next returns an attempt to make now. If none is due, it returns nil and the time
// at which to ask again, unless something happens sooner.
func (p *Pacer) Next(now time.Time) (_ *Attempt, askAgain time.Time) {
	p.followLock()
	due := latest(p.usualTime(now), p.backoffUntil, p.retryAfter)
	if p.pending != nil {
		due = latest(due, p.pending.SentAt.Add(p.hedgeDelay()))
	}
	reconnect := p.pending != nil || p.badConnection

	if p.lock.State() == election.Holding {
		deadline := p.lock.Deadline()
		if !p.OnLastAttempt() {
			lastAttempt := deadline.Add(-p.timings.lastAttemptLead())
			due = earliest(due, lastAttempt)
			if !now.Before(lastAttempt) {
				// Ignore the backoff and Retry-After from here on, so that a conflict
				// can be retried before the deadline.
				p.lastAttemptFor, reconnect = deadline, true
				p.backoffUntil, p.retryAfter = time.Time{}, time.Time{}
			}
		}
		due = earliest(due, deadline) // wake up in time to report the loss
	}
	if now.Before(due) {
		return nil, due
	}
	if p.pending != nil {
		p.hedges++
		p.unreachable = true
	}
	p.pending, p.badConnection = p.lock.NewRequest(now), false
	return &Attempt{Request: p.pending, Reconnect: reconnect}, now
}

// followLock forgets the trouble that no longer applies once the lock has moved on.
func (p *Pacer) followLock() {
	state, view := p.lock.State(), p.lock.View()
	if view.Generation != p.generation {
		p.conflicts = 0
		p.conflictBackoff.reset()
	}
	if state != p.state && (state == election.Acquiring || state == election.Releasing) {
		p.backoffUntil = time.Time{}
		// A release need not wait for an update that is under way, because at worst
		// the two conflict. It does wait for a create.
		if state == election.Releasing && view.Exists {
			p.pending = nil
		}
	}
	p.state, p.generation = state, view.Generation
}

// usualTime is when the next request is due if nothing has gone wrong.
func (p *Pacer) usualTime(now time.Time) time.Time {
	view := p.lock.View()
	switch verb := p.lock.NextVerb(now); {
	case verb == election.Renew && !p.lock.RenewalIsUrgent():
		return p.lock.RenewedAt().Add(p.timings.RetryPeriod)
	case verb != election.Read || p.lock.NeedsRead():
		return now
	}

	poll := p.readAt.Add(p.timings.RetryPeriod)
	if !p.polling {
		// A watch can stall without an error, so check on it after a long silence.
		poll = latest(poll, view.ChangedAt.Add(p.timings.MaxSilence()))
	}
	if at, ok := p.lock.FreeingAt(); ok {
		return earliest(at, poll)
	}
	if p.lock.State() == election.Acquiring && p.lock.Free(poll) {
		return p.lock.MayTryAt()
	}
	return poll
}

// hedgeDelay is how long the pending request may take before it is hedged. If the
// server was slow a moment ago, the request gets twice as long as the server took
// then. Otherwise a slow server would get every request twice.
func (p *Pacer) hedgeDelay() time.Duration {
	sentAt, usual := p.pending.SentAt, p.timings.HedgeDelay()
	if p.hedges > 1 && !p.inHurry() {
		usual = max(usual, p.timings.outagePause())
	}
	if sentAt.Sub(p.succeededAt) > p.timings.MaxSilence() {
		return usual
	}
	delay := 2 * p.latency
	if p.lock.State() == election.Holding {
		// Leave the second request enough time to save the term.
		delay = min(delay, p.lock.Deadline().Sub(sentAt)-p.latency-p.timings.lastAttemptLead())
	}
	return max(usual, delay)
}

// Succeeded passes the result of a successful request on to the lock.
func (p *Pacer) Succeeded(now time.Time, req *election.Request, r election.Record) {
	// If req was hedged, the other request has nothing to add.
	if p.pending != nil && p.pending.Verb == req.Verb && p.pending.Generation == req.Generation {
		p.pending = nil
	}
	p.errorBackoff.reset()
	p.hedges, p.unreachable = 0, false
	p.backoffUntil, p.latency, p.succeededAt = time.Time{}, now.Sub(req.SentAt), now
	if req.Verb == election.Read {
		p.readAt = now
	}
	if changed := p.lock.Succeeded(now, req, r); changed {
		p.missedByWatch++
	}
}

// Failed passes the error of a request on to the lock, and backs off.
func (p *Pacer) Failed(now time.Time, req *election.Request, err error) {
	p.lock.Failed(req, err)

	superseded := p.Superseded(req)
	if seconds, ok := apierrors.SuggestsClientDelay(err); ok && (!superseded || !p.OnLastAttempt()) {
		p.retryAfter = now.Add(min(time.Duration(seconds)*time.Second, p.timings.LeaseDuration))
	}
	if superseded {
		// An old failure says nothing about the connection now in use, and a pause
		// could outlast the term.
		return
	}
	p.pending = nil
	p.unreachable = !req.Conflicted(err) && !apierrors.IsForbidden(err)

	switch {
	case !req.Conflicted(err):
		p.backoffUntil = now.Add(p.pauseAfterError(now))
		keepsFailing := p.errorBackoff.failures%failuresPerConnection == 0 && !election.Rejected(err)
		p.badConnection = keepsFailing || errors.Is(err, context.DeadlineExceeded)
	case req.Generation == p.generation:
		if p.conflicts++; p.ConflictsUnexplained() {
			p.backoffUntil = now.Add(p.jitter(p.conflictBackoff.fail()))
		}
	}
}

// pauseAfterError backs off as usual at first. If the errors go on, it allows a longer
// pause where nothing depends on a quick retry.
func (p *Pacer) pauseAfterError(now time.Time) time.Duration {
	pause, longest := p.errorBackoff.fail(), p.timings.outagePause()
	if p.lock.State() == election.Holding {
		longest = p.timings.leaderOutagePause(p.lock.Deadline().Sub(now))
	}
	urgent := p.lock.State() == election.Releasing || p.lock.State() == election.Holding && longest <= pause
	if pause < p.errorBackoff.limit || urgent {
		return p.jitter(pause)
	}
	longest = max(pause, longest)
	return longest - time.Duration(p.random()*float64(longest/5))
}

// inHurry reports whether a term or a handover depends on the next request.
func (p *Pacer) inHurry() bool {
	return p.lock.State() == election.Holding || p.lock.State() == election.Releasing
}

// Failing reports whether the latest requests have failed, or gone unanswered.
func (p *Pacer) Failing() bool {
	return p.errorBackoff.failures > 0 || p.hedges > 0 || p.ConflictsUnexplained()
}

// Unreachable reports whether the requests for the lock do not get through.
func (p *Pacer) Unreachable() bool { return p.unreachable }

// Superseded reports whether req, which is still out, is no longer waited for.
func (p *Pacer) Superseded(req *election.Request) bool { return p.pending != req }

// ConflictsUnexplained reports whether writes keep conflicting although reads show
// no change, as when a webhook or a proxy answers 409. That is a failure to report,
// and not a race that another candidate won.
func (p *Pacer) ConflictsUnexplained() bool { return p.conflicts > 1 }

// OnLastAttempt reports whether the last attempt before the deadline has gone out.
func (p *Pacer) OnLastAttempt() bool {
	return p.lock.State() == election.Holding && p.lastAttemptFor.Equal(p.lock.Deadline())
}

// jitter returns between half and all of pause. The jitter of wait.Backoff cannot
// be seeded, and would exceed the limit.
func (p *Pacer) jitter(pause time.Duration) time.Duration {
	return pause/2 + time.Duration(p.random()*float64(pause/2))
}

func earliest(times ...time.Time) time.Time { return slices.MinFunc(times, time.Time.Compare) }
func latest(times ...time.Time) time.Time   { return slices.MaxFunc(times, time.Time.Compare) }
