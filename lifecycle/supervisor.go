package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/internal/sleep"
)

// The time from one start of a group to the next doubles from firstRestartDelay to
// maxRestartDelay. It is reset once the group has not started for twice the maximum.
const (
	firstRestartDelay = 100 * time.Millisecond
	maxRestartDelay   = 10 * time.Second
)

var (
	errNoReport = errors.New("its condition has not reported yet")
	errFlapping = errors.New("its condition keeps changing, so its next start is delayed")
	errTermOver = errors.New("the term has ended, and the group is set up afresh for the next")
	errRemoved  = errors.New("it was stopped")
)

// A supervisor lasts from Runner.Group until Runner.StopGroup. Each time the
// condition holds, it makes a new Group and runs it. Runs never overlap.
type supervisor struct {
	runner *Runner
	name   string
	while  Condition
	setup  func(context.Context, *Group) error

	// done is closed when the supervisor's goroutine has been collected.
	done chan struct{}

	// reported wakes the supervisor after a report of the condition.
	reported chan struct{}

	// ready lets the process go on to the election. Only the supervisor's goroutine
	// uses it.
	ready func()

	// Guarded by runner.mu.
	removed  bool                    // true once StopGroup has been called
	cancel   context.CancelFunc      // ends the supervisor; nil until it runs
	unmet    error                   // the condition's last report
	stopRun  context.CancelCauseFunc // nil between runs
	onIdle   func()                  // not nil if the group is set up for each term
	required bool                    // true while readiness waits for the group
	unready  error                   // the failure that keeps a required group from starting
	state    groupState
	reason   error
}

func newSupervisor(r *Runner, name string, while Condition, setup func(context.Context, *Group) error) *supervisor {
	s := &supervisor{runner: r, name: name, while: while, setup: setup, done: make(chan struct{}), reported: make(chan struct{}, 1), state: stateStarting}
	if while != nil {
		s.unmet, s.state, s.reason = errNoReport, stateWaiting, errNoReport
	}
	return s
}

func (s *supervisor) launch(groups *stage) *goroutine {
	return groups.launch(groups.ctx, spec{s.name, names.RoleGroup, s.supervise})
}

func (s *supervisor) supervise(ctx context.Context, report func(error)) error {
	ctx, cancel := withStop(ctx)
	defer cancel()

	s.ready = func() { report(nil) }
	s.runner.mu.Lock()
	required := s.required
	if s.cancel = cancel; s.removed {
		cancel()
	}
	s.runner.mu.Unlock()
	if !required {
		s.ready()
	}
	if s.while != nil {
		defer s.startCondition(ctx)()
	}

	s.runEachTime(ctx)
	s.becomeIdle()
	s.setState(stateStopped, nil)
	return errTaskDone
}

// startCondition runs the condition in a stage of its own, which outlasts the group's
// runs. The returned function stops that stage.
func (s *supervisor) startCondition(ctx context.Context) (stop func()) {
	r := s.runner
	condition := s.newGroup(ctx, r.deadline).newStage(r.deadline.background, names.Condition)
	condition.launch(condition.ctx, spec{s.name + "/" + names.Condition, names.RoleGroup, readyImmediately(func(ctx context.Context) error {
		return s.while(ctx, s.report)
	})})
	return func() {
		defer time.AfterFunc(r.opts.ShutdownTimeout, s.failSlowStop).Stop()
		condition.stop()
	}
}

func (s *supervisor) newGroup(stopping context.Context, d *deadline) *Group {
	g := s.runner.newGroup(stopping, d)
	g.supervisor, g.writes = s, newWriteSet()
	g.names[names.Condition], g.names[names.Setup] = true, true
	return g
}

// runEachTime runs the group whenever its condition holds. It spaces the starts of a
// group whose setup keeps failing, or whose condition keeps changing.
func (s *supervisor) runEachTime(ctx context.Context) {
	var (
		began time.Time
		delay time.Duration
		err   error
	)
	for s.awaitCondition(ctx) {
		if wait := time.Until(began.Add(delay)); wait > 0 {
			if err == nil {
				s.setState(stateWaiting, errFlapping)
			}
			sleep.For(ctx, wait)
			continue
		}
		if time.Since(began) >= 2*maxRestartDelay {
			delay = 0
		}
		began, delay = time.Now(), min(max(2*delay, firstRestartDelay), maxRestartDelay)

		switch err = s.runOnce(ctx); {
		case errors.Is(err, errTermOver):
			delay = 0
		case err != nil:
			// The group keeps what it has, such as warm informers, for the next attempt.
			s.setState(stateFailed, err)
		default:
			s.becomeIdle()
		}
	}
}

// remove begins the group's last stop. runner.mu must be held.
func (s *supervisor) remove() {
	if s.removed = true; s.cancel != nil {
		s.cancel()
	}
}

// becomeIdle frees what a group that is set up for each term keeps between terms.
func (s *supervisor) becomeIdle() {
	s.runner.mu.Lock()
	onIdle := s.onIdle
	s.onIdle = nil
	s.runner.mu.Unlock()
	if onIdle != nil && !s.runner.isStopping() {
		onIdle()
	}
}

// report is what the condition calls.
func (s *supervisor) report(unmet error) {
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	if s.unmet = unmet; unmet != nil && s.stopRun != nil {
		s.stopRun(unmet)
	}
	select {
	case s.reported <- struct{}{}:
	default:
	}
}

// awaitCondition returns false if the group will never start again.
func (s *supervisor) awaitCondition(ctx context.Context) bool {
	for ctx.Err() == nil && !s.runner.isStopping() {
		s.runner.mu.Lock()
		unmet := s.unmet
		s.runner.mu.Unlock()
		if unmet == nil {
			return true
		}
		s.becomeIdle()
		s.setState(stateWaiting, unmet)
		select {
		case <-s.reported:
		case <-ctx.Done():
		}
	}
	return false
}

// runOnce sets up a new Group, and runs it until it has stopped. It returns the
// failure of the setup, errTermOver, or nil.
func (s *supervisor) runOnce(ctx context.Context) (err error) {
	r := s.runner
	// A shutdown stops the write loops at once, but the group's caches and background
	// loops run on until running ends, after the release.
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	stopping, beginStop := context.WithCancel(running)
	defer context.AfterFunc(r.stopping, beginStop)()

	g := s.newGroup(stopping, newDeadline(r.deadline))
	defer g.deadline.expire()
	g.eachTerm = func() {
		if g.shareTerms() {
			err = errTermOver
			stop(err)
		}
		<-running.Done()
	}

	s.setStopRun(stop)
	defer s.setStopRun(nil)
	s.setState(stateStarting, nil)
	defer s.watchStop(running, g)()

	setup := g.newStage(g.deadline.servers, names.Setup)
	defer setup.stop()
	defer g.writes.wait(r.stopping)
	result := make(chan error, 1)
	call := setup.launch(setup.ctx, spec{s.name + "/" + names.Setup, names.RoleGroup, readyWhenDone(func(ctx context.Context) error {
		// On a goroutine of its own, even runtime.Goexit fails only the setup.
		var calling sync.WaitGroup
		calling.Go(func() { s.callSetup(ctx, g, result) })
		calling.Wait()
		return nil
	})})
	if !setup.await([]*goroutine{call}) {
		return nil
	}
	if err := <-result; err != nil {
		stop(err)
		return err
	}
	g.order()
	return err
}

// setStopRun also covers a report that came after awaitCondition had returned.
func (s *supervisor) setStopRun(stop context.CancelCauseFunc) {
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	if s.stopRun = stop; stop != nil && s.unmet != nil {
		stop(s.unmet)
	}
}

// callSetup sends exactly one result, however the setup function ends.
func (s *supervisor) callSetup(ctx context.Context, g *Group, result chan<- error) {
	r, err := s.runner, errGoexit
	defer func() {
		if value := recover(); value != nil {
			failure, stack := fmt.Errorf("%w: %v", errPanic, value), string(debug.Stack())
			r.log(func(l klog.Logger) { l.Error(failure, "A group's setup panicked", "group", s.name, "stack", stack) })
			err = failure
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		g.sealed = true
		if err = errors.Join(append(g.mistakes, err)...); err != nil {
			err = fmt.Errorf("its setup failed: %w", err)
		}
		result <- err
	}()
	defer Track(ctx, names.Setup)()
	err = s.setup(ctx, g)
}

// watchStop enforces the time that a run has to stop, from when running ends until
// the returned function is called.
func (s *supervisor) watchStop(running context.Context, g *Group) (end func()) {
	r, ended, done := s.runner, make(chan struct{}), make(chan struct{})
	detach := context.AfterFunc(running, func() {
		defer close(done)
		g.deadline.limitTo(r.opts.ShutdownTimeout)
		reason := context.Cause(running)
		if r.isStopping() {
			reason = context.Cause(r.stopping)
		} else if errors.Is(reason, errStopped) {
			reason = errRemoved
		}
		s.setState(stateStopping, reason)
		select {
		case <-ended:
		case <-g.deadline.final.Done():
			s.failSlowStop()
		}
	})
	return func() {
		if close(ended); !detach() {
			<-done
		}
	}
}

func (s *supervisor) failSlowStop() {
	outstanding := s.runner.goroutineNames(func(g *goroutine) bool { return g.stage.group.supervisor == s })
	s.runner.failSlowStop(fmt.Sprintf("group %q", s.name), outstanding)
}

// failSlowStop begins a shutdown because a stop that the process was meant to outlive
// has timed out. A shutdown that has already begun names what is stuck by itself.
func (r *Runner) failSlowStop(what string, outstanding []string) {
	if r.isStopping() {
		return
	}
	if len(outstanding) == 0 {
		outstanding = []string{"the answers to its writes"}
	}
	r.fail(fmt.Errorf("%s did not stop within %v: still waiting for %s", what, r.opts.ShutdownTimeout, strings.Join(truncateNames(outstanding), ", ")))
	r.deadline.limitTo(workTimeoutShutdown)
}
