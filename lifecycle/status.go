package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
)

// wedgedAfter is how far a shutdown may overrun its timeout before the process
// counts as unhealthy.
const wedgedAfter = 5 * time.Second

var errNotReady = errors.New("not ready yet")

// Status is a snapshot of a [Runner].
type Status struct {
	// Phase is starting, standby, catching-up, leading, stopping or stopped.
	Phase string

	// Unready is the reason why the process should receive no traffic, or nil if it
	// is ready. It never depends on leadership, because that would deadlock a
	// rolling update.
	Unready error

	// Wedged is nil unless the Runner has failed to enforce its own shutdown
	// timeout.
	Wedged error

	// Goroutines lists the goroutines that are still running, sorted by name.
	Goroutines []Goroutine

	// Groups lists the groups, sorted by name.
	Groups []GroupStatus

	// Steps holds the time taken by each finished step of the shutdown:
	// linger, write-loops, release, elector, groups, background, caches, servers.
	Steps map[string]time.Duration

	// StuckWork lists the work that has outlasted Options.WorkWarnAfter, or whose
	// goroutine has been asked to stop. The oldest comes first.
	StuckWork []Work

	// CacheProblems is sorted by resource. A resource appears once for each informer that
	// has the problem.
	CacheProblems []CacheProblem

	// LogBlocked is true while one of the Runner's own log lines is overdue.
	LogBlocked bool
}

// Work describes one call of [Track] in a [Status].
type Work struct {
	Goroutine, Item string
	Started         time.Time
}

// A CacheProblem is the reason why a cache cannot keep one resource up to date.
type CacheProblem struct {
	Resource string

	// Reason is one of a few fixed words, such as Forbidden or NotFound.
	Reason string

	Err error
}

// Goroutine describes one named goroutine in a [Status].
type Goroutine struct {
	Name string

	// Role is server, cache, background, group, catch-up, leader-init or write-loop.
	Role string

	// State is starting, running or stopping.
	State string

	Started time.Time
}

// Status returns the Runner's current state. It may be called at any time, from
// any goroutine.
func (r *Runner) Status() Status {
	r.mu.Lock()
	status := Status{Phase: string(r.phase), Steps: maps.Clone(r.steps)}
	phase, problems := r.phase, map[string]error{}
	for name, g := range r.running {
		status.Goroutines = append(status.Goroutines, Goroutine{name, string(g.role), g.state(), g.started})
		if !g.isReady {
			problems[name] = cmp.Or(g.problem, errNotReady)
		}
	}
	status.Groups, status.Unready = r.groupStatuses()
	r.mu.Unlock()
	r.addProblems(&status)
	slices.SortFunc(status.Goroutines, func(a, b Goroutine) int { return cmp.Compare(a.Name, b.Name) })

	switch phase {
	case names.PhaseStarting:
		var errs []error
		for _, name := range slices.Sorted(maps.Keys(problems)) {
			errs = append(errs, fmt.Errorf("%s: %w", name, problems[name]))
		}
		status.Unready = cmp.Or(errors.Join(errs...), errors.New("starting"))
	case names.PhaseStopping, names.PhaseStopped:
		status.Unready = fmt.Errorf("shutting down: %w", context.Cause(r.unready))
	case names.PhaseStandby, names.PhaseCatchingUp, names.PhaseLeading:
	}
	if overdue := r.deadline.overdue(); overdue > wedgedAfter {
		status.Wedged = fmt.Errorf("the shutdown is %v past its timeout", overdue.Round(time.Second))
	}
	return status
}

func (r *Runner) addProblems(status *Status) {
	_, status.LogBlocked = r.logs.Pending()
	for _, problem := range r.cacheProblems.List() {
		status.CacheProblems = append(status.CacheProblems, CacheProblem(problem))
	}
	r.mu.Lock()
	for w := range r.work {
		if w.stuck || w.stage.ctx.Err() != nil {
			status.StuckWork = append(status.StuckWork, w.Work)
		}
	}
	r.mu.Unlock()
	slices.SortFunc(status.StuckWork, func(a, b Work) int {
		return cmp.Or(a.Started.Compare(b.Started), cmp.Compare(a.Goroutine, b.Goroutine))
	})
}

// state must be called with runner.mu held.
func (g *goroutine) state() string {
	switch {
	case g.stage.ctx.Err() != nil:
		return "stopping"
	case g.isReady || g.role == names.RoleCatchUp || g.role == names.RoleInit:
		return "running"
	}
	return "starting"
}

// setPhase changes and logs the phase. Once shutdown has begun, the only change
// that it allows is to "stopped".
func (r *Runner) setPhase(next names.Phase) {
	r.mu.Lock()
	allowed := r.phase != next && (r.phase != names.PhaseStopping || next == names.PhaseStopped)
	if allowed {
		r.phase = next
	}
	r.mu.Unlock()
	if allowed {
		r.logPhase(next)
	}
}

func (r *Runner) logPhase(p names.Phase) {
	r.log(func(l klog.Logger) {
		l.Info("Phase changed", "phase", p)
	})
}

// logShutdownOnce logs the cause of the shutdown, if one has begun. The steps of the
// shutdown call it, rather than Stop, so that the line always comes before the other
// shutdown lines and before the process exits.
func (r *Runner) logShutdownOnce() {
	if r.stopIfRunContextEnded(); r.unready.Err() == nil || r.loggedShutdown.Swap(true) {
		return
	}
	r.log(func(l klog.Logger) {
		l.Info("Shutdown begins", "cause", context.Cause(r.unready).Error(), "timeout", r.opts.ShutdownTimeout)
	})
	r.logPhase(names.PhaseStopping)
}

// timeStep measures one step of the shutdown, until the returned function is
// called.
func (r *Runner) timeStep(name string) (end func()) {
	r.logShutdownOnce()
	began := time.Now()
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.phase == names.PhaseStopping {
			r.steps[name] = time.Since(began)
		}
	}
}
