package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime/pprof"
	"time"

	"github.com/stepdown/stepdown/internal/names"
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
	again := r.caller != nil
	if !again {
		r.caller = ctx
	}
	r.mu.Unlock()
	if again {
		return errors.New("the runner has already started: make a new one for each Run")
	}

	r.logPhase(names.PhaseStarting)
	if err := r.opts.Validate(); err != nil {
		r.fail(err)
	}
	defer context.AfterFunc(ctx, r.heedCaller)()

	r.order()

	r.deadline.expire()
	r.setPhase(names.PhaseStopped)
	r.mu.Lock()
	defer r.mu.Unlock()
	return errors.Join(r.errs...)
}

// order is the life of the process. Going up reads from top to bottom, and the
// deferred calls come down again.
func (r *Runner) order() {
	servers := r.newStage(r.deadline.servers, "servers")
	defer servers.stop()
	if !servers.start(names.RoleServer) {
		return
	}

	caches := r.newStage(r.deadline.background, "caches")
	defer caches.stopOrLeave(cachePatience)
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
			return // Close must not overlap Campaign
		}
		if term != nil {
			r.lead(term)
		}
	}
	r.closeElector()
}

// lead is the life of one term.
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

	// A loop that is still running may still write, so its lease is never
	// offered to a successor.
	if !writers.stop() || isLost(term) {
		term.Abandon()
		return
	}
	defer r.step("release")()
	if err := term.Release(r.deadline.final); err != nil && !isLost(term) {
		r.fail(fmt.Errorf("release: %w", err))
	}
}

// campaign returns a term, or nil once shutdown has begun. It does not wait past
// the timeout for an Elector that is held up, say by a credential plugin.
func (r *Runner) campaign() (_ Term, returned bool) {
	r.setPhase(names.PhaseStandby)
	ctx, cancel := context.WithCancel(context.WithoutCancel(r.caller))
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
	r.announceStop()
	cancel()
	select {
	case term := <-result:
		return term, true
	case <-r.deadline.final.Done():
		r.failStuck([]string{names.Elector})
		return nil, false
	}
}

// watchTerm acts on a loss, and on the timeout, until the returned function is
// called. It logs nothing, so a log that blocks cannot keep a term alive.
func (r *Runner) watchTerm(term Term, writers *stage) (end func()) {
	over, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		select {
		case <-term.Lost():
		case <-over:
		case <-r.deadline.final.Done():
			if !isClosed(writers.collected) {
				term.Abandon()
				writers.cancel()
			}
			<-over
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
	// The loss is recorded before the contexts end, so that it is the cause of
	// the shutdown, and not whatever the loops make of it.
	r.fail(term.Err())
	r.deadline.tighten(grace)
}

// isLost asks Err first, which makes a term that has run out notice.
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
