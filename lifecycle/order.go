package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime/pprof"
	"time"

	"github.com/stepdown/stepdown/internal/names"
)

// cacheStopTimeout is how long shutdown waits for the caches. A reflector that is
// backing off ignores its context for up to a minute, and nothing is lost by
// exiting without it.
const cacheStopTimeout = 3 * time.Second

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

	r.order()

	r.deadline.expire()
	r.setPhase(names.PhaseStopped)
	r.mu.Lock()
	defer r.mu.Unlock()
	return errors.Join(r.errs...)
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
	if writers.start(names.RoleCatchUp) {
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

	writers.includeEarlyStops()
	// A write loop that has not stopped may still write. In that case, let the
	// lease expire instead of handing it to a successor.
	if !writers.stop() || isLost(term) {
		term.Abandon()
		return
	}
	defer r.timeStep("release")()
	if err := term.Release(r.deadline.final); err != nil && !isLost(term) {
		r.fail(fmt.Errorf("release: %w", err))
	}
}

// campaign blocks until this process wins a term, or returns nil when shutdown
// begins. returned is false if the Elector was still blocked at the shutdown
// timeout, for example in a credential plugin.
func (r *Runner) campaign() (_ Term, returned bool) {
	r.setPhase(names.PhaseStandby)
	ctx, cancel := context.WithCancel(r.newContext())
	defer cancel()

	result := make(chan Term)
	go pprof.Do(ctx, pprof.Labels(nameLabel, names.Elector), func(ctx context.Context) {
		term, err := r.opts.Elector.Campaign(ctx)
		if err != nil {
			term = nil
			if ctx.Err() == nil || !errors.Is(err, context.Canceled) {
				r.fail(fmt.Errorf("campaign: %w", err))
			}
		}
		select {
		case result <- term:
		case <-r.deadline.final.Done():
			if term != nil {
				term.Abandon()
			}
		}
	})

	select {
	case term := <-result:
		return term, true
	case <-r.stopping.Done():
	}
	r.logShutdownOnce()
	cancel()
	select {
	case term := <-result:
		return term, true
	case <-r.deadline.final.Done():
		r.failStuck([]string{names.Elector})
		return nil, false
	}
}

// watchTerm stops the write loops if the term is lost or the shutdown times out.
// It watches until the returned function is called. It must not log, because a
// blocked log would then keep the term alive.
func (r *Runner) watchTerm(term Term, writers *stage) (end func()) {
	termEnded, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		select {
		case <-term.Lost():
		case <-termEnded:
		case <-r.deadline.final.Done():
			if !isClosed(writers.collected) {
				term.Abandon()
				writers.cancel()
			}
			<-termEnded
		}
		if isLost(term) {
			r.onLoss(term, writers)
		}
	}()
	return func() {
		close(termEnded)
		<-done
	}
}

// onLoss cancels the write loops after the lease is lost. Unless the process can
// rejoin the election, it also begins a shutdown with a short timeout, because a
// successor may start soon.
func (r *Runner) onLoss(term Term, writers *stage) {
	defer writers.cancelFinishing()
	defer writers.cancel()

	grace := term.Grace()
	if r.opts.Rejoin && !r.isStopping() {
		writers.cancel()
		writers.cancelFinishing()
		select {
		case <-writers.collected:
			return
		case <-time.After(grace):
			grace = 0
		}
	}
	// Record the loss before the deferred calls cancel the loops. That makes the
	// loss the cause of the shutdown, rather than an error that a loop returns
	// because of it.
	r.fail(term.Err())
	r.deadline.limitTo(grace)
}

// isLost reports whether term was lost. It calls Err first, which checks the
// clock and closes Lost if the renew deadline has passed.
func isLost(term Term) bool {
	return term.Err() != nil && isClosed(term.Lost())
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
	r.logger().Info("Still serving while traffic moves to other replicas", "for", left.Round(time.Millisecond))
	select {
	case <-time.After(left):
	case <-r.deadline.background.Done():
	}
}
