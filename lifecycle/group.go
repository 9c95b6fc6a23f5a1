package lifecycle

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
)

// A Group is a set of caches and loops that start and stop together while the
// process runs. A setup function that was passed to [Runner.Group] registers them,
// and must not use the Group after it has returned.
//
// Their goroutines are named "group/name". They follow the same order and the same
// rules as the Runner's own, so a failure in one shuts the process down.
type Group struct {
	// The Runner keeps the process's own caches and loops in a Group too. That one
	// has no supervisor, and the lifetime of the process.
	runner     *Runner
	supervisor *supervisor
	life       *lifetime

	// caches is the stage of the caches, once order has made it.
	caches *stage

	// Guarded by runner.mu until started is true, and constant from then on.
	started  bool
	specs    map[names.Role][]spec
	names    map[string]bool
	mistakes []error
}

func newGroup(r *Runner, s *supervisor, life *lifetime) *Group {
	return &Group{runner: r, supervisor: s, life: life, specs: map[names.Role][]spec{}, names: map[string]bool{}}
}

// Cache is [Runner.Cache] for the group. The group's loops wait for the cache, but
// the process's readiness and the election do not.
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

// Background is [Runner.Background] for the group.
func (g *Group) Background(name string, run func(context.Context) error) {
	g.register(spec{name, names.RoleBackground, readyImmediately(run)})
}

// Init is [Runner.Init] for the group. It runs after the Runner's own leader init.
func (g *Group) Init(name string, run func(context.Context) error) {
	g.register(spec{name, names.RoleInit, readyWhenDone(tracked("leader init", run))})
}

// Lead is [Runner.Lead] for the group. run is called at most once.
func (g *Group) Lead(name string, run func(context.Context) error) {
	g.register(spec{name, names.RoleWrite, readyImmediately(run)})
}

// register records a mistake during setup as that setup's error. Any other mistake
// fails the Runner.
func (g *Group) register(specs ...spec) {
	r := g.runner
	for _, s := range specs {
		r.mu.Lock()
		err, inSetup := g.add(s), g.supervisor != nil && !g.started
		if err != nil {
			err = fmt.Errorf("cannot register %s %q: %w", s.role, s.name, err)
			if inSetup {
				g.mistakes = append(g.mistakes, err)
			}
		}
		r.mu.Unlock()
		if err == nil {
			continue
		}
		if !inSetup {
			// Log the error too, because Run may already have returned.
			r.log(func(l klog.Logger) { l.Error(err, "Registration failed") })
			r.fail(err)
		}
		return
	}
}

// add must be called with runner.mu held.
func (g *Group) add(s spec) error {
	switch {
	case g.started && g.supervisor == nil:
		return errors.New("the runner has already started: register before Run, or start a child with lifecycle.Go")
	case g.started:
		return fmt.Errorf("the setup of the group %q has returned: register during setup, or start a child with lifecycle.Go", g.supervisor.name)
	case g.names[s.name], g.supervisor == nil && g.runner.groups[s.name] != nil:
		return errDuplicate
	}
	if err := s.validate(); err != nil {
		return err
	}
	g.names[s.name] = true
	if g.supervisor != nil {
		s.name = g.supervisor.name + "/" + s.name
	}
	g.specs[s.role] = append(g.specs[s.role], s)
	return nil
}

var errDuplicate = errors.New("duplicate name: give each goroutine its own")

// joinTerm is a supervised group's counterpart of [Runner.elect]. It waits until
// the process leads, and runs the group's write loops in that term.
func (g *Group) joinTerm() {
	r := g.runner
	g.supervisor.setState(names.GroupStandby, nil)
	writers := g.awaitTerm()
	if writers != nil {
		g.supervisor.setState(names.GroupCatchingUp, nil)
		writers.startWriting(func() bool {
			if !writers.await(writers.parent.initialized) {
				return false
			}
			g.supervisor.setState(names.GroupLeading, nil)
			return true
		})
		select {
		case <-writers.ctx.Done():
		case <-g.life.stopping.Done():
		}
	}

	g.supervisor.setState(names.GroupStopping, nil)
	if !r.isStopping() {
		g.life.stop()
	}
	if writers != nil {
		writers.stop()
	}
	// In a shutdown, the rest of the group waits for the release, as the process's
	// own background loops do.
	<-g.life.stopping.Done()
}

// awaitTerm returns a stage for the group's write loops, or nil if the group stops
// first. The stage is part of the term's own, so the term cancels it, and does not
// release the lease until it has been collected.
func (g *Group) awaitTerm() *stage {
	r := g.runner
	writers := g.newStage(g.life.deadline.writers, "write-loops")
	for {
		r.mu.Lock()
		joined, nextTerm := r.writers != nil && writers.join(r.writers), r.nextTerm
		r.mu.Unlock()
		if joined {
			return writers
		}
		select {
		case <-nextTerm:
		case <-g.life.stopping.Done():
			return nil
		}
	}
}
