package election

import "time"

// A Farewell is what a release says beyond freeing the lock. client-go's says nothing: its
// leader may release with writes in flight. So a standby takes the lock at once only after
// a farewell that says that the term was drained, and otherwise after a quiet period.
type Farewell struct {
	// Transitions is the count in the record that was released. Other electors leave a
	// note in place, but each of their terms raises the count.
	Transitions int32

	// Drained says that all the work of the term is known to have ended.
	Drained bool

	// SlowWrites says that writes have lately needed a longer claim. Without it, a leader
	// init whose write runs out of time would fail on each replica in turn.
	SlowWrites bool

	// Drain is how long the term took to stop its work. It is only reported.
	Drain time.Duration
}

// farewell returns the zero value unless r is a release that came with one.
func (r Record) farewell() Farewell {
	if !r.isRelease() || r.Note.Farewell.Transitions != r.Transitions {
		return Farewell{}
	}
	return r.Note.Farewell
}

// waitAfterRelease is how long writes of the holder that released r may take to land.
func (r Record) waitAfterRelease() time.Duration {
	if r.farewell().Drained {
		return 0
	}
	return UncertainWriteWait
}

// prepareFarewell decides what the releases of this campaign or term will say.
func (c *Candidate) prepareFarewell(now time.Time, drain time.Duration) {
	for _, l := range c.locks {
		l.farewell = Farewell{Drained: !c.hasUncountedWork, SlowWrites: now.Before(c.slow.until), Drain: drain}
	}
}
