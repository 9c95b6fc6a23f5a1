package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/internal/sleep"
)

// The life of a group.
//
// A group is a small process inside the process. Each has a supervisor: one named goroutine
// that lasts from Runner.Group until StopGroup or the shutdown, and does this:
//
//	supervise            whenever the condition holds,
//	  runOnce              make a new Group, and let the setup function fill it;
//	    order                start its caches and background loops, as the process does;
//	      shareTerms           in each term of the process,
//	        lead                 catch up, and run leader init and the write loops.
//
// order and lead are the process's own functions, in order.go. A run ends when its context
// does: the condition fails, the server refuses one of its caches, the group is removed, or the
// process stops. Then the calls above return from the inside out, which stops the stages in
// reverse. So two runs of a group never overlap, and the next one also waits for the writes of
// the last. A group whose write loops can start only once, as under controller-runtime, also
// ends its run with each term.
//
// A group has no lease of its own. While it takes part in a term, it counts as one more
// goroutine in the stage of the process's write loops. So everything that waits for that
// stage waits for the group too, with no rule of its own: the release, the shutdown timeout,
// and the decision whether the process may rejoin.

var (
	errNoReport = errors.New("its condition has not reported yet")
	errFlapping = errors.New("its condition keeps changing, so its next start is delayed")
	errTermOver = errors.New("the term has ended, and the group is set up afresh for the next")
	errRemoved  = errors.New("it was stopped")
)

type supervisor struct {
	runner *Runner
	name   string
	while  Condition
	setup  func(context.Context, *Group) error

	// done is closed when the supervisor's goroutine has been collected.
	done chan struct{}

	// ready lets the process go on to the election. Only the supervisor's goroutine
	// uses it.
	ready func()

	// Guarded by runner.mu.
	removed  bool                    // true once StopGroup has been called
	cancel   context.CancelFunc      // ends the supervisor; nil until it runs
	unmet    error                   // the condition's last report
	onReport context.CancelCauseFunc // ends the present run, or the wait for the next
	onIdle   func()                  // frees what is kept between runs; if not nil, each term gets a run of its own
	required bool                    // true while readiness waits for the group
	unready  error                   // the failure that keeps a required group from starting
	state    groupState
	reason   error
}

func newSupervisor(r *Runner, name string, while Condition, setup func(context.Context, *Group) error) *supervisor {
	s := &supervisor{runner: r, name: name, while: while, setup: setup, done: make(chan struct{}), onReport: func(error) {}, state: stateStarting}
	if while != nil {
		s.unmet, s.state, s.reason = errNoReport, stateWaiting, errNoReport
	}
	return s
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

func (s *supervisor) launch(groups *stage) *goroutine {
	return groups.launch(groups.ctx, spec{s.name, names.RoleGroup, s.supervise})
}

// remove begins the group's last stop. runner.mu must be held.
func (s *supervisor) remove() {
	if s.removed = true; s.cancel != nil {
		s.cancel()
	}
}

// supervise runs the group whenever its condition holds.
func (s *supervisor) supervise(ctx context.Context, report func(error)) error {
	r := s.runner
	ctx, cancel := withStop(ctx)
	defer cancel()

	s.ready = func() { report(nil) }
	r.mu.Lock()
	required := s.required
	if s.cancel = cancel; s.removed { // StopGroup came before this goroutine began
		cancel()
	}
	r.mu.Unlock()
	if !required {
		s.ready()
	}
	if s.while != nil {
		defer s.startCondition(ctx)()
	}

	var (
		backoff   retry.Backoff
		notBefore time.Time
		result    error // of the last run
	)
	for ctx.Err() == nil && !r.isStopping() {
		// What we do next rests on the condition's last report. The next one ends it.
		current, end := context.WithCancelCause(ctx)
		r.mu.Lock()
		unmet := s.unmet
		s.onReport = end
		r.mu.Unlock()

		switch wait := time.Until(notBefore); {
		case unmet != nil:
			s.becomeIdle()
			s.setState(stateWaiting, unmet)
			<-current.Done()
		case wait > 0:
			// The last run began a moment ago: its setup failed, or the condition is flapping.
			if result == nil {
				s.setState(stateWaiting, errFlapping)
			}
			sleep.For(ctx, wait)
		default:
			if -wait > retry.LongestPause {
				backoff = retry.Backoff{} // the group has been steady
			}
			notBefore = time.Now().Add(backoff.Next())
			switch result = s.runOnce(current, end); {
			case errors.Is(result, errTermOver):
				notBefore = time.Time{} // the next term may begin at any moment
			case result != nil:
				// The group keeps what it has, such as warm informers, for the next attempt.
				s.setState(stateFailed, result)
			default:
				s.becomeIdle()
			}
		}
		end(nil)
	}
	s.becomeIdle()
	s.setState(stateStopped, nil)
	return errTaskDone
}

// startCondition runs the condition in a stage of its own, which outlasts the group's
// runs. The returned function stops that stage.
func (s *supervisor) startCondition(ctx context.Context) (stop func()) {
	r := s.runner
	report := func(unmet error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		if unmet != nil || s.unmet != nil { // otherwise it still holds, and a run goes on
			s.unmet = unmet
			s.onReport(unmet)
		}
	}
	condition := s.newGroup(ctx, r.deadline).newStage(r.deadline.background, names.Condition)
	condition.launch(condition.ctx, spec{s.name + "/" + names.Condition, names.RoleGroup, readyImmediately(func(ctx context.Context) error {
		return s.while(ctx, report)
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

// runOnce sets up a new Group, and runs it until running ends, which it may bring about by
// calling stop. It returns the failure of the setup, errTermOver, or nil.
func (s *supervisor) runOnce(running context.Context, stop context.CancelCauseFunc) (err error) {
	r := s.runner
	// A shutdown stops the write loops at once, but the group's caches and background
	// loops run on until running ends, after the release.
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

	s.setState(stateStarting, nil)
	defer s.watchStop(running, g)()
	defer g.cleanUp()

	// The setup's context is the last to end, when the group's writes have been answered.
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

// shareTerms leads in each term of the process, until the group begins to stop. It
// returns true if it has ended sooner, because the group must be set up again.
func (g *Group) shareTerms() (setUpAgain bool) {
	r := g.runner
	for !g.isStopping() {
		// The stage is cancelled under the same mutex, so a group cannot slip into a term
		// whose write loops have all returned.
		r.mu.Lock()
		process, nextTerm := r.writers.Load(), r.termBegins
		joined := process != nil && process.ctx.Err() == nil
		if joined {
			process.live++
		}
		r.mu.Unlock()
		if !joined {
			g.supervisor.setState(stateStandby, nil)
			select {
			case <-nextTerm:
			case <-g.stopping.Done():
			}
			continue
		}

		used := g.leadWithin(process)

		r.mu.Lock()
		process.countDown()
		singleUse := g.supervisor.onIdle != nil
		r.mu.Unlock()
		if used && singleUse && !g.isStopping() {
			return true
		}
	}
	return false
}

// leadWithin runs the group's part of one term, and reports whether it got past the
// catch-up and the leader init of the process.
func (g *Group) leadWithin(process *stage) (used bool) {
	writers := g.newWriters(share{process.term, process, g.writes}, process.account)
	writers.parent = process
	defer context.AfterFunc(process.ctx, writers.cancel)()
	defer context.AfterFunc(process.finishing, writers.cancelFinishing)()
	if g.lead(writers) {
		g.release(writers)
	}
	return writers.open.Load()
}

// A share is a group's part in the term of the process. The guard and the lease
// belong to the process, so a share opens and frees neither.
type share struct {
	Term
	process *stage
	writes  *writeSet
}

func (share) Open()    {}
func (share) Abandon() {}

// Release waits for the group's writes, unless the whole term is ending, whose own
// release waits for them.
func (s share) Release(context.Context) error {
	s.writes.wait(s.process.ctx)
	return nil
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

// setState changes the group's state, and logs it if the state or the reason is new.
func (s *supervisor) setState(state groupState, reason error) {
	r := s.runner
	r.mu.Lock()
	// A run's own goroutine can be a step behind the one that reports its stop.
	overtaken := s.state == stateStopping && (state == stateStandby || state == stateCatchingUp || state == stateLeading)
	previousState, previousReason := s.state, s.reason
	if !overtaken {
		s.state, s.reason = state, reason
	}
	synced := state == stateStandby || state == stateCatchingUp
	switch {
	case synced:
		s.required, s.unready = false, nil
	case state == stateFailed && s.required:
		s.unready = reason
	}
	r.mu.Unlock()

	if synced || state == stateFailed {
		s.ready()
	}
	if overtaken || state == previousState && fmt.Sprint(reason) == fmt.Sprint(previousReason) {
		return
	}
	const message = "Group state changed"
	fields := []any{"group", s.name, "state", string(state)}
	switch {
	case state == stateFailed:
		r.log(func(l klog.Logger) { l.Error(reason, message, fields...) })
	case reason != nil:
		r.log(func(l klog.Logger) { l.Info(message, append(fields, "reason", reason.Error())...) })
	case state != stateCatchingUp: // which is brief, and is on the path of a handover
		r.log(func(l klog.Logger) { l.Info(message, fields...) })
	}
}
