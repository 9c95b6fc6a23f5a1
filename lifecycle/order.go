package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
)

// cacheStopTimeout is how long shutdown waits for the caches. A reflector that is
// backing off ignores its context for up to a minute, and nothing is lost by
// exiting without it.
const cacheStopTimeout = 3 * time.Second

// maxOverrun is how long Run waits after the shutdown timeout for the stacks of
// stuck goroutines to be logged.
const maxOverrun = logBlockedAfter + time.Second

// Run starts every registered goroutine, waits for a reason to stop, and then
// stops them in reverse order. Shutdown begins when ctx ends, when [Runner.Stop]
// is called, when a goroutine fails, or when the lease is lost.
//
// Run returns nil after a clean stop. Otherwise it returns all errors, joined,
// each with the name of its goroutine. It does not wait beyond the shutdown
// timeout: goroutines that are still running then are listed in a [StuckError]
// and left running. Run does not handle signals, and never exits the process.
func (r *Runner) Run(ctx context.Context) error {
	r.mu.Lock()
	started := r.runCtx != nil
	if !started {
		r.runCtx = ctx
	}
	r.mu.Unlock()
	if started {
		return errors.New("the runner has already started: make a new one for each Run")
	}

	r.logPhase(names.PhaseStarting)
	if err := r.opts.Validate(); err != nil {
		r.fail(err)
	}
	defer context.AfterFunc(ctx, r.stopIfRunContextEnded)()

	if r.runOrder() {
		r.deadline.expire()
		r.setPhase(names.PhaseStopped)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return errors.Join(r.errs...)
}

// runOrder calls order, and reports whether it returned. order bounds its own
// waits, but it cannot interrupt an Elector that ignores its context.
func (r *Runner) runOrder() bool {
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		r.order()
	}()
	select {
	case <-returned:
		return true
	case <-r.deadline.final.Done():
	}
	select {
	case <-returned:
		return true
	case <-time.After(maxOverrun):
		r.fail(errors.New("the shutdown did not finish after its timeout: the elector or the log is blocked"))
		return false
	}
}

// order is the start and stop order of the process. Stages start from top to
// bottom, and the deferred calls stop them in reverse.
func (r *Runner) order() {
	servers := r.newStage(r.deadline.servers, "servers")
	defer servers.stop()
	if !servers.start(names.RoleServer) {
		return
	}

	caches := r.newStage(r.deadline.background, "caches")
	defer caches.stopOrWarn(cacheStopTimeout)
	if !caches.start(names.RoleCache) {
		return
	}

	background := r.newStage(r.deadline.background, "background")
	defer background.stop()
	if !background.start(names.RoleBackground) {
		return
	}

	defer r.linger()
	for !r.isStopping() {
		term, returned := r.campaign()
		if !returned {
			return // Campaign is still running, so we must not call Close.
		}
		if term != nil {
			r.lead(term)
		}
	}
	r.closeElector()
}

// lead runs one term, from the catch-up to the release.
func (r *Runner) lead(term Term) {
	writers := r.newStage(r.deadline.writers, "write-loops")
	writers.term = term
	defer r.watchTerm(term, writers)()

	r.setPhase(names.PhaseCatchingUp)
	if r.logWriter.blocked() != nil {
		r.declineTerm(writers)
		return
	}
	if r.catchUp(writers) {
		term.Open()
		writers.open.Store(true)
		r.setPhase(names.PhaseLeading)
		if writers.start(names.RoleInit) {
			writers.start(names.RoleWrite)
		}
	}
	select {
	case <-r.stopping.Done():
	case <-writers.ctx.Done():
		r.setPhase(names.PhaseStandby)
	}

	if !writers.open.Load() {
		r.endUnusedTerm(writers)
		return
	}
	writers.includeEarlyStops()
	// A write loop that has not stopped may still write. In that case, let the
	// lease expire instead of handing it to a successor.
	if !writers.stop() {
		term.Abandon()
		return
	}
	r.release(term)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (r *Runner) closeElector() {
	defer r.timeStep("elector")()
	if err := r.opts.Elector.Close(r.deadline.background); err != nil {
		r.fail(fmt.Errorf("closing the elector: %w", err))
	}
}

// linger waits until Options.Linger has passed since the process became unready.
func (r *Runner) linger() {
	r.mu.Lock()
	left := time.Until(r.unreadyAt.Add(r.opts.Linger))
	r.mu.Unlock()
	if left <= 0 {
		return
	}
	defer r.timeStep("linger")()
	r.log(func(l klog.Logger) {
		l.Info("Still serving while traffic moves to other replicas", "for", left.Round(time.Millisecond))
	})
	select {
	case <-time.After(left):
	case <-r.deadline.background.Done():
	}
}
