package lifecycle

import "context"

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
// makes the stage wait for them like its own. It does nothing at the end of a term
// that the process will outlive. The process's stage does this for the groups too.
func (s *stage) includeEarlyStops() {
	r := s.runner
	if !s.group.isProcess() || !r.isStopping() {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, g := range r.running {
		if g.early.cancel == nil {
			continue
		}
		g.early.cancel()
		if !isClosed(s.collected) {
			g.early.writers = s
			s.live++
		}
	}
}
