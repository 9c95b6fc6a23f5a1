package lease

import (
	"context"
	"fmt"
	"time"

	"github.com/stepdown/stepdown/lease/internal/driver"
)

// reminderInterval is how often a campaign logs again what it is waiting for.
const reminderInterval = driver.MaxIdle

// A waitReason says why a campaign has not won yet.
type waitReason struct {
	lock, text string
	// requestsFailing is set if the lock may well be free, but cannot be reached.
	requestsFailing bool
}

// awaitTerm waits for e's campaign to win, and logs what it is waiting for.
func awaitTerm(ctx context.Context, e *Elector) (won *term, err error) {
	var reason, logged waitReason
	loggedAt := time.Now()
	finished := e.driver.Await(ctx, func(s driver.State) bool {
		for _, l := range s.Locks() {
			if err = l.View().Unusable; err != nil {
				return true
			}
		}
		if state := s.BeginTerm(s.Now); state != nil {
			won = newTerm(e, state)
			e.term = won
			won.reportStart(s)
			return true
		}

		// Log a new reason at once, except for failed requests, which log themselves.
		reason = whyWaiting(s)
		if reason != logged && !reason.requestsFailing || s.Now.Sub(loggedAt) >= reminderInterval {
			logged, loggedAt = reason, s.Now
			s.LogInfo("Waiting for the lock", "lock", reason.lock, "reason", reason.text)
		}
		return false
	})
	if !finished {
		return nil, fmt.Errorf("%w: waiting for the %s: %s", context.Cause(ctx), reason.lock, reason.text)
	}
	return won, err
}

func whyWaiting(s driver.State) waitReason {
	switch l := s.WaitingFor(); {
	case l == nil:
		return waitReason{lock: s.Locks()[0].Name(), text: "it is held again, but writes that the last term cancelled may still land"}
	case l.View().Known && !l.Free(s.Now):
		return waitReason{lock: l.Name(), text: l.View().WhyNotFree()}
	default:
		return waitReason{lock: l.Name(), text: fmt.Sprint("requests for it have not succeeded: ", s.LastError(l)), requestsFailing: true}
	}
}
