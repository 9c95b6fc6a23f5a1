package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"

	utilerrors "k8s.io/apimachinery/pkg/util/errors"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"

	"github.com/stepdown/stepdown/lifecycle"
)

const unasked = "returned before it was asked to stop: if it is meant to finish, wrap it in lifecycle.Task"

func TestHowALoopMayEnd(t *testing.T) {
	returns := func(err error) loop { return func(context.Context) error { return err } }
	onStop := func(err error) loop { return func(ctx context.Context) error { <-ctx.Done(); return err } }
	const (
		early = "0s: won, open, release, close, returned\n1s: stop"
		late  = "0s: won, open\n1s: stop, release, close, returned"
	)
	for name, c := range map[string]struct {
		run       loop
		err, want string
	}{
		"nil, unasked":        {returns(nil), "x: " + unasked, early},
		"cancelled, unasked":  {returns(context.Canceled), "x: context canceled", early},
		"error":               {returns(errBoom), "x: boom", early},
		"panic":               {func(context.Context) error { panic(context.Canceled) }, "x: panic: context canceled", early},
		"Goexit":              {func(context.Context) error { runtime.Goexit(); return nil }, "x: called runtime.Goexit", early},
		"task":                {lifecycle.Task(returns(nil)), "", late},
		"failed task":         {lifecycle.Task(returns(errBoom)), "x: boom", early},
		"nil, asked":          {onStop(nil), "", late},
		"cancelled, asked":    {onStop(fmt.Errorf("get: %w", context.Canceled)), "", late},
		"cancelled twice":     {onStop(errors.Join(context.Canceled, context.Canceled)), "", late},
		"cancelled and error": {onStop(errors.Join(context.Canceled, errBoom)), "x: context canceled\nboom", late},
		"aggregate":           {onStop(utilerrors.NewAggregate([]error{context.Canceled, errBoom})), "x: [context canceled, boom]", late},
		"deadline, asked":     {onStop(context.DeadlineExceeded), "x: context deadline exceeded", late},
		"task and error": {
			func(ctx context.Context) error { return errors.Join(lifecycle.Task(returns(nil))(ctx), errBoom) },
			"x: task finished\nboom", early,
		},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
				w.Lead("x", c.run)
				w.run()
				w.pass(time.Second)
				w.stop()
				w.ends(c.err)
				w.expect(c.want)
			})
		})
	}
}

func TestLoopMayReturnAfterItsOwnStop(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		w.Background("config", func(context.Context) error {
			time.Sleep(time.Second)
			w.Stop("the config changed")
			return nil
		})
		w.Lead("loop", w.loop("loop", time.Second))
		w.run()
		w.ends()
		w.expectNoErrorLogged()
	})
}

// lateContext has ended, by Err, before anything that waits on Done is woken.
// That holds open the moment in which a cancellation is still spreading.
type lateContext struct {
	context.Context
	truth context.Context
}

func (c lateContext) Err() error { return c.truth.Err() }

func TestInitThatSeesTheCallersContextEndFirst(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		truth, cancel := context.WithCancel(w.ctx)
		defer cancel()
		w.ctx = lateContext{w.ctx, truth}
		w.Init("init", func(context.Context) error { cancel(); return truth.Err() })
		w.Lead("loop", w.loop("loop", 0))
		w.run()
		w.ends()
		w.expect("0s: won, open, release, close, returned")
	})
}

func TestChildThatSeesItsParentsContextEndFirst(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		w.Init("init", func(ctx context.Context) error {
			truth, cancel := context.WithCancel(ctx)
			defer cancel()
			<-lifecycle.Go(lateContext{context.WithoutCancel(ctx), truth}, "child", func(context.Context) error {
				cancel()
				return nil
			})
			return nil
		})
		w.run()
		w.stop()
		w.ends()
	})
}

func TestPanicIsLoggedAndHandled(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		handlers := utilruntime.PanicHandlers
		defer func() { utilruntime.PanicHandlers = handlers }()
		utilruntime.PanicHandlers = append(slices.Clone(handlers), func(_ context.Context, value any) { w.note("handled %v", value) })

		w.Lead("other", w.loop("other", 0))
		w.Lead("x", func(context.Context) error { time.Sleep(time.Second); panic("boom") })
		w.run()
		w.ends("x: panic: boom")
		w.expect(`
			0s: won, open, other up
			1s: handled boom, other down, release, close, returned`)
		wantContains(t, fmt.Sprint(w.logged("Goroutine panicked", "name", "stack")), "[x goroutine", t.Name())
	})
}
