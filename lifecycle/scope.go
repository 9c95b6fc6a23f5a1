package lifecycle

import (
	"context"

	"github.com/stepdown/stepdown/internal/handover"
	"github.com/stepdown/stepdown/internal/scope"
)

// runnerScope implements scope.Runner without adding to the methods of Runner.
type runnerScope struct{ runner *Runner }

func (s runnerScope) IsStopping() bool                    { return s.runner.isStopping() }
func (s runnerScope) Won(n scope.Notice)                  { s.runner.notice.Store(&n) }
func (s runnerScope) CacheProblems() *scope.CacheProblems { return &s.runner.cacheProblems }
func (s runnerScope) ReleaseLast(sign string)             { s.runner.uncollected.CompareAndSwap(nil, &sign) }

func (s runnerScope) CutOff(work string) {
	if writers := s.runner.writers.Load(); writers != nil {
		writers.account.cutOff(work)
	}
}

func (s runnerScope) HasElection() bool { return s.runner.hasElection() && !s.runner.isSimulated() }

func (s runnerScope) StopBeforeRelease(ctx context.Context) context.Context {
	return s.runner.stopBeforeRelease(ctx)
}

func (s runnerScope) Win() *scope.Win {
	if writers := s.runner.writers.Load(); writers != nil {
		return &writers.win
	}
	return nil
}

func (s runnerScope) Terms() *handover.History {
	if !s.runner.hasElection() {
		return nil
	}
	return &s.runner.terms
}
