package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

// finisher works for as long as its second context lets it.
func (w *world) finisher(name string) loop {
	return func(ctx context.Context) error {
		<-ctx.Done()
		w.note("%s cancelled", name)
		<-lifecycle.Finishing(ctx).Done()
		w.note("%s cut off", name)
		return nil
	}
}

func serving(run loop) func(context.Context, func(error)) error {
	return func(ctx context.Context, report func(error)) error {
		report(nil)
		return run(ctx)
	}
}

func stuckNames(t *testing.T, err error) []string {
	t.Helper()
	stuck, ok := errors.AsType[*lifecycle.StuckError](err)
	if !ok {
		t.Fatalf("got %v, want a StuckError", err)
	}
	return stuck.Names
}

func TestFinishingLeavesTimeForLaterStages(t *testing.T) {
	for timeout, at := range map[time.Duration][]any{
		0:                {"1m55s", "1m57.5s", "1m58.75s"},
		10 * time.Second: {"9s", "9.5s", "9.75s"},
	} {
		bubble(t, lifecycle.Options{ShutdownTimeout: timeout}, func(_ *testing.T, w *world) {
			w.Serve("server", serving(w.finisher("server")))
			w.Background("background", w.finisher("background"))
			w.Lead("loop", w.finisher("loop"))
			w.run()
			w.stop()
			w.ends()
			w.expect(fmt.Sprintf(`
				0s: won, open, stop, loop cancelled
				%s: loop cut off, release, close, background cancelled
				%s: background cut off, server cancelled
				%s: server cut off, returned`, at...))
		})
	}
}

func TestStuckWriteLoopIsNamedAndNotReleased(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Serve("blameless", serving(w.hang))
		w.Lead("fine", idle)
		w.Lead("mirror", func(ctx context.Context) error {
			<-lifecycle.Go(ctx, "worker", w.hang)
			return nil
		})
		w.run()
		w.stop()
		w.pass(time.Minute)
		w.Stop("a second request buys no more time")
		err := w.wait()
		wantError(t, err, "shutdown timed out waiting for mirror, mirror/worker")
		w.expect(`
			0s: won, open, stop
			2m0s: abandon, close, returned`)
		wantList(t, stuckNames(t, err), "mirror", "mirror/worker")

		stacks := w.logged("Goroutine is stuck", "name", "stack")
		if len(stacks) != 2 {
			t.Fatalf("got the stacks %q, want two", stacks)
		}
		wantContains(t, stacks[0], "mirror ", t.Name())
		wantContains(t, stacks[1], "mirror/worker ", "(*world).hang")
		if strings.Contains(stacks[0], "(*world).hang") {
			t.Errorf("the parent was given another goroutine's stack:\n%s", stacks[0])
		}
	})
}

func TestTimeoutBoundsEveryStep(t *testing.T) {
	const stuck = "shutdown timed out waiting for "
	for name, c := range map[string]struct {
		arrange   func(*world)
		err, want string
	}{
		"init":       {func(w *world) { w.Init("x", w.hang) }, stuck + `x (x is on "leader init")`, "2m0s: abandon, close, returned"},
		"background": {func(w *world) { w.Background("x", w.hang) }, stuck + "x", "0s: release, close\n2m0s: returned"},
		"server":     {func(w *world) { w.Serve("x", serving(w.hang)) }, stuck + "x", "0s: release, close\n2m0s: returned"},
		"campaign":   {func(w *world) { w.onCampaign = w.hang }, stuck + "elector", "2m0s: returned"},
		"release": {
			func(w *world) { w.onRelease = w.job("drain", time.Hour) },
			"release: context canceled", "0s: release\n2m0s: drain aborted, abandon, close, returned",
		},
		"close": {
			func(w *world) { w.onClose = w.job("settling", time.Hour) },
			"closing the elector: context canceled", "0s: release, close\n1m57.5s: settling aborted, returned",
		},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
				c.arrange(w)
				w.run()
				w.forget()
				w.Stop("asked")
				w.ends(c.err)
				w.expect(c.want)
			})
		})
	}
}

func TestWinAfterTheTimeoutIsAbandoned(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		w.onCampaign = func(context.Context) error { time.Sleep(3 * time.Minute); return nil }
		w.run()
		w.stop()
		w.pass(time.Hour)
		w.expect(`
			0s: stop
			2m0s: returned
			3m0s: won, abandon`)
	})
}

func TestManyStuckNamesAreAbridgedOnlyInText(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		for i := range 60 {
			w.Lead(fmt.Sprintf("loop-%02d", i), w.hang)
		}
		w.run()
		w.stop()
		err := w.wait()
		if names, stacks := stuckNames(t, err), w.logged("Goroutine is stuck"); len(names) != 60 || len(stacks) != 50 {
			t.Errorf("got %d names and %d stacks, want 60 and 50", len(names), len(stacks))
		}
		wantContains(t, err.Error(), "loop-49, and 10 more")
	})
}

func TestSleepingCacheIsLeftWithAWarning(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Serve("server", w.server("server", 0, 0))
		w.Cache("pods", cache{run: serving(w.hang)})
		w.run()
		w.stop()
		w.ends()
		w.expect(`
			0s: server up, won, open, stop, release, close
			3s: server down, returned`)
		wantList(t, w.logged("Warning", "outstanding"), "[pods]")
		w.expectNoErrorLogged()
	})
}
