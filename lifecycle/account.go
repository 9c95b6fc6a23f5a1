package lifecycle

import (
	"sync/atomic"

	"github.com/stepdown/stepdown/internal/scope"
)

// An account is how the Runner reports a term's work to the election, which decides what the
// release has to wait for. Only package lease keeps such an account. Under any other Elector
// the Runner's own waiting has to do, and work that is cut off at the end of the term
// makes it abandon the term.
type account struct {
	// election is nil under another Elector.
	election scope.Account

	draining atomic.Bool
	// cutOffInDrain is set only if election is nil.
	cutOffInDrain atomic.Pointer[string]
}

func (a *account) begin(name string) (end func(cutOff bool), err error) {
	if a.election != nil {
		return a.election.Begin(name)
	}
	return func(cutOff bool) {
		if cutOff {
			a.cutOff(name)
		}
	}, nil
}

func (a *account) cutOff(name string) {
	if a.election != nil {
		a.election.CutOff(name)
	} else if a.draining.Load() {
		a.cutOffInDrain.Store(&name)
	}
}

func (a *account) beginDrain() {
	if !a.draining.Swap(true) && a.election != nil {
		a.election.BeginDrain()
	}
}

func (a *account) hasUncountedWork() {
	if a.election != nil {
		a.election.HasUncountedWork()
	}
}
