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
	errFinished = errors.New("task finished")
	errUnasked  = errors.New("returned before it was asked to stop: if it is meant to finish, wrap it in lifecycle.Task")
	errGoexit   = errors.New("called runtime.Goexit")
	errPanic    = errors.New("panic")
)

type goroutine struct {
	spec
	stage   *stage
	started time.Time
	ready   chan struct{}
	done    chan struct{}

	isParent atomic.Bool

	// Guarded by runner.mu.
	isReady bool
	problem error // the last reason given for not being ready
}

func newGoroutine(s *stage, spec spec) *goroutine {
	return &goroutine{spec: spec, stage: s, started: time.Now(), ready: make(chan struct{}), done: make(chan struct{})}
}

func (g *goroutine) run(given context.Context) {
	ctx := given
	if given.Done() != g.stage.ctx.Done() {
		// The parent passed a context of its own making, which need not end
		// with the stage.
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(given)
		detach := context.AfterFunc(g.stage.ctx, cancel)
		defer func() {
			if !g.isParent.Load() { // children live on under this context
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
		g.collect(g.judge(given, err))
	}()
	err = g.body(ctx, g.report)
}

// judge turns what the body returned into a failure, or nil.
func (g *goroutine) judge(given context.Context, err error) error {
	asked := given.Err() != nil || g.stage.mayStop()
	switch {
	case err == nil && !asked:
		return errUnasked
	case err == nil || !isFailure(err, asked):
		return nil
	}
	return err
}

// isFailure looks at each part of a joined error, so that neither a finished
// task nor a cancellation hides a real failure beside it.
func isFailure(err error, asked bool) bool {
	failed := func(part error) bool { return isFailure(part, asked) }
	if joined, ok := errors.AsType[joinedError](err); ok {
		return slices.ContainsFunc(joined.Unwrap(), failed)
	}
	if aggregate, ok := errors.AsType[utilerrors.Aggregate](err); ok {
		return slices.ContainsFunc(aggregate.Errors(), failed)
	}
	if errors.Is(err, context.Canceled) {
		return !asked
	}
	return !errors.Is(err, errFinished)
}

type joinedError interface {
	error
	Unwrap() []error
}

func (g *goroutine) collect(err error) {
	s, r := g.stage, g.stage.runner
	logger := r.logger().WithValues("name", g.name, "role", g.role, "took", g.took())
	switch {
	case err == nil:
		logger.Info("Goroutine collected")
	case r.opts.Rejoin && s.term != nil && isLost(s.term) && !errors.Is(err, errPanic):
		// The loss explains the error, and the next term starts the loop afresh.
		logger.Info("Goroutine collected", "err", err)
	default:
		r.fail(fmt.Errorf("%s: %w", g.name, err))
		logger.Error(err, "Goroutine collected")
	}
	s.remove(g)
	g.report(nil)
	close(g.done)
}

// took is how long the goroutine needed to stop, or, if it was never asked to,
// how long it ran.
func (g *goroutine) took() time.Duration {
	g.stage.runner.mu.Lock()
	defer g.stage.runner.mu.Unlock()
	since := g.started
	if g.stage.cancelledAt.After(since) {
		since = g.stage.cancelledAt
	}
	return time.Since(since).Round(time.Microsecond)
}

// report is one-way: a cache that has synced stays ready through an API outage,
// or every replica would leave its Service at once.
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
