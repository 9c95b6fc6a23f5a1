package driver

import (
	"context"
	"slices"
	"time"

	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/pacing"
)

// A lock is an [election.Lock] with what it takes to talk to the server about it.
// The Driver's mutex guards it.
type lock struct {
	*election.Lock
	pacer *pacing.Pacer
	// index is the lock's place in store.Connection.Stores.
	index int

	// lastErr is the error of the last request that returned, if it had one.
	lastErr error
	// failingSince is when the current run of failed requests began, or zero.
	failingSince time.Time
	restartWatch context.CancelFunc
}

// sendDue sends every request that is due, and returns when the next update is.
func (d *Driver) sendDue(s State) (next time.Time) {
	s.UpdateAt(s.QuietUntil())
	next = d.nextUpdate
	for _, l := range d.locks {
		attempt, askAgain := l.pacer.Next(s.Now)
		for ; attempt != nil; attempt, askAgain = l.pacer.Next(s.Now) {
			if attempt.Reconnect {
				d.pool.Reconnect()
			}
			d.send(l, attempt.Request)
		}
		if askAgain.Before(next) {
			next = askAgain
		}
	}
	return next
}

// send makes the request in a new goroutine, which reports the result in an update.
func (d *Driver) send(l *lock, req *election.Request) {
	lazy, timeout := d.pool.Current(), d.timings.RequestTimeout()
	if req.Verb == election.Read && l.index > 0 {
		timeout *= 2 // reading a legacy lock includes reading its owner Pod
	}
	d.inFlight[req] = struct{}{}
	d.goroutines.Go(func() {
		ctx, cancel := context.WithTimeout(d.ctx, timeout)
		defer cancel()
		var r election.Record
		conn, err := lazy.Get()
		if err == nil {
			r, err = conn.Stores[l.index].Do(ctx, req)
		}
		d.Update(func(s State) {
			delete(d.inFlight, req)
			if !d.running {
				return
			}
			switch {
			case conn == nil && d.pool.Current() == lazy:
				// The client could not be built. A certificate file that was unreadable
				// may be readable next time.
				d.pool.Reconnect()
			case err == nil || req.Conflicted(err):
				// The last attempt has no time to go back to a slow connection.
				hurry := slices.ContainsFunc(d.locks, func(l *lock) bool { return l.pacer.OnLastAttempt() })
				d.pool.Answered(lazy, !hurry)
			}
			d.handleResult(s, l, req, r, err)
		})
	})
}

func (d *Driver) handleResult(s State, l *lock, req *election.Request, r election.Record, err error) {
	// A renewal that conflicts with our own second attempt is not a failure.
	if lostToOurselves := l.pacer.Superseded(req) && req.Conflicted(err); req.Verb == election.Renew && !lostToOurselves {
		d.hooks.Renewed(s.Now.Sub(req.SentAt), err)
	}

	l.lastErr = nil
	if err == nil {
		l.pacer.Succeeded(s.Now, req, r)
		if req.Verb == election.Release && req.Note.Dead {
			d.logger.Info("Released the lock of a process that ran here before and is dead", "lock", l.Name(), "holder", clip.Name(req.Note.Holder))
		}
		if req.Verb != election.Read || !l.pacer.ConflictsUnexplained() {
			l.failingSince = time.Time{}
		}
		if req.Verb != election.Read {
			d.health.denied, d.health.failedReviews = nil, 0
		}
	} else {
		l.pacer.Failed(s.Now, req, err)
		if !req.Conflicted(err) || l.pacer.ConflictsUnexplained() {
			l.lastErr = clip.Error(err)
			// A request that timed out after a later one succeeded is old news.
			if l.failingSince.IsZero() && l.pacer.Failing() {
				l.failingSince = req.SentAt
			}
			d.logger.Error(l.lastErr, "Request for the lock failed", "lock", l.Name(), "verb", req.Verb)
		}
	}
	if l.pacer.WatchStalled() {
		// The server's watch cache may be stuck although its reads and writes work.
		d.pool.Reconnect()
	}
}
