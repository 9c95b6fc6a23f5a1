package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"runtime/debug"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	// conditionName is the name, within a group, of its condition's goroutine.
	conditionName = "condition"

	// minRestartInterval limits how often a flapping condition sets its group up.
	minRestartInterval = time.Second
)

// A Condition decides when a group runs. It runs on every replica until ctx ends,
// and calls report whenever the answer may have changed: with nil if the group
// should run, and otherwise with the reason why not. The group does not run before
// the first report. If the Condition fails or returns early, the process shuts down.
type Condition func(ctx context.Context, report func(error)) error

// Group adds a group of caches and loops, which runs while the condition holds. If
// while is nil, it runs until [Runner.StopGroup]. Group does not block, and may be
// called at any time, from any goroutine. Groups start once the Runner's own caches
// have synced, and affect neither readiness nor the election.
//
// setup builds the group afresh each time that it starts. A group also stops at the
// end of each term, and is then built again, so nothing in it has to be restartable.
// If setup fails or panics, the error is logged and shown in [Status], and setup is
// tried again with backoff.
//
// Group logs and returns an error if the name is in use, or if shutdown has begun.
// That does not affect the rest of the process.
func (r *Runner) Group(name string, while Condition, setup func(*Group) error) error {
	s := &supervisor{runner: r, name: name, condition: while, setup: setup, changed: make(chan struct{}, 1), done: make(chan struct{})}
	s.state, s.problem = names.GroupWaiting, errors.New("the process's own caches have not synced")
	if while != nil {
		s.unmet = errors.New("its condition has not been checked yet")
	}
	if err := r.addGroup(s); err != nil {
		err = fmt.Errorf("cannot add the group %q: %w", name, err)
		r.log(func(l klog.Logger) { l.Error(err, "Registration failed") })
		return err
	}
	return nil
}

func (r *Runner) addGroup(s *supervisor) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	s.previous = r.groups[s.name]
	switch {
	case s.name == "":
		return errors.New("the name is empty: every group needs a name")
	case s.setup == nil:
		return errors.New("there is no setup function: pass one that is not nil")
	case r.stopping.Err() != nil:
		return errors.New("the process is shutting down")
	case r.own.names[s.name], s.previous != nil && !s.previous.removed:
		return errors.New("the name is in use: choose another, or call StopGroup first")
	}
	r.groups[s.name] = s
	if r.background != nil {
		s.start()
	}
	return nil
}

// StopGroup stops a group for good, and does not wait. The returned channel is
// closed when the group's goroutines have returned and its writes have been
// answered, or immediately if there is no such group. A group may stop itself, but
// must not then wait for that channel.
//
// The name can be used again immediately. The new group starts when the old one
// has stopped. If a group does not stop within the shutdown timeout, the process
// fails with a [StuckError].
func (r *Runner) StopGroup(name string) (done <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.groups[name]
	if s != nil && s.cancel != nil {
		s.removed = true
		s.cancel()
		return s.done
	}
	delete(r.groups, name)
	closed := make(chan struct{})
	close(closed)
	return closed
}

// startGroups starts the groups that have been added so far. They and any later
// ones are supervised from the background stage.
func (r *Runner) startGroups(background *stage) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.background = background
	for _, s := range r.groups {
		s.start()
	}
}

// A supervisor sets one group up whenever it should run, from [Runner.Group] until
// [Runner.StopGroup] or shutdown.
type supervisor struct {
	runner    *Runner
	name      string
	condition Condition
	setup     func(*Group) error
	changed   chan struct{} // signals a report from the condition
	done      chan struct{}

	// Guarded by runner.mu.
	previous *supervisor        // an earlier group of this name that is still stopping
	cancel   context.CancelFunc // nil until it has started
	removed  bool
	unmet    error     // why the condition does not hold
	current  *lifetime // of the latest setup
	state    names.GroupState
	problem  error // why the group is in that state
}

// start must be called with runner.mu held.
func (s *supervisor) start() {
	r, background, previous := s.runner, s.runner.background, s.previous
	ctx, cancel := withStop(background.ctx)
	if s.cancel, s.previous = cancel, nil; previous != nil {
		s.problem = errors.New("an earlier group of this name is still stopping")
	}
	go func() {
		defer close(s.done)
		defer cancel()
		if previous != nil {
			<-previous.done
		}
		<-background.launch(ctx, spec{s.name, names.RoleBackground, readyImmediately(Task(s.run))}).done

		r.mu.Lock()
		defer r.mu.Unlock()
		if r.groups[s.name] == s {
			delete(r.groups, s.name)
		}
	}()
}

func (s *supervisor) run(ctx context.Context) error {
	if s.condition != nil {
		done := Go(ctx, conditionName, func(ctx context.Context) error { return s.condition(ctx, s.report) })
		defer func() { <-done }()
	}
	defer s.setState(names.GroupStopped, nil)

	afterSuccess := wait.Backoff{Duration: time.Second, Factor: 2, Cap: time.Minute, Steps: math.MaxInt}
	backoff := afterSuccess
	for life := s.awaitCondition(ctx); life != nil; life = s.awaitCondition(ctx) {
		began := time.Now()
		if g, err := s.build(ctx, life); err != nil {
			s.setState(names.GroupFailed, err)
			sleep.For(life.stopping, backoff.Step())
		} else {
			backoff = afterSuccess
			s.runOnce(g)
		}
		if life.end(); life.conditionFailed.Load() {
			sleep.For(ctx, minRestartInterval-time.Since(began))
		}
	}
	<-ctx.Done()
	return nil
}

// report stops the group itself, so that even a brief failure of the condition is
// not missed.
func (s *supervisor) report(unmet error) {
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	if s.unmet = unmet; unmet != nil && s.current != nil {
		s.current.conditionFailed.Store(true)
		s.current.stop()
	}
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

// awaitCondition returns the lifetime for the group's next run, or nil if there is
// to be none.
func (s *supervisor) awaitCondition(ctx context.Context) *lifetime {
	r := s.runner
	for ctx.Err() == nil && !r.isStopping() {
		r.mu.Lock()
		unmet := s.unmet
		if unmet == nil {
			s.current = r.newLifetime(ctx)
		}
		life := s.current
		r.mu.Unlock()
		if unmet == nil {
			return life
		}
		s.setState(names.GroupWaiting, unmet)
		select {
		case <-s.changed:
		case <-ctx.Done():
		}
	}
	return nil
}

// build calls setup, and turns a panic into an error.
func (s *supervisor) build(ctx context.Context, life *lifetime) (g *Group, err error) {
	r := s.runner
	g = newGroup(r, s, life)
	g.names[conditionName] = s.condition != nil
	defer Track(ctx, "group setup")()
	defer func() {
		if value := recover(); value != nil {
			panicked, stack := fmt.Errorf("%w: %v", errPanic, value), string(debug.Stack())
			r.log(func(l klog.Logger) { l.Error(panicked, "Group setup panicked", "group", s.name, "stack", stack) })
			err = panicked
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		g.started = true
		if err = cmp.Or(err, errors.Join(g.mistakes...)); err != nil {
			err = fmt.Errorf("setup: %w", err)
		}
	}()
	return g, s.setup(g)
}

func (s *supervisor) runOnce(g *Group) {
	s.setState(names.GroupStarting, nil)
	g.order(func(*stage) { g.joinTerm() })

	// A cache may be slow to stop, and its successor would have the same name.
	select {
	case <-g.caches.collected:
	case <-s.runner.stopping.Done():
	}
}

func (s *supervisor) setState(state names.GroupState, problem error) {
	r := s.runner
	r.mu.Lock()
	before, oldProblem := s.state, s.problem
	s.state, s.problem = state, problem
	r.mu.Unlock()

	switch {
	case state == before && fmt.Sprint(problem) == fmt.Sprint(oldProblem):
	case state == names.GroupFailed:
		r.log(func(l klog.Logger) { l.Error(problem, "Group setup failed, and will be retried", "group", s.name) })
	case problem != nil:
		r.log(func(l klog.Logger) {
			l.Info("Group state changed", "group", s.name, "state", state, "reason", problem.Error())
		})
	default:
		r.log(func(l klog.Logger) { l.Info("Group state changed", "group", s.name, "state", state) })
	}
}
