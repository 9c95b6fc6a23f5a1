package lifecycle

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/internal/scope"
)

// progressInterval is how often a stage that is slow to stop logs which
// goroutines it is waiting for.
const progressInterval = 5 * time.Second

// startProgressInterval is the same for a stage that is slow to start.
const startProgressInterval = time.Minute

// A stage is a set of named goroutines that are cancelled together and then
// waited for. Every named goroutine belongs to exactly one stage.
type stage struct {
	runner *Runner
	group  *Group
	life   *lifetime
	name   string

	// parent is set for a group's write loops. It is the stage of the term's own,
	// which counts this stage like one of its goroutines.
	parent *stage

	// ctx ends when the goroutines should stop taking work. finishing ends when
	// their time to complete that work has run out.
	ctx, finishing             context.Context
	cancelCtx, cancelFinishing context.CancelFunc

	// term is set only for the stage of the write loops. open becomes true when the
	// guard has been opened.
	term Term
	open atomic.Bool

	// initialized is closed when leader init has returned.
	initialized chan struct{}

	// collected is closed when the stage has been cancelled and its last goroutine
	// has returned.
	collected chan struct{}

	// Guarded by runner.mu.
	live        int       // goroutines, groups' stages and tracked writes that it waits for
	cancelledAt time.Time // zero until cancel is called
}

func (g *Group) newStage(finishing context.Context, name string) *stage {
	s := &stage{runner: g.runner, group: g, life: g.life, name: name, initialized: make(chan struct{}), collected: make(chan struct{})}
	s.ctx, s.cancelCtx = withStop(g.runner.newContext())
	s.finishing, s.cancelFinishing = withStop(finishing)
	return s
}

// join makes a new stage part of a term's, unless that has been cancelled. It must
// be called with runner.mu held.
func (s *stage) join(parent *stage) bool {
	if parent.ctx.Err() != nil {
		return false
	}
	parent.live++
	s.parent, s.term = parent, parent.term
	s.ctx, s.cancelCtx = withStop(scope.WithWriteTracker(parent.ctx, s.trackWrite))

	// Finishing ends with the term's, or when the group runs out of time to stop.
	own := s.finishing
	s.finishing, s.cancelFinishing = withStop(parent.finishing)
	context.AfterFunc(own, s.cancelFinishing)
	return true
}

// trackWrite implements scope.TrackWrite.
func (s *stage) trackWrite() (answered func()) {
	r := s.runner
	r.mu.Lock()
	defer r.mu.Unlock()
	if isClosed(s.collected) {
		return func() {}
	}
	s.live++
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		s.countDown()
	}
}

// withStop is like context.WithCancel, but marks the cancellation as the Runner's.
func withStop(parent context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	return ctx, func() { cancel(errStopped) }
}

// start launches the goroutines of a role and waits until they are ready. It
// returns false if the stage should stop instead of going on to the next step.
func (s *stage) start(role names.Role) bool {
	var started []*goroutine
	for _, spec := range s.group.specs[role] {
		if s.shouldStop() {
			return false
		}
		started = append(started, s.launch(s.ctx, spec))
	}
	progress := time.NewTicker(startProgressInterval)
	defer progress.Stop()
	for _, g := range started {
		for !isClosed(g.ready) && !s.shouldStop() {
			select {
			case <-g.ready:
			case <-s.ctx.Done():
			case <-s.life.stopping.Done():
			case <-s.runner.stopping.Done():
			case <-progress.C:
				s.runner.log(func(l klog.Logger) { l.Info("Waiting for a goroutine to become ready", "name", g.name, "role", g.role) })
			}
		}
	}
	return !s.shouldStop()
}

// await waits until c is closed. It returns false if the stage should stop instead.
func (s *stage) await(c <-chan struct{}) bool {
	select {
	case <-c:
	case <-s.ctx.Done():
	case <-s.life.stopping.Done():
	}
	return !s.shouldStop()
}

// shouldStop reports whether the stage has been cancelled or is about to be. A
// loop can learn of that before its context ends: from a refused write after the
// lease is lost, or because it called Stop itself.
func (s *stage) shouldStop() bool {
	return s.runner.isStopping() || s.life.stopping.Err() != nil || s.ctx.Err() != nil || s.term != nil && s.term.Err() != nil
}

// launch starts a goroutine. If the stage is stopping or the name is already in
// use, it returns a goroutine that is done without having run.
func (s *stage) launch(ctx context.Context, spec spec) *goroutine {
	g := newGoroutine(s, spec)
	// No write loop starts once shutdown has begun. The other stages may start
	// children until they are cancelled, because they still serve the write loops
	// while those drain.
	if s.term != nil && s.shouldStop() {
		close(g.done)
		return g
	}

	r := s.runner
	r.mu.Lock()
	active := s.ctx.Err() == nil
	duplicate := active && r.running[g.name] != nil
	admitted := active && !duplicate
	if admitted {
		r.running[g.name] = g
		s.live++
	}
	r.mu.Unlock()

	if duplicate {
		r.fail(fmt.Errorf("cannot start %q: %w", g.name, errDuplicate))
	}
	if admitted {
		go g.run(ctx, g.bindToStage(ctx))
	} else {
		close(g.done)
	}
	return g
}

func (s *stage) remove(g *goroutine) {
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	delete(s.runner.running, g.name)
	s.countDown()
	if g.early.writers != nil {
		g.early.writers.countDown()
	}
}

// countDown records that the stage has one thing less to wait for. runner.mu must
// be held.
func (s *stage) countDown() {
	s.live--
	s.checkCollected()
}

func (s *stage) checkCollected() {
	if s.live > 0 || s.cancelledAt.IsZero() {
		return
	}
	close(s.collected)
	if s.parent != nil {
		s.parent.countDown()
	}
}

func (s *stage) cancel() {
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	if s.cancelledAt.IsZero() {
		s.cancelCtx()
		s.cancelledAt = time.Now()
		s.checkCollected()
	}
}

// stop cancels the stage and reports whether its goroutines returned before the
// shutdown timeout. If they did not, the run fails with their names.
func (s *stage) stop() bool {
	r, final := s.runner, s.life.deadline.final
	// If an earlier stage used up the timeout, this one had no time to stop, so do
	// not report it as stuck.
	hadTime := s.term != nil || final.Err() == nil
	left := s.cancelAndWait(final)
	processTimedOut := r.deadline.final.Err() != nil
	switch {
	case len(left) == 0 || !hadTime:
	case s.group == r.own:
		r.failStuck(left)
		r.deadline.limitTo(stuckShutdownTimeout)
	case !processTimedOut: // Otherwise the process's own stages report them.
		r.failStuck(left)
		r.deadline.limitTo(stuckShutdownTimeout)
	}
	return len(left) == 0
}

// stopOrWarn is like stop, but only logs a warning about goroutines that are
// still running after timeout. It is for goroutines that are safe to leave
// behind.
func (s *stage) stopOrWarn(timeout time.Duration) {
	hadTime := s.finishing.Err() == nil
	limit, cancel := context.WithTimeout(s.finishing, timeout)
	defer cancel()
	if left := s.cancelAndWait(limit); len(left) > 0 && hadTime {
		s.runner.log(func(l klog.Logger) {
			l.Info("Warning: not waiting for goroutines that ignore their cancellation", "stage", s.name, "outstanding", truncateNames(left))
		})
	}
}

// cancelAndWait cancels the stage and waits for its goroutines. If limit ends
// first, it returns the names of those that are still running.
func (s *stage) cancelAndWait(limit context.Context) []string {
	if s.group == s.runner.own {
		defer s.runner.timeStep(s.name)()
	}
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
			left := truncateNames(s.outstanding())
			s.runner.log(func(l klog.Logger) { l.Info("Waiting for goroutines", "stage", s.name, "outstanding", left) })
		}
	}
}

// outstanding returns the sorted names of the stage's running goroutines.
func (s *stage) outstanding() []string {
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	var names []string
	for name, g := range s.runner.running {
		// A group's other stages keep its supervisor, a background loop, waiting.
		supervised := s == s.runner.background && g.stage.group.supervisor != nil && g.stage.term == nil
		if g.stage == s || g.stage.parent == s || g.early.writers == s || supervised {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}
