package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"k8s.io/klog/v2"
)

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

// startGroups launches the groups that have been added so far, and waits for those
// that are part of the start. It returns false if shutdown has begun.
func (r *Runner) startGroups(groups *stage) bool {
	r.mu.Lock()
	r.groupStage = groups
	waiting := slices.Collect(maps.Values(r.groups))
	r.mu.Unlock()

	var started []*goroutine
	for _, s := range waiting {
		started = append(started, s.launch(groups))
	}
	return groups.await(started)
}

// stopGroups is a step of the shutdown only in a process that has groups.
func (r *Runner) stopGroups(groups *stage) {
	r.mu.Lock()
	hasGroups := len(r.groups) > 0
	r.mu.Unlock()
	if hasGroups {
		groups.stop()
	} else {
		groups.cancel()
	}
}
