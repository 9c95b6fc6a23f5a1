package lease

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// progressInterval is how often a release says which writes it is waiting for.
const progressInterval = 5 * time.Second

var (
	errReleased  = errors.New("the lease was released")
	errAbandoned = errors.New("the lease was abandoned")
)

// A term implements lifecycle.Term.
type term struct {
	elector  *Elector
	identity string
	lost     chan struct{}

	// Guarded by the elector's turn, which makes closing the guard atomic with
	// admitting a write.
	opened, closing bool
	err             error
	writes          map[*write]struct{}
	expiry          time.Time // when standbys may take over, once ended
}

func (e *Elector) leading() bool { return e.term != nil && e.term.err == nil }

func (e *Elector) beginTerm() *term {
	e.term = &term{elector: e, identity: e.candidate, lost: make(chan struct{}), writes: map[*write]struct{}{}}
	e.candidate = ""
	e.metrics.terms.Inc()
	e.note("Lease acquired", "identity", e.term.identity)
	e.recordEvent(e.term.identity, "became leader")
	return e.term
}

// noticeLoss ends the term if any of its locks is no longer held.
func (e *Elector) noticeLoss(now time.Time) {
	if !e.leading() {
		return
	}
	i := slices.IndexFunc(e.locks, func(l *lock) bool { return l.state != holding })
	if i < 0 {
		return
	}
	t, err := e.term, fmt.Errorf("lost the %s: %w", e.locks[i].name, e.locks[i].loss)
	t.abandon(now, err)
	close(t.lost)
	e.metrics.losses.Inc()
	e.after = append(e.after, func() { e.logger.Error(err, "Lease lost", "identity", t.identity) })
}

// abandon ends the term and leaves its locks as they are.
func (t *term) abandon(now time.Time, cause error) {
	e := t.elector
	t.err, t.expiry = cause, e.deadline().Add(e.timings.margin())
	for _, l := range e.locks {
		l.abandon()
	}
	for w := range t.writes {
		w.cancel(fmt.Errorf("%w, and the write may or may not have landed: %w", cause, context.Canceled))
		// A cancelled write can still land. A successor in this process owes it
		// the same margin as one anywhere else.
		e.quietUntil = now.Add(e.timings.margin())
	}
	e.recordEvent(t.identity, "stopped leading")
}

// deadline is when the current term ends unless it is renewed.
func (e *Elector) deadline() time.Time {
	deadline := e.locks[0].deadline()
	for _, l := range e.locks[1:] {
		deadline = earliest(deadline, l.deadline())
	}
	return deadline
}

func (t *term) Identity() string      { return t.identity }
func (t *term) Lost() <-chan struct{} { return t.lost }

func (t *term) Open() {
	t.elector.update(func(time.Time) { t.opened = true })
}

func (t *term) Err() (err error) {
	t.elector.update(func(time.Time) { err = t.err })
	return err
}

func (t *term) Grace() (grace time.Duration) {
	e := t.elector
	e.update(func(now time.Time) {
		grace = e.timings.margin()
		if t.err != nil {
			grace = min(max(t.expiry.Sub(now), minMargin), grace)
		}
	})
	return grace
}

func (t *term) Abandon() {
	t.elector.update(func(now time.Time) {
		if t.err == nil {
			t.abandon(now, errAbandoned)
			t.elector.note("Lease abandoned, and left to expire", "identity", t.identity)
		}
	})
}

func (t *term) Release(ctx context.Context) error {
	if err := t.drain(ctx); err != nil {
		t.Abandon()
		return err
	}
	e := t.elector
	err := e.awaitUnwound(ctx)
	e.update(func(time.Time) {
		if err == nil {
			e.note("Lease released", "identity", t.identity)
		}
		e.recordEvent(t.identity, "stopped leading")
	})
	return err
}

// drain closes the guard, and begins the release once every write is answered.
func (t *term) drain(ctx context.Context) (err error) {
	e := t.elector
	drained := func(time.Time) bool {
		t.closing = true
		if err = t.err; err == nil && len(t.writes) == 0 {
			t.err = errReleased
			e.unwind()
		}
		return t.err != nil
	}
	for {
		interval, cancel := context.WithTimeout(ctx, progressInterval)
		done := e.await(interval, drained)
		cancel()
		if done {
			return err
		}
		unanswered := t.unanswered()
		if ctx.Err() != nil {
			return fmt.Errorf("the lease is left to expire, because writes are unanswered: %s", unanswered)
		}
		e.logger.Info("Waiting for writes in flight", "writes", unanswered)
	}
}

func (t *term) unanswered() string {
	var names []string
	t.elector.update(func(time.Time) {
		for w := range t.writes {
			names = append(names, w.method+" "+w.path)
		}
	})
	slices.Sort(names)
	return clipTo(strings.Join(names, ", "), 1024)
}
