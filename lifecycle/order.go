package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/logqueue"
	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/internal/sleep"
)

// cacheStopTimeout is how long shutdown waits for the caches. A reflector that is
// backing off ignores its context for up to a minute, and nothing is lost by
// exiting without it.
const cacheStopTimeout = 3 * time.Second

// maxOverrun is how long Run waits after the shutdown timeout for the stacks of
// stuck goroutines to be logged.
const maxOverrun = logqueue.BlockedAfter + time.Second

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
		r.runCtx, r.process.sealed = ctx, true
	}
	r.mu.Unlock()
	if started {
		return errors.New("the runner has already started: make a new one for each Run")
	}

	if !r.isSimulated() { // a test's Runner must not be found by the tests beside it
		running.Store(r, true)
		defer running.Delete(r)
	}
	if r.opts.Version != "" {
		r.log(func(l klog.Logger) { l.Info("Starting", "version", r.opts.Version) })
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
		defer r.prepareElector()()
		r.process.order()
		if r.releaseLast != nil {
			r.releaseLast()
			r.closeElector()
		}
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

// order is the start and stop order of the process, and of each group. Stages start
// from top to bottom, and the deferred calls stop them in reverse.
func (g *Group) order() {
	servers := g.newStage(g.deadline.servers, "servers")
	defer servers.stop()
	if !servers.start(names.RoleServer) {
		return
	}

	caches := g.newStage(g.deadline.background, "caches")
	defer caches.stopOrWarn(cacheStopTimeout)
	if !caches.start(names.RoleCache) {
		return
	}

	background := g.newStage(g.deadline.background, "background")
	defer background.stop()
	if !background.start(names.RoleBackground) {
		return
	}

	g.eachTerm()
}

// lead runs one term of the process or of a group, from the catch-up until its work has
// stopped. It returns true if the caller should release the term.
func (g *Group) lead(writers *stage) (stopped bool) {
	term := writers.term
	g.setPhase(names.PhaseCatchingUp)
	if g.runner.catchUp(writers) && writers.awaitProcessInit() {
		term.Open()
		writers.open.Store(true)
		g.setPhase(names.PhaseLeading)
		if writers.start(names.RoleInit) {
			close(writers.initialized)
			writers.start(names.RoleWrite)
		}
	}
	select {
	case <-g.stopping.Done():
	case <-writers.ctx.Done():
		g.setPhase(names.PhaseStandby)
	}

	if !writers.open.Load() {
		g.endUnusedTerm(writers)
		return false
	}
	if g.isProcess() || g.runner.isStopping() { // a group can see the shutdown first
		writers.account.beginDrain()
	}
	writers.includeEarlyStops()
	// A write loop that has not stopped may still write. In that case, let the
	// lease expire instead of handing it to a successor.
	if !writers.stop() {
		term.Abandon()
		return false
	}
	return true
}

// awaitProcessInit holds a group back until the process has opened the guard and run
// its leader init. It reports whether the write loops may start.
func (s *stage) awaitProcessInit() bool {
	if s.parent == nil {
		return true
	}
	select {
	case <-s.parent.initialized:
	case <-s.ctx.Done():
	case <-s.group.stopping.Done():
	}
	return !s.shouldStop()
}

// campaignForTerms is the eachTerm of the process. The groups run around its terms.
func (r *Runner) campaignForTerms() {
	groups := r.process.newStage(r.deadline.background, "groups")
	defer r.stopGroups(groups)
	if !r.startGroups(groups) {
		return
	}

	r.campaigned = true
	defer r.linger(r.deadline.background)
	for !r.isStopping() {
		term, returned := r.campaign()
		if !returned {
			return // Campaign is still running, so we must not call Close.
		}
		if term != nil {
			r.useTerm(term)
			r.skipLinger() // without a term there is nothing to go on with
		}
	}
	if r.releaseLast == nil {
		r.closeElector()
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// prepareElector lets the Elector start before anything else, because the lease may still
// name a dead process that ran here before. The returned function closes the Elector if
// the process never got as far as a campaign.
func (r *Runner) prepareElector() (closeIfUnused func()) {
	elector, ok := r.opts.Elector.(interface{ FreePredecessor(context.Context) })
	if !ok {
		return func() {}
	}
	elector.FreePredecessor(r.newContext())
	return func() {
		if !r.campaigned {
			r.closeElector()
		}
	}
}

func (r *Runner) closeElector() {
	defer r.timeStep("elector")()
	if err := r.opts.Elector.Close(r.deadline.background); err != nil {
		r.fail(fmt.Errorf("closing the elector: %w", err))
	}
}

// linger waits until Options.Linger has passed since the process became unready, or
// until ctx ends.
func (r *Runner) linger(ctx context.Context) {
	r.mu.Lock()
	left := time.Until(r.unreadyAt.Add(r.opts.Linger))
	r.mu.Unlock()
	if left <= 0 || ctx.Err() != nil {
		return
	}
	defer r.timeStep("linger")()
	r.log(func(l klog.Logger) {
		l.Info("Still serving while traffic moves to other replicas", "for", left.Round(time.Millisecond))
	})
	sleep.For(ctx, left)
}
