package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

func TestLoss(t *testing.T) {
	const stuck = "lease lost\nshutdown timed out waiting for x"
	for name, c := range map[string]struct {
		opts      lifecycle.Options
		arrange   func(*world)
		stopFirst bool
		err, want string
	}{
		"ends both contexts at once": {
			arrange: func(w *world) { w.Lead("x", w.finisher("x")) },
			err:     "lease lost", want: "10s: lost, x cancelled, x cut off, close, returned",
		},
		"comes before the errors that it causes": {
			arrange: func(w *world) { w.Lead("x", func(ctx context.Context) error { <-ctx.Done(); return errBoom }) },
			err:     "lease lost\nx: boom", want: "10s: lost, close, returned",
		},
		"aborts the catch-up": {
			arrange: func(w *world) { w.Cache("x", cache{serving(idle), w.job("catch-up", time.Minute)}) },
			err:     "lease lost", want: "10s: lost, catch-up aborted, close, returned",
		},
		"gives a stuck loop only the grace": {
			arrange: func(w *world) { w.Lead("x", w.hang) },
			err:     stuck, want: "10s: lost\n15s: close, returned",
		},
		"gives a stuck server only the grace": {
			arrange: func(w *world) { w.Serve("x", serving(w.hang)) },
			err:     stuck, want: "10s: lost, close\n15s: returned",
		},
		"cuts the linger short": {
			opts: lifecycle.Options{Linger: time.Minute}, arrange: func(*world) {},
			err: "lease lost", want: "10s: lost, close\n14.75s: returned",
		},
		"cuts a drain short, even with rejoin": {
			opts: lifecycle.Options{Rejoin: true}, stopFirst: true,
			arrange: func(w *world) { w.Lead("x", w.finisher("x")) },
			err:     "lease lost", want: "10s: lost, x cut off, close, returned",
		},
		"does not extend the timeout": {
			opts: lifecycle.Options{ShutdownTimeout: 12 * time.Second}, stopFirst: true,
			arrange: func(w *world) { w.Lead("x", w.hang) },
			err:     stuck, want: "10s: lost\n12s: close, returned",
		},
		"during the release is reported once": {
			stopFirst: true,
			arrange:   func(w *world) { w.onRelease = w.job("drain", time.Minute) },
			err:       "lease lost", want: "10s: lost\n15s: drain aborted, close, returned",
		},
		"does not rejoin beside a stuck loop": {
			opts:    lifecycle.Options{Rejoin: true},
			arrange: func(w *world) { w.Lead("x", w.hang) },
			err:     stuck, want: "10s: lost\n15s: close, returned",
		},
		"does not rejoin after a panic": {
			opts: lifecycle.Options{Rejoin: true},
			arrange: func(w *world) {
				w.Lead("x", func(ctx context.Context) error { <-ctx.Done(); time.Sleep(time.Second); panic("boom") })
			},
			err: "x: panic: boom", want: "10s: lost\n11s: close, returned",
		},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, c.opts, func(_ *testing.T, w *world) {
				c.arrange(w)
				w.run()
				if c.stopFirst {
					w.stop()
				}
				w.pass(10 * time.Second)
				w.forget()
				w.lose()
				w.ends(c.err)
				w.expect(c.want)
			})
		})
	}
}

func TestRejoinRunsEachTermAfreshOnWarmCaches(t *testing.T) {
	bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
		w.Cache("cache", cache{w.server("cache", 0, 0), w.job("catch-up", 0)})
		w.Init("init", w.job("init", 0))
		w.Lead("loop", func(ctx context.Context) error {
			identity, _ := lifecycle.Leading(ctx)
			w.note("loop up as %s", identity)
			<-ctx.Done()
			if _, err := lifecycle.Leading(ctx); err == nil {
				return lifecycle.Finishing(ctx).Err()
			}
			<-lifecycle.Finishing(ctx).Done()
			time.Sleep(4 * time.Second)
			w.note("loop down")
			return errors.New("write refused")
		})
		w.run()
		w.pass(10 * time.Second)
		w.lose()
		w.pass(time.Second)
		if s := w.Status(); s.Phase != "standby" || s.Unready != nil {
			t.Errorf("after the loss the phase is %s and unready is %v, want a ready standby", s.Phase, s.Unready)
		}
		w.pass(10 * time.Minute)
		w.stop()
		w.ends()
		w.expect(`
			0s: cache up, won, catch-up done, open, init done, loop up as term-1
			10s: lost
			14s: loop down, won, catch-up done, open, init done, loop up as term-2
			10m11s: stop, release, close, cache down, returned`)
		wantList(t, w.logged("Phase changed", "phase"),
			"starting", "standby", "catching-up", "leading", "standby", "catching-up", "leading", "stopping", "stopped")
		w.expectNoErrorLogged()
	})
}

func TestStopWhileUnwindingForARejoin(t *testing.T) {
	bubble(t, lifecycle.Options{Rejoin: true}, func(_ *testing.T, w *world) {
		w.Lead("loop", w.loop("loop", 2*time.Second))
		w.run()
		w.lose()
		w.pass(time.Second)
		w.stop()
		w.ends()
		w.expect(`
			0s: won, open, loop up, lost, loop cancelled
			1s: stop
			2s: loop down, close, returned`)
	})
}

func TestLoopThatLearnsOfTheLossFirstStillRejoins(t *testing.T) {
	bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
		w.Lead("loop", func(ctx context.Context) error {
			if err := sleep(ctx, time.Second); err != nil {
				return err
			}
			w.lose()
			<-lifecycle.Go(ctx, "late", w.loop("late", 0))
			return errors.New("write refused")
		})
		w.run()
		w.pass(1500 * time.Millisecond)
		w.stop()
		w.ends()
		w.expect(`
			0s: won, open
			1s: lost, won, open
			1.5s: stop, release, close, returned`)
		wantList(t, w.logged("Goroutine collected", "err"), "write refused", "")
	})
}

func TestGoroutinesStayFlatOverAThousandTerms(t *testing.T) {
	bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
		w.Cache("cache", cache{run: serving(idle)})
		w.Init("init", func(ctx context.Context) error {
			for i := range 3 {
				lifecycle.Go(context.WithoutCancel(ctx), fmt.Sprint(i), idle)
			}
			return nil
		})
		w.run()
		before := runtime.NumGoroutine()
		for range 1000 {
			w.lose()
			w.pass(time.Second)
		}
		// The count includes the runtime's and the test runner's own.
		if after := runtime.NumGoroutine(); after > before+5 {
			t.Errorf("%d goroutines grew to %d", before, after)
		}
		if terms, named := len(w.terms), len(w.Status().Goroutines); terms != 1001 || named != 4 {
			t.Errorf("got %d terms and %d named goroutines, want 1001 and 4", terms, named)
		}
		w.stop()
		w.ends()
	})
}
