package lifecycle

import (
	"cmp"
	"context"
)

// An earlyStop belongs to a background goroutine that a leader stops together with
// its write loops. Under controller-runtime, a runnable that needs no election
// often acts as the leader once it has heard of a win, so it must not outlive the
// lease.
type earlyStop struct {
	cancel  context.CancelFunc
	writers *stage // the stage that waits for the goroutine too, once shutdown has begun
}

// stopBeforeRelease implements scope.StopBeforeRelease.
func (r *Runner) stopBeforeRelease(ctx context.Context) context.Context {
	g, ok := goroutineFrom(ctx)
	if !ok {
		return ctx
	}
	ctx, cancel := withStop(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	g.early.cancel = cancel
	if r.stopping.Err() != nil { // includeEarlyStops may have run already
		cancel()
	}
	return ctx
}

// includeEarlyStops cancels the goroutines that must stop before the release, and
// makes the stage wait for them like its own. That concerns all of them in a shutdown,
// and otherwise those of a group that ends with its term.
func (s *stage) includeEarlyStops() {
	r := s.runner
	all := s.group.isProcess() && r.isStopping()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !all && (s.group.isProcess() || s.group.supervisor.onIdle == nil) {
		return
	}
	for _, g := range r.running {
		if g.early.cancel == nil || g.early.writers != nil || !all && g.stage.group != s.group {
			continue
		}
		g.early.cancel()
		// A group counts them in the stage of the process, which cannot have been
		// collected while the group has a share of the term.
		if writers := cmp.Or(s.parent, s); !isClosed(writers.collected) {
			g.early.writers = writers
			writers.live++
		}
	}
}
