package pacing

import (
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/stepdown/stepdown/lease/internal/election"
)

// WatchShouldWait reports whether opening a watch is pointless for now, because the
// requests for the lock do not get through. The lock is polled until a watch is opened.
func (p *Pacer) WatchShouldWait() bool {
	p.polling = p.polling || p.unreachable
	return p.unreachable
}

// WatchOpened records that a watch is being opened, so that polling can stop.
func (p *Pacer) WatchOpened() { p.polling, p.missedByWatch = false, 0 }

// Watched passes a record from the watch on to the lock.
func (p *Pacer) Watched(now time.Time, r election.Record) {
	p.missedByWatch, p.unreachable = 0, false
	newer := p.lock.Watched(now, r)
	if newer && p.lock.State() == election.Acquiring && (p.pending == nil || p.pending.Verb == election.Read) {
		// The lock may have been released. Do not let a slow or failed read delay the
		// attempt to take it.
		p.pending, p.backoffUntil = nil, time.Time{}
	}
}

// WatchStalled reports whether answers keep showing changes that the watch has not
// delivered, in which case it should be reopened on a new connection.
// It reports each stall once.
func (p *Pacer) WatchStalled() bool {
	stalled := !p.polling && p.missedByWatch >= maxMissedByWatch
	if stalled {
		p.missedByWatch = 0
	}
	return stalled
}

// WatchEnded records a watch that ran for a good while, or that we closed
// ourselves. The next one can be opened at once.
func (p *Pacer) WatchEnded() {
	p.watchBackoff.reset()
	p.forbiddenBackoff.reset()
}

// WatchFailed records a watch that ended early, with or without an error. It
// returns how long to wait before opening the next. Until then the lock is polled.
func (p *Pacer) WatchFailed(err error) (pause time.Duration) {
	p.polling = true
	pause = p.jitter(p.watchBackoff.fail())
	if apierrors.IsForbidden(err) && p.watchBackoff.failures > quickForbiddenRetries {
		return p.forbiddenBackoff.fail()
	}
	return pause
}
