package lease

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/stepdown/stepdown/internal/handover"
	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/driver"
	"github.com/stepdown/stepdown/lease/internal/election"
)

// progressInterval is how often a release logs which writes it is waiting for.
const progressInterval = 5 * time.Second

var (
	errAbandoned    = errors.New("the lease was abandoned")
	errClosedInTerm = errors.New("the lease was abandoned, because the elector was closed during the term")
)

// A term implements [lifecycle.Term]. Its state decides what is allowed, and the
// term adds what has side effects: waiting, cancelling, logs, metrics and Events.
type term struct {
	elector *Elector
	lost    chan struct{}
	// predecessor is set when the term begins, and never changes.
	predecessor handover.Predecessor

	// Access these only in a driver update.
	state    *election.Term
	inFlight map[*work]struct{}
	// cutOff names the latest work that was cut off, oldest first.
	cutOff []string
	// reportedStop is set once the Event that ends the term has been posted.
	reportedStop bool
}

func newTerm(e *Elector, state *election.Term) *term {
	return &term{elector: e, state: state, lost: make(chan struct{}), inFlight: map[*work]struct{}{}}
}

// Identity needs no update, because an identity never changes.
func (t *term) Identity() string { return t.state.Identity() }

func (t *term) Lost() <-chan struct{} { return t.lost }

func (t *term) Open() {
	t.elector.driver.Update(func(driver.State) { t.state.Open() })
}

func (t *term) Err() (err error) {
	t.elector.driver.Update(func(driver.State) { err = t.state.Err() })
	return err
}

// Grace is the time left until a standby can take over, but at least minMargin and
// at most the margin.
func (t *term) Grace() (grace time.Duration) {
	t.elector.driver.Update(func(s driver.State) {
		grace = s.Timings.Margin()
		if t.state.Err() != nil {
			grace = min(max(t.state.TakeoverAt().Sub(s.Now), minMargin), grace)
		}
	})
	return grace
}

func (t *term) Abandon() {
	t.elector.driver.Update(func(s driver.State) { t.state.Abandon(s.Now, errAbandoned) })
}

func (t *term) Release(ctx context.Context) error {
	defer t.elector.logs.Flush(logFlushTimeout)
	d := t.elector.driver
	// With uncounted work the process should exit right after the release, so the Event
	// must not be left until then.
	var reportedStop bool
	d.Update(func(driver.State) { reportedStop = t.reportedStop })
	if reportedStop {
		d.AwaitEvents(ctx)
	}

	switch err := t.drain(ctx); {
	case errors.Is(err, election.ErrCutOff):
		return nil // reportEnd has logged it
	case err != nil:
		t.Abandon()
		return err
	}
	err := d.AwaitRelease(ctx)
	d.Update(func(s driver.State) {
		if err == nil {
			s.Logger.Info("Lease released", "identity", t.Identity())
		}
		t.postStopEvent(s)
	})
	return err
}

func (t *term) postStopEvent(s driver.State) {
	if !t.reportedStop {
		t.reportedStop = true
		t.postEvent(s, "stopped leading")
	}
}

// drain closes the guard, and waits until no write is in flight. If it returns nil,
// the term has ended and the release of its locks has begun.
func (t *term) drain(ctx context.Context) (err error) {
	d := t.elector.driver
	ended := func(s driver.State) bool {
		endedBefore := t.state.Err() != nil
		if t.state.TryRelease(s.Now); endedBefore || !t.state.Released() {
			err = t.state.Err()
		}
		return t.state.Err() != nil
	}
	for {
		interval, cancel := context.WithTimeout(ctx, progressInterval)
		done := d.Await(interval, ended)
		cancel()
		if done {
			return err
		}
		d.Update(func(s driver.State) {
			if ctx.Err() != nil {
				err = fmt.Errorf("the lease is left to expire, because writes are unanswered: %s", t.describeWrites())
			} else {
				s.Logger.Info("Waiting for writes in flight", "writes", t.describeWrites())
			}
		})
		if err != nil {
			return err
		}
	}
}

func (t *term) describeWrites() string {
	var names []string
	for w := range t.inFlight {
		names = append(names, w.name)
	}
	slices.Sort(names)
	return clip.Message(strings.Join(names, ", "))
}

// reportStart runs in the update in which the term begins.
func (t *term) reportStart(s driver.State) {
	t.elector.metrics.terms.Inc()
	s.Logger.Info("Lease acquired", "identity", t.Identity())
	t.postEvent(s, "became leader")
}

// reportEnd runs in the update in which the term ends.
func (t *term) reportEnd(s driver.State) {
	cause := t.state.Err()
	if !t.state.Opened() && !t.state.Lost() || errors.Is(cause, election.ErrCutOff) {
		// Whatever kept this replica from using the term may do so again. And one that
		// meant to release must not take the Lease back before it has expired.
		s.LetOthersTryFirst(s.Timings.HeadStart())
	}
	if t.state.Released() {
		return // Release reports it, once the locks are free
	}
	for w := range t.inFlight {
		w.cancel(termEndedError{fmt.Errorf("%w, and the write may or may not have landed: %w", cause, context.Canceled)})
	}
	t.postStopEvent(s)
	if t.state.Lost() || errors.Is(cause, errClosedInTerm) {
		close(t.lost) // the term's owner did not end it, and has to be told
	}
	switch {
	case t.state.Lost():
		t.elector.metrics.losses.Inc()
		s.Logger.Error(cause, "Lease lost", "identity", t.Identity())
	case errors.Is(cause, election.ErrCutOff):
		s.Logger.Info("Lease left to expire, because work that was cut off may still be running", "identity", t.Identity(), "work", t.cutOff)
	default:
		s.Logger.Info("Lease abandoned, and left to expire", "identity", t.Identity())
	}
}
