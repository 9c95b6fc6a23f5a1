package lifecycle

import (
	"context"
	"fmt"
	"sync"
	"testing"
)

// running holds the Runners of this process that are in Run. It lets code that has lost
// its Runner's context, such as an HTTP handler or a library's own goroutine, find it.
var running sync.Map

// writersFor returns the stage of write loops in whose term a caller with ctx would act. r
// is nil unless the caller knows its Runner. Both results are nil if the caller needs no
// term, because there is no election.
func writersFor(ctx context.Context, r *Runner) (*stage, error) {
	if g, ok := goroutineFrom(ctx); ok && (r == nil || r == g.stage.runner) {
		// A write loop belongs to its own term, even if the process has since begun another.
		if g.stage.term != nil {
			return g.stage, nil
		}
		r = g.stage.runner
	}
	if r == nil {
		var runners []*Runner
		for runner := range running.Range {
			runners = append(runners, runner.(*Runner))
		}
		switch {
		case len(runners) == 1:
			r = runners[0]
		case len(runners) > 1:
			return nil, fmt.Errorf("%w: this process has several Runners: pass a context that comes from one of them", ErrNotLeading)
		case testing.Testing():
			return nil, nil
		default:
			return nil, fmt.Errorf("%w: no Runner is running in this process", ErrNotLeading)
		}
	}

	switch s := r.writers.Load(); {
	case !r.hasElection() && (s == nil || s.mayAct() != nil):
		return nil, nil
	case s == nil:
		return nil, fmt.Errorf("%w: this replica does not hold the lease", ErrNotLeading)
	default:
		return s, nil
	}
}
