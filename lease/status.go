package lease

import (
	"fmt"
	"time"
)

const (
	// A turn takes microseconds.
	wedgedTurn = 500 * time.Millisecond
	// wedgedRequest is how far past its timeout a request may run.
	wedgedRequest = 30 * time.Second
)

// Status is a snapshot of an [Elector].
type Status struct {
	// Lease is its namespace and name.
	Lease string
	// Holder is the last one seen, cut short if it is very long. It is text from
	// the cluster.
	Holder string
	// Identity is that of this process's campaign, or else of its last term.
	Identity string

	// Leading is true during a term, which ends after Remaining unless renewed.
	Leading   bool
	Remaining time.Duration

	// Wedged is nil unless the Elector itself is stuck, so that a restart would
	// help. An API server that is away does not count.
	Wedged error
}

// Status makes no request, and does not wait for an Elector that is wedged.
func (e *Elector) Status() Status {
	status := Status{Lease: e.leaseName()}
	if !e.tryTurn() {
		status.Wedged = fmt.Errorf("the elector has not answered for %v", 2*wedgedTurn)
		return status
	}
	e.takeTurn(func(now time.Time) {
		if len(e.locks) > 0 {
			status.Holder = clip(e.locks[0].view.holder)
		}
		if status.Identity = e.candidate; e.candidate == "" && e.term != nil {
			status.Identity = e.term.identity
		}
		if status.Leading = e.leading(); status.Leading {
			status.Remaining = e.deadline().Sub(now)
		}
		for req := range e.inFlight {
			if age := now.Sub(req.sent); age > e.timings.attemptTimeout()+wedgedRequest {
				status.Wedged = fmt.Errorf("a request to %s the lock has ignored its timeout for %v", req.verb, age.Round(time.Second))
			}
		}
	}, true)
	return status
}

// tryTurn waits twice, since one timer also runs out if the process is paused.
func (e *Elector) tryTurn() bool {
	for range 2 {
		select {
		case e.turn <- struct{}{}:
			return true
		case <-time.After(wedgedTurn):
		}
	}
	return false
}
