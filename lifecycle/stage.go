package lifecycle

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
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
	name   string

	// parent is nil in the process. For a group, it is the process's stage that waits
	// for this one: that of the write loops, or else that of the groups.
	parent *stage

	// ctx ends when the goroutines should stop taking work. finishing ends when
	// their time to complete that work has run out.
	ctx, finishing             context.Context
	cancelCtx, cancelFinishing context.CancelFunc

	// term is set only for the stage of the write loops. open becomes true when the
	// guard has been opened.
	term Term
	open atomic.Bool
	// account is that of the term. The stages of its groups share it.
	account *account

	// termNumber is set only for the stage of the process's write loops.
	termNumber int

	// initialized is closed when leader init has returned. resignBy is nil unless Resign
	// ends the term, and is then the time by which the release must be over.
	initialized chan struct{}
	resignBy    atomic.Pointer[time.Time]

	// collected is closed when the stage has been cancelled, and its last goroutine
	// and its last side effect have returned.
	collected chan struct{}

	// Guarded by runner.mu.
	live        int                // the number of goroutines that have not been collected
	effects     map[*effect]string // the side effects in progress, and their names
	cancelledAt time.Time
}

func (g *Group) newStage(finishing context.Context, name string) *stage {
	s := &stage{runner: g.runner, group: g, name: name, collected: make(chan struct{})}
	if !g.isProcess() {
		s.name, s.parent = g.supervisor.name+"/"+name, g.runner.groupStage
	}
	s.ctx, s.cancelCtx = withStop(g.newContext())
	s.finishing, s.cancelFinishing = withStop(finishing)
	return s
}

// newWriters returns the stage of the write loops for one term.
func (g *Group) newWriters(term Term, a *account) *stage {
	s := g.newStage(g.deadline.writers, "write-loops")
	s.term, s.account, s.initialized, s.effects = term, a, make(chan struct{}), map[*effect]string{}
	return s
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
	return s.await(started)
}

// await waits until goroutines that were just launched are ready. Its result is that
// of start.
func (s *stage) await(started []*goroutine) bool {
	progress := time.NewTicker(startProgressInterval)
	defer progress.Stop()
	for _, g := range started {
		for !isClosed(g.ready) && !s.shouldStop() {
			select {
			case <-g.ready:
			case <-s.ctx.Done():
			case <-s.group.stopping.Done():
			case <-progress.C:
				s.runner.log(func(l klog.Logger) { l.Info("Waiting for a goroutine to become ready", "name", g.name, "role", g.role) })
			}
		}
	}
	return !s.shouldStop()
}

// shouldStop reports whether the stage has been cancelled or is about to be. A
// loop can learn of that before its context ends: from a refused write after the
// lease is lost, or because it called Stop itself.
func (s *stage) shouldStop() bool {
	return s.group.isStopping() || s.ctx.Err() != nil || s.parent != nil && s.parent.ctx.Err() != nil ||
		s.term != nil && s.term.Err() != nil
}

// launch starts a goroutine. If the stage is stopping, it returns a goroutine that is
// done without having run.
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
	admitted := s.ctx.Err() == nil
	if admitted {
		// Children may share a name, as they do with one for each item.
		for r.running[g.name] != nil {
			r.namesakes++
			g.name = fmt.Sprint(spec.name, "#", r.namesakes+1)
		}
		r.running[g.name] = g
		s.live++
	}
	r.mu.Unlock()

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
	if supervisor := s.runner.groups[g.name]; supervisor != nil {
		// A group and its supervisor's goroutine have one name, which is freed for both.
		delete(s.runner.groups, g.name)
		close(supervisor.done)
	}
	s.countDown()
	if g.early.writers != nil {
		g.early.writers.countDown()
	}
}

// countDown records that one goroutine has been collected. runner.mu must be held.
func (s *stage) countDown() {
	s.live--
	s.closeIfCollected()
}

// closeIfCollected must be called with runner.mu held.
func (s *stage) closeIfCollected() {
	if s.ctx.Err() != nil && s.live == 0 && len(s.effects) == 0 {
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
	s.closeIfCollected()
}

// stop cancels the stage and reports whether its goroutines returned before the
// shutdown timeout. If they did not, the run fails with their names.
//
// A group's stage waits for as long as it takes. That holds up its parent, which
// names the goroutines and decides about the lease.
func (s *stage) stop() bool {
	final := s.runner.deadline.final
	if s.parent != nil {
		s.cancelAndWait(final)
		<-s.collected
		return true
	}
	// If an earlier stage used up the timeout, this one had no time to stop, so do
	// not report it as stuck.
	hadTime := s.term != nil || final.Err() == nil
	left := s.cancelAndWait(final)
	if len(left) > 0 && hadTime {
		s.runner.failStuck(left)
	}
	return len(left) == 0
}

// stopOrWarn is like stop, but only logs a warning about goroutines that are
// still running after timeout. It is for goroutines that are safe to leave
// behind.
func (s *stage) stopOrWarn(timeout time.Duration) {
	if s.parent != nil {
		// A group leaves nothing behind in a process that goes on.
		s.cancel()
		select {
		case <-s.collected:
		case <-s.runner.stopping.Done():
		}
	}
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
	defer s.group.timeStep(s.name)()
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
			left := s.outstanding()
			if len(left) == 0 {
				continue // the last one has just returned
			}
			fields := []any{"stage", s.name, "outstanding", truncateNames(left)}
			if items := s.runner.describeWork(left); len(items) > 0 {
				fields = append(fields, "items", items)
			}
			s.runner.log(func(l klog.Logger) { l.Info("Waiting for goroutines", fields...) })
		}
	}
}

// outstanding returns the sorted names of the goroutines that the stage waits for, and then
// those of its side effects.
func (s *stage) outstanding() []string {
	left := s.runner.goroutineNames(func(g *goroutine) bool { return g.stage == s || g.stage.parent == s || g.early.writers == s })
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	return append(left, slices.Compact(slices.Sorted(maps.Values(s.effects)))...)
}

// goroutineNames calls matches with r.mu held, and sorts its result.
func (r *Runner) goroutineNames(matches func(*goroutine) bool) []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	var names []string
	for name, g := range r.running {
		if matches(g) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}
