package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/internal/scope"
)

// This file has the API of groups. supervisor.go tells the life of one.

// A Condition decides when a group runs. It runs on every replica until ctx ends.
// It calls report with nil when the group should run, and otherwise with the reason
// why not. The group waits for the first report, and each report holds until the
// next. report does not block.
//
// As for any named goroutine, an error, a panic or an early return begins a shutdown.
type Condition func(ctx context.Context, report func(unmet error)) error

// Group adds a group that runs while a condition holds, or until [Runner.StopGroup]
// if while is nil. It may be called at any time, from any goroutine, and does not
// wait for the group to start. Groups start after the background loops of the process.
//
// Each time the group starts, setup is called to register its caches and loops.
// setup's context ends when all of those have stopped. If setup fails or panics, the
// Runner logs that and tries again later. A failure of anything that setup has
// registered begins a shutdown, as it would outside a group.
//
// A group that has no condition and is added before Run is part of the start: the
// process is unready, and does not campaign, until the group's caches have synced.
// If its setup fails, the process campaigns but stays unready. No other group
// affects readiness or the election.
//
// Group returns and logs an error if the name is in use or shutdown has begun.
func (r *Runner) Group(name string, while Condition, setup func(context.Context, *Group) error) error {
	s := newSupervisor(r, name, while, setup)
	started, err := r.addGroup(s)
	if err != nil {
		err = fmt.Errorf("cannot add group %q: %w", name, err)
		r.log(func(l klog.Logger) { l.Error(err, "Registration failed") })
		return err
	}
	if started != nil {
		s.launch(started)
	}
	return nil
}

// addGroup returns the stage of the groups, or nil if that has not started.
func (r *Runner) addGroup(s *supervisor) (*stage, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch other := r.groups[s.name]; {
	case s.name == "" || strings.Contains(s.name, "/") || !utf8.ValidString(s.name):
		return nil, errors.New("the name is invalid: it must be text that is not empty and has no slash")
	case s.setup == nil:
		return nil, errors.New("there is no setup function: pass one that is not nil")
	case r.stopping.Err() != nil:
		return nil, fmt.Errorf("the process is shutting down: %w", context.Canceled)
	case other != nil && other.removed:
		return nil, errors.New("a group of that name is still stopping: wait for StopGroup to return")
	case other != nil || r.process.names[s.name]:
		return nil, errors.New("duplicate name: give each group a name that no other group or goroutine has")
	}
	s.required = s.while == nil && r.runCtx == nil
	r.groups[s.name] = s
	return r.groupStage, nil
}

// StopGroup stops a group and removes it. It returns nil when the group's goroutines
// have returned and their writes have been answered. The name is then free again. If
// ctx ends first, StopGroup returns an error, and the group goes on stopping.
//
// A group has Options.ShutdownTimeout to stop. After that the process shuts down and
// fails, and does not release the lease while a write loop of the group still runs.
//
// A group may stop itself, but it cannot wait for its own goroutines. So if ctx comes from
// the group, StopGroup begins the stop, and at once returns an error that wraps
// context.Canceled. With any other context it waits, whoever calls it, and gives up just
// before the group's time has run out.
func (r *Runner) StopGroup(ctx context.Context, name string) error {
	r.mu.Lock()
	s, stage := r.groups[name], r.groupStage
	if stage == nil {
		delete(r.groups, name)
	} else if s != nil {
		s.remove()
	}
	r.mu.Unlock()
	if s == nil {
		return fmt.Errorf("cannot stop group %q: there is no such group", name)
	}
	if stage == nil {
		return nil
	}

	if caller, ok := goroutineFrom(ctx); ok && caller.stage.group.supervisor == s {
		return fmt.Errorf("group %q is stopping, but one of its own goroutines cannot wait for that: %w", name, context.Canceled)
	}
	select {
	case <-s.done:
		return nil
	case <-stage.collected: // shutdown began before the group could start
		return nil
	case <-ctx.Done():
		return fmt.Errorf("waiting for group %q to stop: %w", name, ctx.Err())
	case <-time.After(r.opts.ShutdownTimeout - reserveOf(r.opts.ShutdownTimeout)/2):
		// The group may be waiting for this very call, and can then still stop in time.
		return fmt.Errorf("group %q has not stopped yet (if this call comes from the group, pass it the group's context): %w", name, context.Canceled)
	}
}

// A Group is one run of a group: a set of caches and loops that start and stop together
// while the process runs. A setup function that was passed to [Runner.Group] gets a new one
// each time, and must register everything before it returns.
//
// Within a group, each role has the same place in the order as it has in the
// process. The group's goroutines are named "group/name".
type Group struct {
	runner *Runner

	// The process is itself a Group, so that there is only one order. Its supervisor
	// and writes are nil.
	supervisor *supervisor
	writes     *writeSet

	// eachTerm calls lead for one term after another, and returns when the rest of
	// the group should stop. The process campaigns for its terms, and any other group
	// shares those of the process.
	eachTerm func()

	// stopping ends when the group or the process begins to stop.
	stopping context.Context
	deadline *deadline

	// Guarded by runner.mu.
	sealed   bool // true once nothing more can be registered
	specs    map[names.Role][]spec
	names    map[string]bool
	mistakes []error // in what the setup function registered
	cleanups []func()
	ended    bool // true once the cleanups have been taken
}

func (r *Runner) newGroup(stopping context.Context, d *deadline) *Group {
	return &Group{runner: r, stopping: stopping, deadline: d, specs: map[names.Role][]spec{}, names: map[string]bool{}}
}

func (g *Group) isProcess() bool { return g.supervisor == nil }

// Cache is like [Runner.Cache]. The cache syncs on every replica when the group
// starts, and catches up before the group's write loops start.
func (g *Group) Cache(name string, cache Cache) {
	if cache == nil {
		g.register(spec{name: name, role: names.RoleCache})
		return
	}
	timeout := g.runner.opts.CatchUpTimeout
	g.register(spec{name, names.RoleCache, cache.Run}, spec{name + "/catch-up", names.RoleCatchUp, readyWhenDone(func(ctx context.Context) error {
		timedOut := fmt.Errorf("not caught up within %v", timeout)
		ctx, cancel := context.WithTimeoutCause(ctx, timeout, timedOut)
		defer cancel()
		err := cache.CatchUp(ctx)
		if err != nil && errors.Is(context.Cause(ctx), timedOut) && !errors.Is(err, timedOut) {
			return fmt.Errorf("%w: %w", timedOut, err)
		}
		return err
	})})
}

// Background is like [Runner.Background]. The loop starts when the group's caches
// have synced, and stops after the group's write loops.
func (g *Group) Background(name string, run func(context.Context) error) {
	g.register(spec{name, names.RoleBackground, readyImmediately(run)})
}

// Init is like [Runner.Init]. It runs after the leader init of the process, each
// time before the group's write loops start.
func (g *Group) Init(name string, run func(context.Context) error) {
	g.register(spec{name, names.RoleInit, readyWhenDone(tracked("leader init", run))})
}

// Lead is like [Runner.Lead]. The loop runs while the group runs and the process
// leads. With Options.Rejoin, it is called once in each term.
func (g *Group) Lead(name string, run func(context.Context) error) {
	g.register(spec{name, names.RoleWrite, readyImmediately(run)})
}

func (g *Group) register(specs ...spec) {
	for _, s := range specs {
		if err := g.add(s); err != nil {
			g.reject(fmt.Errorf("cannot register %s %q: %w", s.role, s.name, err))
			return
		}
	}
}

// reject fails the setup function if that is running, and otherwise the process.
func (g *Group) reject(err error) {
	r := g.runner
	r.mu.Lock()
	inSetup := !g.isProcess() && !g.sealed
	if inSetup {
		g.mistakes = append(g.mistakes, err)
	}
	r.mu.Unlock()
	if !inSetup {
		// Log the error too, because Run may already have returned.
		r.log(func(l klog.Logger) { l.Error(err, "Registration failed") })
		r.fail(err)
	}
}

func (g *Group) add(s spec) error {
	r := g.runner
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case g.sealed && g.isProcess():
		return errors.New("the runner has already started: register before Run, or start a child with lifecycle.Go")
	case g.sealed:
		return fmt.Errorf("group %q has already started: register in its setup function, or start a child with lifecycle.Go", g.supervisor.name)
	}
	if err := s.validate(); err != nil {
		return err
	}
	if g.names[s.name] || g.isProcess() && r.groups[s.name] != nil {
		return errDuplicate
	}
	g.names[s.name] = true
	if !g.isProcess() {
		s.name = g.supervisor.name + "/" + s.name
	}
	g.specs[s.role] = append(g.specs[s.role], s)
	return nil
}

var errDuplicate = errors.New("duplicate name: give each goroutine its own")

func (g *Group) isStopping() bool { return g.runner.isStopping() || g.stopping.Err() != nil }

func (g *Group) newContext() context.Context {
	if g.isProcess() {
		return g.runner.newContext()
	}
	return scope.WithGroup(g.runner.newContext(), groupScope{g})
}

func (g *Group) setPhase(phase names.Phase) {
	if g.isProcess() {
		g.runner.setPhase(phase)
	} else if !g.isStopping() {
		g.supervisor.setState(groupState(phase), nil)
	}
}

// timeStep measures only the steps of the process's own shutdown.
func (g *Group) timeStep(name string) (end func()) {
	if g.isProcess() {
		return g.runner.timeStep(name)
	}
	return func() {}
}
