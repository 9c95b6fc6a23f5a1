package driver

import (
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/pacing"
)

// stuckAfter is how far past its timeout a request must run to count as stuck.
const stuckAfter = 30 * time.Second

// A State gives access to the election during one update. Do not keep it.
type State struct {
	*election.Candidate
	// Now is when the update began.
	Now time.Time
	// Timings and Logger are zero until the Driver has started. Logger never blocks.
	Timings pacing.Timings
	Logger  klog.Logger

	driver *Driver
}

// UpdateAt asks for an update no later than t. Ask again in each update until then.
func (s State) UpdateAt(t time.Time) {
	if t.After(s.Now) && t.Before(s.driver.nextUpdate) {
		s.driver.nextUpdate = t
	}
}

// LastError says why the requests for a lock have not succeeded. It is never nil.
func (s State) LastError(of *election.Lock) error {
	for _, l := range s.driver.locks {
		if l.Lock == of && l.lastErr != nil {
			return l.lastErr
		}
	}
	return errors.New("no answer yet")
}

// StuckRequest returns an error if a request is running long past its timeout.
func (s State) StuckRequest() error {
	for req := range s.driver.inFlight {
		if age := s.Now.Sub(req.SentAt); age > s.driver.timings.RequestTimeout()+stuckAfter {
			return fmt.Errorf("a request to %s the lock has ignored its timeout for %v", req.Verb, age.Round(time.Second))
		}
	}
	return nil
}

// RequestsInFlight counts the requests for the locks that have not returned.
func (s State) RequestsInFlight() int { return len(s.driver.inFlight) }
