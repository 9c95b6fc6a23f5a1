package lifecycle

import (
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/sleep"
)

// resignPause is how long a replica that has resigned stays out of the election, so
// that even a standby that polls the lease gets to take it.
const resignPause = 5 * time.Second

// Resign gives up the lease gracefully, and keeps the process running as a standby.
// The write loops stop as in a shutdown, the lease is released, and the process
// campaigns again five seconds later. Resign does not wait for any of that. If the
// write loops outlast Options.ShutdownTimeout, the process shuts down and fails. If only
// their writes do, the lease is left to expire.
//
// Resign needs Options.Rejoin, because the write loops may run again. It returns an
// error without that option, or if the process does not hold the lease.
func (r *Runner) Resign(cause string) error {
	if !r.hasElection() {
		return errors.New("cannot resign: leader election is off")
	}
	if !r.opts.Rejoin {
		return errors.New("cannot resign: the write loops may not be able to run again: turn rejoin on, or call Stop")
	}
	writers := r.writers.Load()
	if writers == nil {
		return errors.New("cannot resign: this process does not hold the lease")
	}
	if !writers.resignBy.CompareAndSwap(nil, new(time.Now().Add(r.opts.ShutdownTimeout))) {
		return nil
	}

	limit := newDeadline(r.deadline)
	limit.limitTo(r.opts.ShutdownTimeout)
	writers.cancel()
	go func() {
		defer limit.expire()
		select {
		case <-writers.collected:
			return
		case <-limit.writers.Done():
			writers.cancelFinishing()
		}
		select {
		case <-writers.collected:
		case <-limit.final.Done():
			r.failSlowStop("the term that this process resigned", writers.outstanding())
		}
	}()
	r.log(func(l klog.Logger) { l.Info("Resigning", "cause", cause) })
	return nil
}

// releaseFailed fails the run, unless the process has resigned and can go on as a
// standby while its lease expires.
func (r *Runner) releaseFailed(writers *stage, err error) {
	if writers.resignBy.Load() != nil && !r.isStopping() {
		r.log(func(l klog.Logger) { l.Error(err, "Cannot release the lease after resigning, so it is left to expire") })
		return
	}
	r.fail(fmt.Errorf("release: %w", err))
}

// standAside lets the other replicas win after this one has resigned.
func (r *Runner) standAside(writers *stage) {
	if writers.resignBy.Load() != nil {
		sleep.For(r.unready, resignPause)
	}
}
