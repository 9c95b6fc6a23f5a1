package lease

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/driver"
	"github.com/stepdown/stepdown/lease/internal/election"
)

// This file keeps the names and the contexts of the work in a term's account. The
// election decides what that work may do, and what a release has to wait for.

// maxCutOffNames is how many pieces of work the log names when the Lease is left to expire.
const maxCutOffNames = 10

// A work is a write or a side effect that is in flight.
type work struct {
	name   string
	cancel context.CancelCauseFunc
	// timeout is the caller's own, or zero. Admission lowers it to what the term allows.
	timeout time.Duration
	// status is that of a write's response, or zero. It is set before the write is finished.
	status int

	// These are nil for a write that was sent before the first term, until that begins.
	// Access them only in a driver update.
	term   *term
	ticket *election.Ticket
}

// admit enters w in the account of the present term, or says why it may not start.
func (e *Elector) admit(s driver.State, w *work) error {
	ticket, err := s.Admit(s.Now)
	if err != nil {
		return err
	}
	allowed := ticket.Deadline.Sub(s.Now)
	w.timeout = min(allowed, cmp.Or(w.timeout, allowed))
	ticket.Deadline = s.Now.Add(w.timeout)
	e.term.enter(w, ticket)
	return nil
}

func (t *term) enter(w *work, ticket *election.Ticket) {
	w.term, w.ticket, t.inFlight[w] = t, ticket, struct{}{}
}

// finish returns the time after which a write cannot land any more.
func (w *work) finish(s driver.State, outcome election.Outcome) (settled time.Time) {
	t := w.term
	delete(t.inFlight, w)
	if name := clip.Message(w.name); outcome == election.CutOff && !slices.Contains(t.cutOff, name) {
		t.cutOff = append(t.cutOff[max(0, len(t.cutOff)+1-maxCutOffNames):], name)
	}
	return w.ticket.Finish(s.Now, outcome)
}

// adopt makes writes that were sent before the term its own, so that its release waits
// for them and its loss cancels them. They have only the server's own deadline.
func (t *term) adopt(now time.Time, writes map[*work]struct{}) {
	t.state.ContinueStandbyWrites()
	for w := range writes {
		t.enter(w, t.state.Adopt(now, now.Add(election.MaxWriteTime)))
	}
}

// The methods below implement scope.Account.

func (t *term) Begin(name string) (end func(cutOff bool), err error) {
	w := &work{name: name, cancel: func(error) {}} // the Runner cancels its side effects itself
	t.elector.driver.Update(func(s driver.State) {
		if err = t.state.Err(); err == nil { // and so t is the present term
			err = t.elector.admit(s, w)
		}
	})
	return func(cutOff bool) {
		outcome := election.Certain
		if cutOff {
			outcome = election.CutOff
		}
		t.elector.driver.Update(func(s driver.State) { w.finish(s, outcome) })
	}, err
}

func (t *term) CutOff(name string) {
	w := &work{name: name}
	t.elector.driver.Update(func(s driver.State) {
		t.enter(w, t.state.Adopt(s.Now, s.Now))
		w.finish(s, election.CutOff)
	})
}

func (t *term) BeginDrain() {
	t.elector.driver.Update(func(s driver.State) { t.state.BeginDrain(s.Now) })
}

func (t *term) HasUncountedWork() {
	t.elector.driver.Update(func(s driver.State) {
		t.state.HasUncountedWork()
		t.postStopEvent(s)
	})
}
