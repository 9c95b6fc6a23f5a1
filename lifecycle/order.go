package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime/pprof"
	"time"
)

// cachePatience is how long caches get to stop. A reflector that is backing off
// ignores its context for up to a minute, and holds nothing worth waiting for.
const cachePatience = 3 * time.Second

// Run starts everything, waits for a reason to stop, and unwinds. Shutdown
// begins when ctx ends, on [Runner.Stop], on any goroutine's failure, or when
// the lease is lost.
//
// It returns nil after a clean stop, and otherwise every error, named and
// joined. It does not wait beyond the shutdown timeout: goroutines that are
// still running then are named in a [StuckError] and left behind. Run handles
// no signals and never exits the process.
func (r *Runner) Run(ctx context.Context) error {
	r.mu.Lock()
	again := r.base != nil
	if !again {
		r.base = context.WithoutCancel(ctx)
	}
	r.mu.Unlock()
	if again {
		return errors.New("the runner has already started: make a new one for each Run")
	}

	if err := r.opts.validate(); err != nil {
		r.fail(err)
	}
	stop := func() { r.Stop(context.Cause(ctx).Error()) }
	if ctx.Err() != nil {
		stop()
	}
	defer context.AfterFunc(ctx, stop)()

	r.order()

	r.deadline.expire()
	r.setPhase(phaseStopped)
	r.mu.Lock()
	defer r.mu.Unlock()
	return errors.Join(r.errs...)
}

// order is the life of the process. Going up reads from top to bottom, and the
// deferred calls come down again.
func (r *Runner) order() {
	servers := r.newStage("servers", r.deadline.servers)
	defer servers.stop()
	if !servers.start(roleServer) {
		return
	}

	caches := r.newStage("caches", r.deadline.background)
	defer caches.stopOrLeave(cachePatience)
	if !caches.start(roleCache) {
		return
	}

	background := r.newStage("background", r.deadline.background)
	defer background.stop()
	if !background.start(roleBackground) {
		return
	}

	defer r.linger()
	defer r.closeElector()
	for r.stopping.Err() == nil {
		if term := r.campaign(); term != nil {
			r.lead(term)
		}
	}
}

// lead is the life of one term.
func (r *Runner) lead(term Term) {
	writers := r.newStage("write-loops", r.deadline.writers)
	defer r.watchTerm(term, writers)()

	r.setPhase(phaseCatchingUp)
	if writers.start(roleCatchUp) {
		term.Open()
		writers.open.Store(true)
		r.setPhase(phaseLeading)
		if writers.start(roleInit) {
			writers.start(roleWrite)
		}
	}
	<-writers.ctx.Done()

	// A loop that is still running may still write, so its lease is never
	// offered to a successor.
	if !writers.stop() || term.Err() != nil {
		term.Abandon()
		return
	}
	defer r.step("release")()
	if err := term.Release(r.deadline.final); err != nil && !isLost(term) {
		r.fail(fmt.Errorf("release: %w", err))
	}
}

// campaign returns a term, or nil once shutdown has begun.
func (r *Runner) campaign() (term Term) {
	r.setPhase(phaseStandby)
	ctx, cancel := context.WithCancel(r.base)
	defer cancel()
	defer context.AfterFunc(r.stopping, cancel)()

	pprof.Do(ctx, pprof.Labels(nameLabel, "elector"), func(ctx context.Context) {
		won, err := r.opts.Elector.Campaign(ctx)
		switch {
		case err == nil:
			term = won
		case ctx.Err() == nil || !errors.Is(err, context.Canceled):
			r.fail(fmt.Errorf("campaign: %w", err))
		}
	})
	return term
}

// watchTerm ties writers to term until the returned function is called.
func (r *Runner) watchTerm(term Term, writers *stage) (end func()) {
	writers.term = term
	over, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		select {
		case <-r.stopping.Done():
			writers.cancel()
		case <-term.Lost():
		case <-over:
		}
		select {
		case <-term.Lost():
		case <-over:
		}
		if isLost(term) {
			r.onLoss(term, writers)
		}
	}()
	return func() {
		close(over)
		<-done
	}
}

// onLoss cuts the unwind short, since a successor may start before long.
func (r *Runner) onLoss(term Term, writers *stage) {
	rejoin := r.opts.Rejoin && r.stopping.Err() == nil
	grace := term.Grace()
	writers.cancel()
	writers.cancelFinishing()
	if rejoin {
		select {
		case <-writers.collected:
			return
		case <-time.After(grace):
			grace = 0
		}
	}
	r.deadline.tighten(grace)
	r.fail(term.Err())
}

func isLost(term Term) bool {
	if term.Err() == nil {
		return false
	}
	select {
	case <-term.Lost():
		return true
	default:
		return false
	}
}

func (r *Runner) closeElector() {
	defer r.step("elector")()
	if err := r.opts.Elector.Close(r.deadline.background); err != nil {
		r.fail(fmt.Errorf("closing the elector: %w", err))
	}
}

func (r *Runner) linger() {
	r.mu.Lock()
	left := time.Until(r.unreadyAt.Add(r.opts.Linger))
	r.mu.Unlock()
	if left <= 0 {
		return
	}
	defer r.step("linger")()
	r.logger().Info("Serving on while traffic moves away", "for", left.Round(time.Millisecond))
	select {
	case <-time.After(left):
	case <-r.deadline.background.Done():
	}
}
