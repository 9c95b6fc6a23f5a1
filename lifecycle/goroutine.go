package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"runtime/pprof"
	"time"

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

	// Guarded by runner.mu.
	isReady bool
	problem error // the last reason given for not being ready
}

func newGoroutine(s *stage, spec spec) *goroutine {
	return &goroutine{spec: spec, stage: s, started: time.Now(), ready: make(chan struct{}), done: make(chan struct{})}
}

func (g *goroutine) run(ctx context.Context) {
	if ctx.Done() != g.stage.ctx.Done() {
		// The parent passed a context of its own making, which need not end
		// with the stage.
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(g.stage.ctx, cancel)()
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
		g.collect(g.judge(ctx, err))
	}()
	err = g.body(ctx, g.report)
}

// judge turns what the body returned into a failure, or nil.
func (g *goroutine) judge(ctx context.Context, err error) error {
	asked := ctx.Err() != nil || g.stage.askedToStop()
	switch {
	case errors.Is(err, errFinished):
		return nil
	case asked && onlyCanceled(err):
		return nil
	case err == nil:
		return errUnasked
	}
	return err
}

// onlyCanceled is errors.Is(err, context.Canceled), except that it is true of
// nil, and false of a cancellation that is joined with a real failure.
func onlyCanceled(err error) bool {
	if joined, ok := errors.AsType[joinedError](err); ok {
		for _, part := range joined.Unwrap() {
			if !onlyCanceled(part) {
				return false
			}
		}
		return true
	}
	return err == nil || errors.Is(err, context.Canceled)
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
