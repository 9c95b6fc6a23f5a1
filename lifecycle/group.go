package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/internal/scope"
)

// A Group is a set of caches and loops that start and stop together while the
// process runs. A setup function that was passed to [Runner.Group] gets a new one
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

	// awaitedTerm is true if the group was a standby when the present term began.
	awaitedTerm atomic.Bool

	// Guarded by runner.mu.
	sealed   bool // true once nothing more can be registered
	specs    map[names.Role][]spec
	names    map[string]bool
	mistakes []error // in what the setup function registered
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
		err := cache.CatchUp(g.withWin(ctx))
		if err != nil && errors.Is(context.Cause(ctx), timedOut) && !errors.Is(err, timedOut) {
			return fmt.Errorf("%w: %w", timedOut, err)
		}
		return err
	})})
}

// withWin lets the catch-ups at the start of a term share their consistent reads. A
// group that joins later does not share them, because it must also see what has been
// written during the term.
func (g *Group) withWin(ctx context.Context) context.Context {
	switch caller, _ := goroutineFrom(ctx); {
	case g.isProcess():
		return scope.WithWin(ctx, &caller.stage.win)
	case g.awaitedTerm.Load():
		return scope.WithWin(ctx, &caller.stage.parent.win)
	}
	return ctx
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

// groupScope implements scope.Group without adding to the methods of Group.
type groupScope struct{ group *Group }

func (s groupScope) Name() string                 { return s.group.supervisor.name }
func (s groupScope) BeginWrite() (settled func()) { return s.group.writes.begin() }
func (s groupScope) JoinedLate() bool             { return !s.group.awaitedTerm.Load() }
func (s groupScope) IsStopping() bool             { return s.group.isStopping() }

func (s groupScope) SetUpEachTerm(idle func()) {
	s.group.runner.mu.Lock()
	defer s.group.runner.mu.Unlock()
	s.group.supervisor.onIdle = idle
}
