package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/internal/sleep"
)

// cacheStopTimeout is how long shutdown waits for the caches. A reflector that is
// backing off ignores its context for up to a minute, and nothing is lost by
// exiting without it.
const cacheStopTimeout = 3 * time.Second

// resignPause is how long a replica that resigned lets the others try. It is enough
// for one that polls at client-go's default interval.
const resignPause = 5 * time.Second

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
		r.runCtx, r.own.started = ctx, true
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

// order is the life of the process: its servers, around its own group.
func (r *Runner) order() {
	servers := r.own.newStage(r.deadline.servers, "servers")
	defer servers.stop()
	if servers.start(names.RoleServer) {
		r.own.order(r.elect)
	}
}

// order is the start and stop order of the process and of every group. Stages start
// from top to bottom, and the deferred calls stop them in reverse. lead waits for a
// term, calls startWriting, and returns when the write loops have stopped for good.
func (g *Group) order(lead func(background *stage)) {
	g.caches = g.newStage(g.life.deadline.background, "caches")
	defer g.caches.stopOrWarn(cacheStopTimeout)
	if !g.caches.start(names.RoleCache) {
		return
	}

	background := g.newStage(g.life.deadline.background, "background")
	defer background.stop()
	if background.start(names.RoleBackground) {
		lead(background)
	}
}

// startWriting is the order within a term, for the process and for every group.
// open reports whether writing may begin.
func (s *stage) startWriting(open func() bool) {
	if !s.catchUp() || !open() {
		return
	}
	s.open.Store(true)
	if s.start(names.RoleInit) {
		close(s.initialized)
		s.start(names.RoleWrite)
	}
}

// elect campaigns and leads until shutdown.
func (r *Runner) elect(background *stage) {
	r.startGroups(background)
	defer r.linger()
	for !r.isStopping() {
		term, returned := r.campaign()
		if !returned {
			return // Campaign is still running, so we must not call Close.
		}
		if term != nil && r.lead(term) {
			sleep.For(r.stopping, resignPause)
		}
	}
	r.closeElector()
}

// lead runs one term, from the catch-up to the release. It reports whether the
// program resigned.
func (r *Runner) lead(term Term) (resigned bool) {
	life := r.newLifetime(context.Background())
	defer life.end()
	writers := r.own.newStage(life.deadline.writers, "write-loops")
	writers.life, writers.term = life, term
	defer r.watchTerm(term, writers)()

	r.setPhase(names.PhaseCatchingUp)
	if r.logWriter.blocked() != nil {
		r.declineTerm(writers)
		return false
	}
	defer r.offerToGroups(writers)()
	writers.startWriting(func() bool {
		term.Open()
		r.setPhase(names.PhaseLeading)
		return true
	})
	select {
	case <-r.stopping.Done():
	case <-writers.ctx.Done():
	case <-life.stopping.Done():
		resigned = true
	}
	r.setPhase(names.PhaseStandby)
	r.endTerm(writers)
	return resigned
}

// endTerm stops the write loops, those of the groups included, and then releases
// the lease.
func (r *Runner) endTerm(writers *stage) {
	if !writers.open.Load() {
		r.endUnusedTerm(writers)
		return
	}
	writers.includeEarlyStops()
	// A write loop that has not stopped may still write. In that case, let the
	// lease expire instead of handing it to a successor.
	if !writers.stop() {
		writers.term.Abandon()
		return
	}
	r.release(writers.term)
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
