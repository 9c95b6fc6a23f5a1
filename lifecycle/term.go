package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime/pprof"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
)

// unusedTermTimeout limits each wait that stands between a term that cannot be
// used and its end.
const unusedTermTimeout = 3 * time.Second

// campaign blocks until this process wins a term, or returns nil when shutdown
// begins. returned is false if the Elector was still blocked at the shutdown
// timeout, for example in a credential plugin.
func (r *Runner) campaign() (_ *recordedTerm, returned bool) {
	r.setPhase(names.PhaseStandby)
	if !r.awaitLog() {
		return nil, true
	}
	ctx, cancel := context.WithCancel(r.newContext())
	defer cancel()

	result := make(chan *recordedTerm)
	go pprof.Do(ctx, pprof.Labels(nameLabel, names.Elector), func(ctx context.Context) {
		term, err := r.winTerm(ctx)
		if err != nil && (ctx.Err() == nil || !errors.Is(err, context.Canceled)) {
			r.fail(fmt.Errorf("campaign: %w", err))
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

// useTerm leads in a term that the process has won, together with its groups.
func (r *Runner) useTerm(term *recordedTerm) {
	writers := r.process.newWriters(term, &term.account)
	stopWatching := r.watchTerm(term, writers)
	release := r.leadProcess(writers)
	end := func() {
		if release {
			r.process.release(writers)
		}
		stopWatching()
	}

	// Work that the Runner does not collect ends only with the process. So if there may be
	// any, the guard closes now, and the release waits until nothing is left but to exit.
	if release && !isLost(term) && r.mayHaveUncollectedWork() {
		if term.account.hasUncountedWork(); r.isStopping() {
			r.releaseLast = end
			return
		}
	}
	end()
	r.standAside(writers)
}

// leadProcess is lead for the process, whose groups join in.
func (r *Runner) leadProcess(writers *stage) (stopped bool) {
	r.setPhase(names.PhaseCatchingUp)
	if _, blocked := r.logs.Pending(); blocked {
		r.declineTerm(writers)
		return false
	}
	r.mu.Lock()
	r.termsBegun++
	writers.termNumber = r.termsBegun
	r.writers.Store(writers)
	close(r.termBegins)
	r.termBegins = make(chan struct{})
	r.mu.Unlock()
	defer r.writers.Store(nil)
	return r.process.lead(writers)
}

// declineTerm gives a new term back because the log is blocked. The caches and the
// write loops would block on their first log line, and hold the lease for nothing.
// The replica campaigns again when the log has drained.
func (r *Runner) declineTerm(writers *stage) {
	r.log(func(l klog.Logger) {
		l.Error(nil, "Giving up the term because the log is blocked: check whatever reads this process's output")
	})
	r.setPhase(names.PhaseStandby)
	r.process.endUnusedTerm(writers)
}

// catchUp runs the caches' catch-up, and reports whether the guard may open. Each
// cache gets a context with the catch-up timeout. The timer here is for a cache
// that ignores its context, perhaps because it is blocked on the log.
func (r *Runner) catchUp(writers *stage) bool {
	timer := time.AfterFunc(r.opts.CatchUpTimeout+unusedTermTimeout, func() {
		if !writers.shouldStop() {
			r.fail(fmt.Errorf("%s: not caught up within %v", strings.Join(truncateNames(writers.outstanding()), ", "), r.opts.CatchUpTimeout))
		}
	})
	defer timer.Stop()
	return writers.start(names.RoleCatchUp)
}

// endUnusedTerm ends a term whose guard never opened. No write loop has run in
// it, so a goroutine that is slow to stop need not delay the release.
func (g *Group) endUnusedTerm(writers *stage) {
	if g.isProcess() {
		g.runner.logShutdownOnce()
	}
	writers.cancel()
	select {
	case <-writers.collected:
	case <-time.After(unusedTermTimeout):
	case <-g.deadline.writers.Done():
	}
	// If the Elector blocks before it has begun to release, at least stop renewing.
	backstop := time.AfterFunc(unusedTermTimeout, writers.term.Abandon)
	g.release(writers)
	backstop.Stop()
	writers.stop()
}

// release frees the lease for a successor, unless it has been lost or has to expire.
func (g *Group) release(writers *stage) {
	r, term := g.runner, writers.term
	if work := writers.account.cutOffInDrain.Load(); work != nil && g.isProcess() && r.hasElection() && !isLost(term) {
		r.log(func(l klog.Logger) {
			l.Info("Lease left to expire, because work that was cut off may still be running", "work", *work)
		})
		term.Abandon()
		return
	}
	if isLost(term) || g.isProcess() && r.releaseLast != nil && r.deadline.final.Err() != nil {
		term.Abandon()
		return
	}

	defer g.timeStep("release")()
	ctx := r.deadline.final
	if by := writers.resignBy.Load(); by != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, *by)
		defer cancel()
	}
	if err := term.Release(ctx); err != nil && !isLost(term) {
		r.releaseFailed(writers, err)
	}
}

// watchTerm stops the write loops if the term is lost or the shutdown times out.
// It watches until the returned function is called. It must not log, because a
// blocked log would then keep the term alive.
func (r *Runner) watchTerm(term *recordedTerm, writers *stage) (end func()) {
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
			term.entry.End(term.Err())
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
