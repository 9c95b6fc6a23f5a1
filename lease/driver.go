package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/stepdown/stepdown/internal/sleep"
)

// forbiddenWatchRetry is how often a Role that lacks watch is given a new chance.
const forbiddenWatchRetry = 5 * time.Minute

// A lock joins a machine to its store.
type lock struct {
	*machine
	name  string
	index int // in connection.stores

	lastErr      error
	restartWatch context.CancelFunc
}

var errNoAnswer = errors.New("no answer yet")

// trouble is why requests for the lock have not got anywhere.
func (l *lock) trouble() error { return cmp.Or(l.lastErr, errNoAnswer) }

// update is the way to the Elector's state. It first ends a term whose
// time has run out, so that change sees the truth even if the timer is late,
// and afterwards sends whatever the machines ask for.
func (e *Elector) update(change func(now time.Time)) {
	e.turn <- struct{}{}
	e.takeTurn(change, true)
}

// glance is update for each write's bookkeeping. In the middle of a term nothing
// waits for that, so the machines need not be asked.
func (e *Elector) glance(change func(now time.Time)) {
	e.turn <- struct{}{}
	if now := time.Now(); e.leading() && !e.term.closing && now.Before(e.deadline()) {
		change(now)
		<-e.turn
		return
	}
	e.takeTurn(change, true)
}

// takeTurn runs change in a turn that the caller has taken, and gives it back.
func (e *Elector) takeTurn(change func(now time.Time), notify bool) {
	now := time.Now()
	for _, l := range e.locks {
		l.expire(now)
	}
	e.noticeLoss(now)
	change(now)
	e.noticeLoss(now)
	e.advance(now)

	if notify && e.changed != nil {
		close(e.changed)
		e.changed = nil
	}
	after := e.after
	e.after = nil
	<-e.turn
	for _, f := range after {
		f()
	}
}

// await calls done after each update until it is true, or ctx has ended.
func (e *Elector) await(ctx context.Context, done func(now time.Time) bool) (isDone bool) {
	for {
		var changed chan struct{}
		e.turn <- struct{}{}
		e.takeTurn(func(now time.Time) {
			if e.changed == nil {
				e.changed = make(chan struct{})
			}
			isDone, changed = done(now), e.changed
		}, false)
		if isDone {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}

// note logs once the turn is over.
func (e *Elector) note(message string, keysAndValues ...any) {
	e.after = append(e.after, func() { e.logger.Info(message, keysAndValues...) })
}

func (e *Elector) advance(now time.Time) {
	if e.life == nil {
		return
	}
	if e.closed {
		e.timer.Stop()
		return
	}
	e.sequence(now)
	wake := now.Add(reminderInterval)
	if now.Before(e.quietUntil) {
		wake = earliest(wake, e.quietUntil)
	}
	for _, l := range e.locks {
		for {
			req, at := l.next(now)
			if req == nil {
				wake = earliest(wake, at)
				break
			}
			e.send(l, req)
		}
	}
	if e.timer == nil {
		e.timer = time.AfterFunc(wake.Sub(now), func() { e.update(func(time.Time) {}) })
	} else {
		e.timer.Reset(wake.Sub(now))
	}
}

// sequence takes the Lease first and lets it go last.
func (e *Elector) sequence(now time.Time) {
	switch {
	case e.candidate != "":
		// Nothing is written until each lock has been seen to be usable.
		mayTake := !slices.ContainsFunc(e.locks, func(l *lock) bool { return !l.view.known || l.view.unusable != nil })
		for _, l := range e.locks {
			switch {
			case !mayTake:
				l.abandon()
			case l.state == observing:
				l.acquire()
			}
			mayTake = mayTake && l.state == holding
		}

	case e.unwinding:
		for _, l := range slices.Backward(e.locks) {
			if l.owing() {
				if l.state != settling && !now.Before(e.quietUntil) {
					l.release()
				}
				return
			}
			l.abandon()
		}
		e.unwinding = false
	}
}

// unwind begins to let go of the locks.
func (e *Elector) unwind() {
	e.unwinding = true
	for _, l := range e.locks {
		if l.state == acquiring {
			l.abandon()
		}
	}
}

// awaitUnwound gives unwind one renew deadline from when it may first write, and
// then leaves what remains to expire.
func (e *Elector) awaitUnwound(ctx context.Context) (err error) {
	var begins time.Time
	e.update(func(now time.Time) { begins = latest(now, e.quietUntil) })
	ctx, cancel := context.WithDeadline(ctx, begins.Add(e.timings.renewDeadline))
	defer cancel()
	if e.await(ctx, func(time.Time) bool { return !e.unwinding }) {
		return nil
	}
	e.update(func(time.Time) {
		if !e.unwinding {
			return
		}
		for _, l := range e.locks {
			if l.owing() {
				err = fmt.Errorf("could not free the %s, so a successor may have to wait for it to expire: %w", l.name, l.trouble())
			}
			l.abandon()
		}
		e.unwinding = false
	})
	return err
}

func (e *Elector) addLock(name string, deletionReleases bool) {
	ended := func(identity string) bool { return slices.Contains(e.ended, identity) }
	l := &lock{machine: newMachine(e.timings, deletionReleases, e.jitter, ended), name: name, index: len(e.locks), restartWatch: func() {}}
	e.locks = append(e.locks, l)
	e.goroutines.Go(func() { e.watch(l) })
}

func (e *Elector) send(l *lock, req *request) {
	if req.reconnect {
		e.reconnect()
	}
	link, timeout := e.link, e.timings.attemptTimeout()
	if req.verb == verbRead && l.index > 0 {
		timeout *= 2 // a legacy lock's owner Pod is read too
	}
	e.inFlight[req] = struct{}{}
	e.goroutines.Go(func() {
		ctx, cancel := context.WithTimeout(e.life, timeout)
		defer cancel()
		var r record
		conn, err := link.connection()
		if err == nil {
			r, err = conn.stores[l.index].do(ctx, req)
		}
		e.update(func(now time.Time) {
			switch {
			case e.closed:
			case conn == nil && e.link == link:
				e.reconnect() // a certificate file may be readable next time
			case err == nil || req.conflicted(err):
				e.answeredOn(link)
			}
			e.answered(now, l, req, r, err)
		})
	})
}

func (e *Elector) answered(now time.Time, l *lock, req *request, r record, err error) {
	delete(e.inFlight, req)
	if e.closed {
		return
	}
	outrun := l.pending != req && req.conflicted(err) // by another attempt of ours
	l.answered(now, req, r, err)
	if req.verb == verbRenew && !outrun {
		e.metrics.observeRenewal(now.Sub(req.sent), err)
	}

	l.lastErr = nil
	if err != nil && (!req.conflicted(err) || l.unexplained()) {
		l.lastErr = clipError(err)
		e.after = append(e.after, func() {
			e.logger.Error(clipError(err), "Request for the lock failed", "lock", l.name, "verb", req.verb)
		})
	}
	if l.watchStalled() {
		l.restartWatch()
	}
}

// watch keeps a watch open on l. The machine polls while there is none.
func (e *Elector) watch(l *lock) {
	saidForbidden := false
	for failures := 0; e.life.Err() == nil; {
		ctx, restart := context.WithCancel(e.life)
		var link *link
		e.update(func(time.Time) {
			link, l.restartWatch = e.link, restart
			l.watching(true)
		})

		began := time.Now()
		conn, err := link.connection()
		if err == nil {
			err = conn.stores[l.index].watch(ctx, func(r record) {
				e.update(func(now time.Time) { l.watched(now, r) })
			})
		}
		if ctx.Err() != nil || time.Since(began) > e.timings.retry {
			failures = 0
		} else {
			var pause time.Duration
			e.update(func(time.Time) {
				pause = e.timings.backoff(failures, e.jitter())
				l.watching(false)
			})
			failures++
			if apierrors.IsForbidden(err) {
				// A server that has just started forbids everything for a moment.
				pause = min(pause<<min(max(failures-8, 0), 16), forbiddenWatchRetry)
				if !saidForbidden {
					e.logger.Info("Watching the lock is forbidden, so it is polled: grant the watch verb for a quick handover", "lock", l.name, "err", clipError(err))
				}
				saidForbidden = true
			} else if err != nil {
				e.logger.V(2).Info("Watch on the lock failed", "lock", l.name, "err", clipError(err))
			}
			sleep.For(ctx, pause)
		}
		restart()
	}
}
