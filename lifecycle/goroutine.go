package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"runtime/pprof"
	"slices"
	"sync/atomic"
	"time"

	utilerrors "k8s.io/apimachinery/pkg/util/errors"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/klog/v2"
)

// nameLabel is the pprof label that holds a goroutine's name.
const nameLabel = "goroutine"

var (
	errTaskDone    = errors.New("task finished")
	errEarlyReturn = errors.New("returned before it was asked to stop: if it is meant to finish, wrap it in lifecycle.Task")
	errGoexit      = errors.New("called runtime.Goexit")
	errPanic       = errors.New("panic")
)

// A goroutine is one run of a spec.
type goroutine struct {
	spec
	stage   *stage
	started time.Time
	ready   chan struct{} // closed when the next stage need not wait for it
	done    chan struct{} // closed when it has been collected

	hasChildren atomic.Bool

	// Guarded by runner.mu.
	isReady bool
	problem error // the last reason that it reported for not being ready
	early   earlyStop
}

func newGoroutine(s *stage, spec spec) *goroutine {
	return &goroutine{spec: spec, stage: s, started: time.Now(), ready: make(chan struct{}), done: make(chan struct{})}
}

// run calls the goroutine's body, and collects the goroutine however the body
// ends: by returning, by panicking, or through runtime.Goexit.
func (g *goroutine) run(parent context.Context) {
	ctx := parent
	if parent.Done() != g.stage.ctx.Done() {
		// The caller of Go passed a context that it derived itself, perhaps with
		// context.WithoutCancel. Make sure that it still ends with the stage.
		var cancel context.CancelFunc
		ctx, cancel = withStop(parent)
		detach := context.AfterFunc(g.stage.ctx, cancel)
		defer func() {
			if !g.hasChildren.Load() { // its children still use this context
				detach()
				cancel()
			}
		}()
	}
	ctx = context.WithValue(ctx, goroutineKey{}, g)
	ctx = klog.NewContext(ctx, g.stage.runner.logger().WithName(g.name))
	ctx = pprof.WithLabels(ctx, pprof.Labels(nameLabel, g.name))
	pprof.SetGoroutineLabels(ctx)

	err := errGoexit
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("%w: %v", errPanic, value)
			klog.FromContext(ctx).Error(err, "Goroutine panicked", "name", g.name, "stack", string(debug.Stack()))
			for _, handle := range utilruntime.PanicHandlers {
				handle(ctx, value)
			}
		}
		g.collect(g.failure(parent, err))
	}()
	err = g.body(ctx, g.report)
}

// failure returns the error to record for a body that returned err, or nil if the
// body ended normally.
func (g *goroutine) failure(parent context.Context, err error) error {
	stopping := parent.Err() != nil || g.stage.shouldStop()
	switch {
	case err == nil && !stopping:
		return errEarlyReturn
	case err == nil || !isFailure(err, stopping):
		return nil
	}
	return err
}

// isFailure reports whether err is anything other than a completed task or a
// cancellation that we asked for. It checks every part of a joined error, so that
// a harmless part cannot hide a real failure.
func isFailure(err error, stopping bool) bool {
	failed := func(part error) bool { return isFailure(part, stopping) }
	if joined, ok := errors.AsType[joinedError](err); ok {
		return slices.ContainsFunc(joined.Unwrap(), failed)
	}
	if aggregate, ok := errors.AsType[utilerrors.Aggregate](err); ok {
		return slices.ContainsFunc(aggregate.Errors(), failed)
	}
	if errors.Is(err, context.Canceled) {
		return !stopping
	}
	return !errors.Is(err, errTaskDone)
}

type joinedError interface {
	error
	Unwrap() []error
}

// collect records and logs how the goroutine ended, and removes it from its
// stage.
func (g *goroutine) collect(err error) {
	s, r := g.stage, g.stage.runner
	logger := r.logger().WithValues("name", g.name, "role", g.role, "took", g.stopDuration())
	switch {
	case err == nil:
		logger.Info("Goroutine collected")
	case r.opts.Rejoin && s.term != nil && isLost(s.term) && !errors.Is(err, errPanic):
		// Losing the lease probably caused the error, and the next term starts the
		// loop again, so the process need not fail.
		logger.Info("Goroutine collected", "err", err)
	default:
		r.fail(fmt.Errorf("%s: %w", g.name, err))
		logger.Error(err, "Goroutine collected")
	}
	s.remove(g)
	g.report(nil)
	close(g.done)
}

// stopDuration returns how long the goroutine took to stop after it was
// cancelled. If it was never cancelled, it returns how long the goroutine ran.
func (g *goroutine) stopDuration() time.Duration {
	g.stage.runner.mu.Lock()
	defer g.stage.runner.mu.Unlock()
	since := g.started
	if g.stage.cancelledAt.After(since) {
		since = g.stage.cancelledAt
	}
	return time.Since(since).Round(time.Microsecond)
}

// report records why the goroutine is not ready, or marks it ready if problem is
// nil. A goroutine never becomes unready again. Otherwise an API server outage
// would remove every replica from its Service at the same time.
func (g *goroutine) report(problem error) {
	g.stage.runner.mu.Lock()
	defer g.stage.runner.mu.Unlock()
	if g.isReady {
		return
	}
	g.problem = problem
	if problem == nil {
		g.isReady = true
		close(g.ready)
	}
}
