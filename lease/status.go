package lease

import (
	"fmt"
	"time"

	"github.com/stepdown/stepdown/lease/internal/clip"
	"github.com/stepdown/stepdown/lease/internal/driver"
)

// statusTimeout is how long Status waits for an update, which takes microseconds.
const statusTimeout = time.Second

// Status is a snapshot of an [Elector].
type Status struct {
	// Lease is the Lease's namespace and name.
	Lease string
	// Holder is the last holder that was seen, shortened if it is very long. It is
	// text from the cluster, so escape it before showing it.
	Holder string
	// Identity is that of this process's campaign, or else of its last term.
	Identity string

	// Leading is true during a term, which ends after Remaining unless renewed.
	Leading   bool
	Remaining time.Duration

	// Wedged is nil unless the Elector itself is stuck, so that a restart would
	// help. An unreachable API server does not count.
	Wedged error
}

// Status makes no request, and returns within a second even if the Elector is stuck.
func (e *Elector) Status() Status { return e.snapshot().Status }

// A snapshot is a Status with what only the metrics show.
type snapshot struct {
	Status
	canCampaign bool
}

func (e *Elector) snapshot() snapshot {
	result := make(chan snapshot, 1)
	go func() {
		status := snapshot{Status: Status{Lease: e.opts.leaseName()}}
		e.driver.Update(func(s driver.State) {
			status.Identity, status.Leading, status.Wedged = s.Identity(), s.Leading(), s.StuckRequest()
			status.canCampaign = s.CanCampaign()
			if locks := s.Locks(); len(locks) > 0 {
				status.Holder = clip.Name(locks[0].View().Holder)
			}
			if status.Leading {
				status.Remaining = s.Deadline().Sub(s.Now)
			}
		})
		result <- status
	}()

	// Wait in two halves. A single timer would also run out if the whole process
	// were paused, and the Elector would be reported as stuck when it is not.
	for range 2 {
		select {
		case status := <-result:
			return status
		case <-time.After(statusTimeout / 2):
		}
	}
	wedged := fmt.Errorf("the elector has not answered for %v", statusTimeout)
	return snapshot{Status: Status{Lease: e.opts.leaseName(), Wedged: wedged}}
}
