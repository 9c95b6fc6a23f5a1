package driver

import (
	"errors"
	"fmt"
	"time"

	"github.com/stepdown/stepdown/lease/internal/election"
)

// stuckAfter is how far past its timeout a request must run to count as stuck.
const stuckAfter = 30 * time.Second

// A State gives access to the election during one update. Do not keep it.
type State struct {
	*election.Candidate
	// Now is when the update began.
	Now time.Time

	driver *Driver
}

// LogInfo logs when the update is over, so that a slow log never holds the mutex.
func (s State) LogInfo(message string, keysAndValues ...any) {
	d := s.driver
	d.logs = append(d.logs, func() { d.logger.Info(message, keysAndValues...) })
}

// LogError is like LogInfo, for an error.
func (s State) LogError(err error, message string, keysAndValues ...any) {
	d := s.driver
	d.logs = append(d.logs, func() { d.logger.Error(err, message, keysAndValues...) })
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
