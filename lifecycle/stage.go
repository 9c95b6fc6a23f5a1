package lifecycle

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/stepdown/stepdown/internal/names"
)

// progressInterval is how often a slow stage says what it is waiting for.
const progressInterval = 5 * time.Second

// A stage is a set of named goroutines that are cancelled together and then
// collected. Every role runs in one.
type stage struct {
	runner *Runner
	name   string

	// ctx asks the goroutines to stop. finishing ends their time to do so.
	ctx, finishing             context.Context
	cancelCtx, cancelFinishing context.CancelFunc

	// Only the write loops' stage has a term. It is open once writes may begin.
	term Term
	open atomic.Bool

	// collected is closed once the stage is cancelled and has no goroutines.
	collected chan struct{}

	// Guarded by runner.mu.
	live        int
	cancelledAt time.Time
}

func (r *Runner) newStage(finishing context.Context, name string) *stage {
	s := &stage{runner: r, name: name, collected: make(chan struct{})}
	s.ctx, s.cancelCtx = context.WithCancel(context.WithoutCancel(r.caller))
	s.finishing, s.cancelFinishing = context.WithCancel(finishing)
	return s
}

// start launches the goroutines of a role and waits until they are ready. It
// reports whether the next step may begin.
func (s *stage) start(role names.Role) bool {
	var started []*goroutine
	for _, spec := range s.runner.specs[role] {
		if s.mayStop() {
			return false
		}
		started = append(started, s.launch(s.ctx, spec))
	}
	for _, g := range started {
		select {
		case <-g.ready:
		case <-s.ctx.Done():
		case <-s.runner.stopping.Done():
		}
	}
	return !s.mayStop()
}

// mayStop does not wait for a cancellation that is on its way: a loop may learn
// of a loss from a refused write, or return after its own call to Stop.
func (s *stage) mayStop() bool {
	return s.runner.isStopping() || s.ctx.Err() != nil || s.term != nil && s.term.Err() != nil
}

// launch starts a goroutine. If the stage is stopping, or the name is taken,
// the goroutine that it returns is done without having run.
func (s *stage) launch(ctx context.Context, spec spec) *goroutine {
	g := newGoroutine(s, spec)
	// Other stages serve the write loops through the drain, and may need children to.
	if s.term != nil && s.mayStop() {
		close(g.done)
		return g
	}

	r := s.runner
	r.mu.Lock()
	live := s.ctx.Err() == nil
	taken := live && r.running[g.name] != nil
	admitted := live && !taken
	if admitted {
		r.running[g.name] = g
		s.live++
	}
	r.mu.Unlock()

	if taken {
		r.fail(fmt.Errorf("cannot start %q: %w", g.name, errDuplicate))
	}
	if admitted {
		go g.run(ctx)
	} else {
		close(g.done)
	}
	return g
}

func (s *stage) remove(g *goroutine) {
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	delete(s.runner.running, g.name)
	if s.live--; s.live == 0 && s.ctx.Err() != nil {
		close(s.collected)
	}
}

func (s *stage) cancel() {
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	if s.ctx.Err() != nil {
		return
	}
	s.cancelCtx()
	s.cancelledAt = time.Now()
	if s.live == 0 {
		close(s.collected)
	}
}

// stop cancels the stage and reports whether it was collected in time. If not,
// the run fails with the names of those that were not.
func (s *stage) stop() bool {
	final := s.runner.deadline.final
	// A stage that is cancelled after the timeout had no chance, and no blame.
	hadTime := s.term != nil || final.Err() == nil
	left := s.reap(final)
	if len(left) > 0 && hadTime {
		s.runner.failStuck(left)
	}
	return len(left) == 0
}

// stopOrLeave is stop for a stage whose stragglers do no harm.
func (s *stage) stopOrLeave(patience time.Duration) {
	hadTime := s.finishing.Err() == nil
	limit, cancel := context.WithTimeout(s.finishing, patience)
	defer cancel()
	if left := s.reap(limit); len(left) > 0 && hadTime {
		s.runner.logger().Info("Warning: leaving goroutines that slept through their cancellation", "stage", s.name, "outstanding", abridge(left))
	}
}

// reap cancels the stage, and returns the names still running when limit ends.
func (s *stage) reap(limit context.Context) []string {
	defer s.runner.step(s.name)()
	defer s.cancelFinishing()
	s.cancel()

	progress := time.NewTicker(progressInterval)
	defer progress.Stop()
	for {
		select {
		case <-s.collected:
			return nil
		case <-limit.Done():
			return s.outstanding()
		case <-progress.C:
			s.runner.logger().Info("Waiting for goroutines", "stage", s.name, "outstanding", abridge(s.outstanding()))
		}
	}
}

func (s *stage) outstanding() []string {
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	var names []string
	for name, g := range s.runner.running {
		if g.stage == s {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}
