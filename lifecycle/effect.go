package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	utilruntime "k8s.io/apimachinery/pkg/util/runtime"

	"github.com/stepdown/stepdown/internal/scope"
)

// ErrNotLeading is wrapped by the error of a call that only the leader may make.
var ErrNotLeading = errors.New("not leading")

// Do runs a side effect outside Kubernetes, such as a call to a cloud API, so that no
// other replica acts at the same time. It calls run only if this process is the leader,
// and otherwise returns an error that wraps [ErrNotLeading]. The lease is held until run
// has returned.
//
// run's context has the values and the deadline of ctx, and the caller can cancel it. A
// shutdown does not, until [Finishing] would end. Losing the lease cancels it at once. If
// ctx has already ended, Do returns its error.
//
// run has been cut off if its context ends first, if it panics, or if it fails with a
// timeout or a broken connection. The other side may then still be working, so for one
// lease duration this process would let the lease expire rather than release it. Do returns
// a panic as an error.
//
// Do works from any goroutine and with any context, also within another Do. In a unit test
// that has no Runner, it just calls run.
func Do(ctx context.Context, run func(context.Context) error) (err error) {
	if run == nil {
		return errors.New("lifecycle.Do: there is nothing to run: pass a function that is not nil")
	}
	e, err := beginEffect(ctx, nil, "Do")
	if err != nil {
		return err
	}
	defer e.cancel(nil)
	cutOff := true
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("%w: %v", errPanic, value)
			for _, report := range utilruntime.PanicHandlers { // the default one logs the stack
				report(ctx, value)
			}
		}
		e.end(cutOff)
	}()
	err = run(e.ctx)
	cutOff = e.wasCutOff(err)
	return e.explain(err)
}

// Leading returns a nil error if this process may act as the leader at this moment, and
// otherwise one that wraps [ErrNotLeading]. It takes any context, even one that has ended.
// Nothing waits for what the caller does next, so use [Do] for a side effect.
//
// identity is that of the term. It is empty if leader election is off.
func Leading(ctx context.Context) (identity string, err error) {
	s, err := writersFor(ctx, nil)
	if s == nil {
		return "", err
	}
	return s.term.Identity(), s.mayAct()
}

// mayAct returns nil if the term of a stage of write loops is open.
func (s *stage) mayAct() error {
	switch err := s.term.Err(); {
	case err != nil:
		return fmt.Errorf("%w: %w", ErrNotLeading, err)
	case isClosed(s.collected):
		return fmt.Errorf("%w: the write loops have stopped", ErrNotLeading)
	case s.runner.deadline.final.Err() != nil:
		return fmt.Errorf("%w: the shutdown has timed out", ErrNotLeading)
	case !s.open.Load():
		return fmt.Errorf("%w yet: the caches are catching up", ErrNotLeading)
	}
	return nil
}

// An effect is one call of Do, one command, or one request through GuardHTTP.
type effect struct {
	// ctx is the effect's own, and cancel frees it.
	ctx    context.Context
	cancel context.CancelCauseFunc

	// writers is nil if there is no election to protect the effect.
	writers *stage
	// end must be called once, when the effect has ended or has been cut off.
	end   func(cutOff bool)
	ended atomic.Bool
}

// beginEffect admits an effect, and enters it in the term's account. r is nil unless the
// caller knows its Runner.
func beginEffect(caller context.Context, r *Runner, name string) (*effect, error) {
	if err := caller.Err(); err != nil {
		return nil, err
	}
	deadline, hasDeadline := caller.Deadline()
	if hasDeadline && time.Until(deadline) <= 0 { // the caller's timer is about to fire
		return nil, context.DeadlineExceeded
	}
	s, err := writersFor(caller, r)
	if err != nil {
		return nil, err
	}
	e := &effect{writers: s, end: func(bool) {}}
	if s == nil {
		e.ctx, e.cancel = context.WithCancelCause(caller)
		return e, nil
	}

	if g, ok := goroutineFrom(caller); ok {
		name += " in " + g.name
	}
	if err := s.admit(caller, e, name); err != nil {
		return nil, err
	}
	settle, err := s.account.begin(name)
	if err != nil {
		s.dismiss(e)
		return nil, fmt.Errorf("%w: %w", ErrNotLeading, err)
	}
	settleInGroup := scope.GroupOf(caller).BeginWrite()

	// The effect's context ends for the caller's own reasons, and when the term has no
	// more time for it. It does not end because the caller was asked to stop.
	ctx, cancel := context.WithCancelCause(context.WithValue(context.WithoutCancel(caller), scope.EffectKey{}, e))
	freeTimer := context.CancelFunc(func() {})
	if hasDeadline {
		ctx, freeTimer = context.WithDeadline(ctx, deadline)
	}
	ignoreCaller := context.AfterFunc(caller, func() {
		if errors.Is(caller.Err(), context.Canceled) && !scope.CancelledByShutdown(caller, runnerScope{s.runner}) {
			cancel(context.Cause(caller))
		}
	})
	ignoreTerm := context.AfterFunc(s.finishing, func() { cancel(cmp.Or(s.term.Err(), errOutOfTime)) })

	e.ctx = ctx
	e.cancel = func(cause error) { ignoreCaller(); cancel(cause); freeTimer() }
	e.end = func(cutOff bool) {
		if !e.ended.Swap(true) {
			ignoreTerm()
			settle(cutOff)
			settleInGroup()
			s.dismiss(e)
		}
	}
	return e, nil
}

// admit makes the stage wait for e, as it does for its goroutines.
func (s *stage) admit(caller context.Context, e *effect, name string) error {
	if err := s.mayAct(); err != nil {
		return err
	}
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	// Once the write loops have returned, only an effect that is under way may begin
	// another. Otherwise a busy background loop could put off the release for ever.
	outer, _ := caller.Value(scope.EffectKey{}).(*effect)
	if _, nested := s.effects[outer]; s.ctx.Err() != nil && s.live == 0 && !nested || s.finishing.Err() != nil {
		return fmt.Errorf("%w: this process is stepping down", ErrNotLeading)
	}
	s.effects[e] = name
	return nil
}

func (s *stage) dismiss(e *effect) {
	s.runner.mu.Lock()
	defer s.runner.mu.Unlock()
	delete(s.effects, e)
	s.closeIfCollected()
}

// wasCutOff reports whether an effect that has failed with err, or succeeded, may still be
// going on at the other end.
func (e *effect) wasCutOff(err error) bool {
	return scope.BrokeOff(err) || e.ctx.Err() != nil && !scope.NeverSent(err)
}

// explain adds the reason to an error that says only that the effect was cancelled.
func (e *effect) explain(err error) error {
	if cause := context.Cause(e.ctx); errors.Is(err, context.Canceled) && cause != nil && !errors.Is(err, cause) {
		return fmt.Errorf("%w: %s", err, cause.Error())
	}
	return err
}
