package lifecycle

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/stepdown/stepdown/internal/handover"
	"github.com/stepdown/stepdown/internal/scope"
)

// runnerScope implements scope.Runner without adding to the methods of Runner.
type runnerScope struct{ runner *Runner }

func (s runnerScope) IsStopping() bool                    { return s.runner.isStopping() }
func (s runnerScope) Won(n scope.Notice)                  { s.runner.notice.Store(&n) }
func (s runnerScope) CacheProblems() *scope.CacheProblems { return &s.runner.cacheProblems }
func (s runnerScope) ReleaseLast(sign string)             { s.runner.uncollected.CompareAndSwap(nil, &sign) }

func (s runnerScope) ExitAfterLoss(limit time.Duration) { s.runner.maxGrace.Store(&limit) }

func (s runnerScope) HasStray(ctx context.Context) bool { return s.runner.hasStray(ctx) }

func (s runnerScope) StrayOfWork(ctx context.Context) string { return s.runner.strayOfWork(ctx) }

func (s runnerScope) CutOff(work string) {
	if writers := s.runner.writers.Load(); writers != nil {
		writers.account.cutOff(work)
	}
}

func (s runnerScope) HasElection() bool { return s.runner.hasElection() && !s.runner.isSimulated() }

func (s runnerScope) StopBeforeRelease(ctx context.Context) context.Context {
	return s.runner.stopBeforeRelease(ctx)
}

func (s runnerScope) TermNumber() int {
	if writers := s.runner.writers.Load(); writers != nil {
		return writers.termNumber
	}
	return 0
}

func (s runnerScope) Terms() *handover.History {
	if !s.runner.hasElection() {
		return nil
	}
	return &s.runner.terms
}

// groupScope implements scope.Group without adding to the methods of Group.
type groupScope struct{ group *Group }

func (s groupScope) Name() string                 { return s.group.supervisor.name }
func (s groupScope) BeginWrite() (settled func()) { return s.group.writes.begin() }
func (s groupScope) IsStopping() bool             { return s.group.isStopping() }

func (s groupScope) Defer(cleanup func()) {
	g := s.group
	g.runner.mu.Lock()
	g.cleanups = append(g.cleanups, cleanup)
	ended := g.ended
	g.runner.mu.Unlock()
	if ended {
		g.cleanUp()
	}
}

// cleanUp calls what has been deferred so far.
func (g *Group) cleanUp() {
	g.runner.mu.Lock()
	cleanups := g.cleanups
	g.cleanups, g.ended = nil, true
	g.runner.mu.Unlock()
	for _, cleanup := range cleanups {
		cleanup()
	}
}

func (s groupScope) Restart(reason error) {
	s.group.runner.mu.Lock()
	defer s.group.runner.mu.Unlock()
	s.group.supervisor.onReport(reason)
}

func (s groupScope) SetUpEachTerm(idle func()) {
	s.group.runner.mu.Lock()
	defer s.group.runner.mu.Unlock()
	s.group.supervisor.onIdle = idle
}

// A writeSet holds the writes of one group that may still land.
type writeSet struct {
	mu      sync.Mutex
	pending map[chan struct{}]bool // each is closed when its write has settled
}

func newWriteSet() *writeSet { return &writeSet{pending: map[chan struct{}]bool{}} }

func (w *writeSet) begin() (settled func()) {
	write := make(chan struct{})
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pending[write] = true
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.pending, write)
		close(write)
	}
}

// wait returns when the writes that have begun so far have settled, or when ctx ends.
// Later ones come from a part of the group that stops later, and may never pause.
func (w *writeSet) wait(ctx context.Context) {
	w.mu.Lock()
	pending := maps.Clone(w.pending)
	w.mu.Unlock()
	for write := range pending {
		select {
		case <-write:
		case <-ctx.Done():
		}
	}
}
