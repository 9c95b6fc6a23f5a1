package lease

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// failuresPerConnection is how many prompt failures in a row a connection is allowed.
const failuresPerConnection = 5

type state int

const (
	observing state = iota
	acquiring
	holding
	// settling leaves nothing of the identity on the lock, now or later.
	settling
)

// A machine makes every decision about one lock. It has no clock, does no I/O
// and starts no goroutine: it is told the time and what happened, and next says
// what to send.
type machine struct {
	timings timings
	jitter  func() float64
	// ended reports whether an identity is proven never to write again.
	ended func(identity string) bool

	view     view
	state    state
	identity string
	// former are earlier identities that have yet to be settled.
	former []string

	// mine and renewedAt are the claim and the time of sending of the last
	// write that was answered with success.
	mine      claim
	renewedAt time.Time
	// lastChanceUsed is reset by each renewal.
	lastChanceUsed bool
	// loss is why holding turned into observing.
	loss error

	// doubted counts the writes on the view that may have landed, or may yet.
	// Writes on any earlier view can only conflict.
	doubted int
	// writes counts all that were ever sent, which orders a read among them.
	writes int
	// conflicts counts the writes on the view that conflicted.
	conflicts int

	// outdated is set when the view is known, or feared, to be behind.
	outdated bool
	readAt   time.Time
	// polling is set while there is no watch.
	polling bool
	// unwatched counts the states learned from answers since the watch spoke.
	unwatched int

	// pending is the latest request, until it is answered.
	pending                  *request
	failures                 int
	backoffUntil, retryAfter time.Time
	// distrusted is set when a failure casts doubt on the connection.
	distrusted bool

	// The last request that succeeded took latency, and ended at succeededAt.
	latency     time.Duration
	succeededAt time.Time
}

func newMachine(t timings, deletionReleases bool, jitter func() float64, ended func(string) bool) *machine {
	return &machine{
		timings: t, jitter: jitter, ended: ended, outdated: true,
		view: view{fallback: t.recorded(), deletionReleases: deletionReleases},
	}
}

// become gives up whatever was held under the last identity. A lock that names
// it is left to expire, unless it was being let go.
func (m *machine) become(identity string, lettingGo bool) {
	if m.former = appendBounded(m.former, m.identity); !lettingGo {
		m.former = nil
	}
	m.state, m.identity = observing, identity
}

func (m *machine) acquire() { m.state, m.backoffUntil = acquiring, time.Time{} }

// release waits for a create that is under way, but not for an update: at worst
// the two conflict.
func (m *machine) release() {
	m.state, m.backoffUntil = settling, time.Time{}
	if m.view.exists {
		m.pending = nil
	}
}

func (m *machine) abandon() { m.state = observing }

// deadline is when the right to write ends. It runs from the sending, because
// a standby may have seen the renewal at any moment after that.
func (m *machine) deadline() time.Time { return m.renewedAt.Add(m.timings.renewDeadline) }

// expire must precede every other call that is given the same time.
func (m *machine) expire(now time.Time) {
	if m.state == holding && !now.Before(m.deadline()) {
		m.state, m.loss = observing, fmt.Errorf("no renewal succeeded within the renew deadline of %v", m.timings.renewDeadline)
	}
}

// watching says that a watch is being opened, or that it has failed.
func (m *machine) watching(open bool) { m.polling, m.unwatched = !open, 0 }

// watched takes in a record from the watch, which may lag by any amount.
func (m *machine) watched(now time.Time, r record) {
	m.unwatched = 0
	switch newer, comparable := m.view.newer(r); {
	case !comparable:
		m.outdated = m.outdated || r.key() != m.view.key()
	case newer:
		m.learn(now, r)
		if m.state == acquiring && (m.pending == nil || m.pending.verb == verbRead) {
			// Trouble with reads is no reason to sit out a release.
			m.pending, m.backoffUntil = nil, time.Time{}
		}
	}
}

// answered takes in the outcome of a request.
func (m *machine) answered(now time.Time, req *request, r record, err error) {
	superseded, onView := m.pending != req, req.epoch == m.view.epoch
	if !superseded {
		m.pending = nil
	}
	// A conflict stays in doubt until the next read, since a proxy that repeats
	// a request makes it conflict with itself.
	if req.verb != verbRead && onView && definite(err) && !req.conflicted(err) {
		m.doubted--
	}
	overruled := superseded && m.onLastChance()
	if seconds, ok := apierrors.SuggestsClientDelay(err); ok && !overruled {
		m.retryAfter = now.Add(min(time.Duration(seconds)*time.Second, m.timings.duration))
	}

	switch {
	case err == nil:
		m.failures, m.backoffUntil = 0, time.Time{}
		m.latency, m.succeededAt = now.Sub(req.sent), now
		if twin := m.pending; twin != nil && twin.verb == req.verb && twin.epoch == req.epoch {
			m.pending = nil // it was sent beside req, and has nothing to add
		}
		m.succeeded(now, req, r)
	case req.conflicted(err):
		m.outdated = m.outdated || onView
		if onView && !superseded {
			if m.conflicts++; m.unexplained() {
				m.backoffUntil = now.Add(m.timings.backoff(m.conflicts-2, m.jitter()))
			}
		}
	case superseded:
		// Old trouble says nothing of the connection now in use, and a pause
		// could outlast the term.
	default:
		m.backoffUntil = now.Add(m.timings.backoff(m.failures, m.jitter()))
		m.failures++
		// A balancer keeps a connection on one server, even if that one is broken.
		m.distrusted = errors.Is(err, context.DeadlineExceeded) || m.failures%failuresPerConnection == 0 && !definite(err)
	}
}

// unexplained reports whether writes go on conflicting although reads show no
// change, as when a webhook or a proxy answers 409. That is a failure, not a race.
func (m *machine) unexplained() bool { return m.conflicts > 1 }

func (m *machine) succeeded(now time.Time, req *request, r record) {
	if req.verb == verbRead {
		m.readAt = now
		if m.state == settling && m.unfenceable() && req.writes == m.writes {
			m.doubted = 0
		}
	}
	// If nothing was learned while the request was out, its answer is the
	// latest whatever its version, as after a restore of etcd.
	switch newer, comparable := m.view.newer(r); {
	case req.epoch == m.view.epoch || newer:
		if m.learn(now, r) {
			m.unwatched++
		}
	case !comparable:
		m.outdated = m.outdated || r.key() != m.view.key()
	case r.key() == m.view.key():
		m.learn(now, r) // only a read knows whether an owner Pod has ended
	}

	if req.verb != verbAcquire && req.verb != verbRenew || req.by != m.identity || req.sent.Before(m.renewedAt) {
		return
	}
	inTime := now.Before(req.sent.Add(m.timings.renewDeadline))
	if m.state == holding || m.state == acquiring && inTime && m.view.holder == m.identity {
		m.state, m.mine, m.renewedAt, m.lastChanceUsed = holding, req.claim, req.sent, false
	}
}

func (m *machine) learn(now time.Time, r record) (moved bool) {
	if moved = m.view.adopt(now, r); moved {
		m.doubted, m.conflicts = 0, 0
	}
	m.outdated = false
	switch {
	case m.state != holding || !r.exists || r.holder == m.identity:
	case r.holder == "":
		m.state, m.loss = observing, errors.New("its holder was blanked")
	default:
		m.state, m.loss = observing, fmt.Errorf("it is now held by %q", clip(r.holder))
	}
	return moved
}

// next returns a request to send now, or else the time by which to ask again.
func (m *machine) next(now time.Time) (_ *request, wake time.Time) {
	verb, due := m.plan(now)
	if m.outdated {
		verb, due = verbRead, now
	}

	due = latest(due, m.backoffUntil, m.retryAfter)
	if m.pending != nil {
		due = latest(due, m.pending.sent.Add(m.patience()))
	}
	reconnect := m.pending != nil || m.distrusted

	if m.state == holding {
		if lastChance := m.deadline().Add(-m.timings.lastChance()); !m.lastChanceUsed {
			due = earliest(due, lastChance)
			if !now.Before(lastChance) {
				// The server's wishes are spent too, so that a conflict can be
				// followed up in the time that is left.
				m.lastChanceUsed, reconnect, m.backoffUntil, m.retryAfter = true, true, time.Time{}, time.Time{}
			}
		}
		due = earliest(due, m.deadline())
	}
	if now.Before(due) {
		return nil, due
	}
	return m.send(now, verb, reconnect), now
}

// patience is how long the pending request gets before another is sent beside it.
// A server that was slow a moment ago gets longer, if that leaves the other
// request time to save the term.
func (m *machine) patience() time.Duration {
	sent, usual := m.pending.sent, m.timings.patience()
	switch {
	case sent.Sub(m.succeededAt) > m.timings.silence():
		return usual
	case m.state == holding:
		return max(usual, min(2*m.latency, m.deadline().Sub(sent)-m.latency-m.timings.lastChance()))
	}
	return max(usual, 2*m.latency)
}

// onLastChance reports whether the term hangs on the attempt that is under way.
func (m *machine) onLastChance() bool { return m.state == holding && m.lastChanceUsed }

// plan is what the state calls for, and when, if the view is current.
func (m *machine) plan(now time.Time) (verb, time.Time) {
	v := &m.view
	// A watch can stall in silence, so a long silence is checked.
	check := m.readAt.Add(m.timings.retry)
	if !m.polling {
		check = latest(check, v.changedAt.Add(m.timings.silence()))
	}

	switch m.state {
	case holding:
		if !v.exists {
			return verbRenew, now
		}
		return verbRenew, m.renewedAt.Add(m.timings.retry)

	case acquiring:
		if m.free(now) {
			return verbAcquire, now
		}
		if m.free(check) {
			return verbAcquire, v.freeAt
		}

	case settling:
		switch {
		case !m.owing():
		case m.unfenceable():
			return verbRead, now
		case v.exists && !m.named():
			return verbFence, now
		default:
			// Where the lock is missing this creates it, free, which is the only
			// way to fence an earlier create.
			return verbRelease, now
		}

	case observing:
	}
	return verbRead, check
}

// free reports whether the lock may be taken at the given time, if it stays as
// it is.
func (m *machine) free(at time.Time) bool {
	v := &m.view
	if !v.known || v.pin != "" || v.unusable != nil {
		return false
	}
	return !at.Before(v.freeAt) || v.heldBy != "" && (v.heldBy == m.identity || m.ended(v.heldBy))
}

// owing reports whether the lock names this candidate, or may yet come to.
func (m *machine) owing() bool { return m.doubted > 0 || m.named() }

func (m *machine) named() bool {
	holder := m.view.holder
	return holder != "" && (holder == m.identity || slices.Contains(m.former, holder))
}

// unfenceable is true of a leader-for-life lock that is missing: nothing that
// leaves it free can stop a create. One that a last read does not show, and that
// lands all the same, goes with its Pod or expires.
func (m *machine) unfenceable() bool { return m.view.deletionReleases && !m.view.exists }

// watchStalled reports whether answers keep telling what the watch has not.
func (m *machine) watchStalled() bool { return !m.polling && m.unwatched >= 3 }

func (m *machine) send(now time.Time, verb verb, reconnect bool) *request {
	req := &request{verb: verb, base: m.view.record, by: m.identity, reconnect: reconnect, sent: now, epoch: m.view.epoch, writes: m.writes}
	m.pending, m.distrusted = req, false
	if verb == verbRead {
		return req
	}

	m.writes++
	m.doubted++
	stamp := now.UnixMicro()
	if stamp == req.base.renewed {
		stamp++ // a write that changes nothing is not seen by anyone
	}
	switch verb {
	case verbAcquire:
		req.claim = claim{m.identity, m.timings.recorded(), stamp, stamp, req.base.transitions}
		if req.base.exists && req.base.holder != m.identity {
			req.claim.transitions = max(0, req.base.transitions+1)
		}
	case verbRenew:
		req.claim = m.mine
		req.claim.renewed = stamp
	case verbRelease:
		req.claim = claim{"", releasedDuration, stamp, stamp, req.base.transitions}
	case verbFence, verbRead: // they claim nothing
	}
	return req
}

func earliest(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}

func latest(first time.Time, rest ...time.Time) time.Time {
	for _, t := range rest {
		if t.After(first) {
			first = t
		}
	}
	return first
}
