package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/stepdown/stepdown/internal/names"
)

// wedgedAfter is how far past its timeout a shutdown may run and be healthy.
const wedgedAfter = 5 * time.Second

// Status is a snapshot of a [Runner].
type Status struct {
	// Phase is starting, standby, catching-up, leading, stopping or stopped.
	Phase string

	// Unready says why the process should get no traffic, or is nil. It never
	// depends on leadership, which would deadlock a rolling update.
	Unready error

	// Wedged is nil unless the Runner has failed to enforce its own timeout.
	Wedged error

	// Goroutines are those not yet collected, by name.
	Goroutines []Goroutine

	// Steps holds the time taken by each finished step of the shutdown:
	// write-loops, release, elector, linger, background, caches, servers.
	Steps map[string]time.Duration
}

// Goroutine describes one named goroutine in a [Status].
type Goroutine struct {
	Name string

	// Role is server, cache, background, catch-up, leader-init or write-loop.
	Role string

	// State is starting, running or stopping.
	State string

	Started time.Time
}

// Status may be called at any time, from any goroutine.
func (r *Runner) Status() Status {
	r.mu.Lock()
	status := Status{Phase: string(r.phase), Steps: maps.Clone(r.steps)}
	phase, problems := r.phase, map[string]error{}
	for name, g := range r.running {
		status.Goroutines = append(status.Goroutines, Goroutine{name, string(g.role), g.state(), g.started})
		if !g.isReady {
			problems[name] = cmp.Or(g.problem, errors.New("not ready yet"))
		}
	}
	r.mu.Unlock()
	slices.SortFunc(status.Goroutines, func(a, b Goroutine) int { return cmp.Compare(a.Name, b.Name) })

	switch phase {
	case names.PhaseStarting:
		var errs []error
		for _, name := range slices.Sorted(maps.Keys(problems)) {
			errs = append(errs, fmt.Errorf("%s: %w", name, problems[name]))
		}
		status.Unready = cmp.Or(errors.Join(errs...), errors.New("starting"))
	case names.PhaseStopping, names.PhaseStopped:
		status.Unready = fmt.Errorf("shutting down: %w", context.Cause(r.stopping))
	case names.PhaseStandby, names.PhaseCatchingUp, names.PhaseLeading:
	}
	if overdue := r.deadline.overdue(); overdue > wedgedAfter {
		status.Wedged = fmt.Errorf("the shutdown is %v past its timeout", overdue.Round(time.Second))
	}
	return status
}

func (g *goroutine) state() string {
	switch {
	case g.stage.ctx.Err() != nil:
		return "stopping"
	case g.isReady || g.role == names.RoleCatchUp || g.role == names.RoleInit:
		return "running"
	}
	return "starting"
}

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
	r.logger().Info("Phase changed", "phase", p)
}

// announceStop logs that shutdown has begun, if it has. Run's goroutine does so,
// and not Stop's, so that the line comes before those of the unwind, and cannot
// be overtaken by the exit.
func (r *Runner) announceStop() {
	if r.announced || !r.isStopping() {
		return
	}
	r.announced = true
	r.logger().Info("Shutdown begins", "cause", context.Cause(r.stopping).Error(), "timeout", r.opts.ShutdownTimeout)
	r.logPhase(names.PhaseStopping)
}

// step times one step of the shutdown, until the returned function is called.
func (r *Runner) step(name string) (end func()) {
	r.announceStop()
	began := time.Now()
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.phase == names.PhaseStopping {
			r.steps[name] = time.Since(began)
		}
	}
}
