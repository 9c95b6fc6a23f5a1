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

	"github.com/stepdown/stepdown/internal/logqueue"
	"github.com/stepdown/stepdown/internal/names"
)

// nameLabel is the pprof label that holds a goroutine's name.
const nameLabel = names.GoroutineLabel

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

	// parent is the goroutine that called Go, or nil.
	parent *goroutine

	// users counts the goroutines that depend on this one's context: itself, and
	// each child for as long as that child's context is in use. freeContext is
	// called when the last of them has returned.
	users       atomic.Int64
	freeContext func()

	// Guarded by runner.mu.
	isReady bool
	problem error // the last reason that it reported for not being ready
	early   earlyStop
}

func newGoroutine(s *stage, spec spec) *goroutine {
	return &goroutine{spec: spec, stage: s, started: time.Now(), ready: make(chan struct{}), done: make(chan struct{})}
}

// bindToStage returns a context that ends with parent, and also with the stage.
// The caller of Go may pass one that does not, such as the result of
// context.WithoutCancel.
func (g *goroutine) bindToStage(parent context.Context) context.Context {
	g.users.Store(1)
	// A parent that has no users left has freed its context already.
	if p, ok := goroutineFrom(parent); ok && p.stage == g.stage && p.addUser() {
		g.parent = p
	}
	if parent.Done() == g.stage.ctx.Done() {
		return parent
	}
	ctx, cancel := withStop(parent)
	detach := context.AfterFunc(g.stage.ctx, cancel)
	g.freeContext = func() { detach(); cancel() }
	return ctx
}

func (g *goroutine) addUser() bool {
	for n := g.users.Load(); n > 0; n = g.users.Load() {
		if g.users.CompareAndSwap(n, n+1) {
			return true
		}
	}
	return false
}

// dropUser frees the context once nothing uses it. Otherwise the stage would keep
// the context of every short-lived goroutine until the end of the term.
func (g *goroutine) dropUser() {
	for ; g != nil && g.users.Add(-1) == 0; g = g.parent {
		if g.freeContext != nil {
			g.freeContext()
		}
	}
}

// run calls the goroutine's body, and collects the goroutine however the body
// ends: by returning, by panicking, or through runtime.Goexit.
func (g *goroutine) run(parent, ctx context.Context) {
	defer g.dropUser()
	ctx = context.WithValue(ctx, goroutineKey{}, g)
	ctx = klog.NewContext(ctx, g.stage.runner.logger().WithName(g.name))
	ctx = pprof.WithLabels(ctx, pprof.Labels(nameLabel, g.name, names.RoleLabel, string(g.role), runnerLabel, g.stage.runner.id))
	pprof.SetGoroutineLabels(ctx)

	err := errGoexit
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("%w: %v", errPanic, value)
			g.reportPanic(ctx, value, err)
		}
		g.collect(g.failure(parent, err))
	}()
	err = g.body(ctx, g.report)
}

// failure returns the error to record for a body that returned err, or nil if the
// body ended normally.
func (g *goroutine) failure(parent context.Context, err error) error {
	stopping := parent.Err() != nil || g.stage.shouldStop() || g.stage.runner.unready.Err() != nil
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

// recordFailure fails the run if err calls for that, and reports whether it did.
func (g *goroutine) recordFailure(err error) bool {
	s, r := g.stage, g.stage.runner
	if err == nil {
		return false
	}
	if r.opts.Rejoin && s.term != nil && isLost(s.term) && !errors.Is(err, errPanic) {
		// Losing the lease probably caused the error, and the next term starts the
		// loop again, so the process need not fail.
		return false
	}
	r.fail(fmt.Errorf("%s: %w", g.name, err))
	return true
}

func (g *goroutine) reportPanic(ctx context.Context, value any, err error) {
	// The default panic handler logs, so do not let it hold up the shutdown.
	defer time.AfterFunc(logqueue.BlockedAfter, func() { g.stage.runner.Stop(g.name + ": " + err.Error()) }).Stop()

	stack := string(debug.Stack())
	g.stage.runner.log(func(l klog.Logger) {
		l.WithName(g.name).Error(err, "Goroutine panicked", "name", g.name, "stack", stack)
	})
	for _, handle := range utilruntime.PanicHandlers {
		handle(ctx, value)
	}
}

// collect records and logs how the goroutine ended, and removes it from its stage.
func (g *goroutine) collect(err error) {
	const message = "Goroutine collected"
	s, r := g.stage, g.stage.runner
	fields := []any{"name", g.name, "role", g.role, "took", g.stopDuration()}
	switch {
	case g.recordFailure(err):
		r.log(func(l klog.Logger) { l.Error(err, message, fields...) })
	case err != nil:
		r.log(func(l klog.Logger) { l.Info(message, append(fields, "err", err)...) })
	case s.shouldStop():
		r.log(func(l klog.Logger) { l.Info(message, fields...) })
	default:
		r.log(func(l klog.Logger) { l.V(routineVerbosity).Info(message, fields...) })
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
