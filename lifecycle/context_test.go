package lifecycle_test

import (
	"context"
	"fmt"
	"runtime/pprof"
	"testing"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

func TestChildrenOutliveTheirParentsAndHoldTheLease(t *testing.T) {
	for name, derive := range map[string]func(context.Context) context.Context{
		"as given":       func(ctx context.Context) context.Context { return ctx },
		"without cancel": context.WithoutCancel,
		"finishing":      lifecycle.Finishing,
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
				w.Init("init", func(ctx context.Context) error {
					<-lifecycle.Go(derive(ctx), "child", lifecycle.Task(func(ctx context.Context) error {
						lifecycle.Go(ctx, "grandchild", w.loop("grandchild", time.Second))
						return nil
					}))
					return nil
				})
				w.run()
				w.pass(10 * time.Second)
				w.stop()
				w.ends()
				w.expect(`
					0s: won, open, grandchild up
					10s: stop, grandchild cancelled
					11s: grandchild down, release, close, returned`)
				wantList(t, w.logged("Goroutine collected", "name", "role"),
					"init/child write-loop", "init leader-init", "init/child/grandchild write-loop")
			})
		})
	}
}

func TestNameIsTheLabelAndTheLoggerAndValuesArrive(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		type key struct{}
		w.ctx = context.WithValue(w.ctx, key{}, "the caller's")
		w.Background("parent", func(ctx context.Context) error {
			lifecycle.Go(ctx, "child", func(ctx context.Context) error {
				<-ctx.Done()
				ctx = lifecycle.Finishing(ctx)
				label, _ := pprof.Label(ctx, "goroutine")
				klog.FromContext(ctx).Info("Hello", "label", label, "value", ctx.Value(key{}), "ended", context.Cause(ctx))
				return nil
			})
			return idle(ctx)
		})
		w.run()
		w.cancel(nil)
		w.ends()
		wantList(t, w.logged("Hello", "logger", "label", "value", "ended"), "parent/child parent/child the caller's <nil>")
	})
}

func TestParentMayStopAChildAndReuseItsName(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		w.Lead("parent", lifecycle.Task(func(ctx context.Context) error {
			for range 2 {
				ctx, cancel := context.WithCancel(ctx)
				done := lifecycle.Go(ctx, "child", w.loop("child", 0))
				time.Sleep(time.Second)
				cancel()
				<-done
			}
			return nil
		}))
		w.run()
		w.pass(3 * time.Second)
		w.stop()
		w.ends()
		w.expect(`
			0s: won, open, child up
			1s: child down, child up
			2s: child down
			3s: stop, release, close, returned`)
	})
}

func TestChildStartsOnlyUntilItsStageStops(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		w.Lead("loop", func(ctx context.Context) error {
			w.stop()
			<-lifecycle.Go(ctx, "child", w.job("loop's child", 0))
			time.Sleep(2 * time.Second)
			return nil
		})
		w.Background("background", func(ctx context.Context) error {
			time.Sleep(time.Second)
			<-lifecycle.Go(ctx, "child", lifecycle.Task(w.job("child during the drain", 0)))
			<-ctx.Done()
			<-lifecycle.Go(ctx, "child", w.loop("late child", 0))
			return nil
		})
		w.run()
		w.ends()
		w.expect(`
			0s: won, open, stop
			1s: child during the drain done
			2s: release, close, returned`)
	})
}

func TestMistakesWithChildren(t *testing.T) {
	for want, mistake := range map[string]func(context.Context){
		"the name is empty":                 func(ctx context.Context) { lifecycle.Go(ctx, "", idle) },
		"there is nothing to run":           func(ctx context.Context) { lifecycle.Go(ctx, "a", nil) },
		"pass a context that a Runner gave": func(context.Context) { lifecycle.Go(context.Background(), "a", idle) },
		"x/a: " + unasked:                   func(ctx context.Context) { lifecycle.Go(ctx, "a", func(context.Context) error { return nil }) },
	} {
		bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
			w.Lead("x", func(ctx context.Context) error { mistake(ctx); return idle(ctx) })
			w.run()
			wantContains(t, fmt.Sprint(w.wait()), want)
			w.expect("0s: won, open, release, close, returned")
		})
	}
}

func TestLeading(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		ask := func(ctx context.Context) error {
			identity, err := lifecycle.Leading(ctx)
			w.note("%q %v", identity, err)
			return nil
		}
		kept := make(chan context.Context, 1)
		w.onRelease = func(context.Context) error { time.Sleep(time.Second); return ask(<-kept) }
		w.Background("background", lifecycle.Task(ask))
		w.Cache("cache", cache{serving(idle), func(ctx context.Context) error { time.Sleep(time.Second); return ask(ctx) }})
		w.Lead("loop", func(ctx context.Context) error { <-ctx.Done(); kept <- ctx; return ask(ctx) })
		w.onCampaign = func(ctx context.Context) error { return sleep(ctx, time.Second) }
		w.run()
		w.pass(3 * time.Second)
		w.stop()
		w.ends()
		w.expect(`
			0s: "" not leading: this replica does not hold the lease
			1s: won
			2s: "term-1" not leading yet: the caches are catching up, open
			3s: stop, "term-1" <nil>, release
			4s: "term-1" not leading: the write loops have stopped, close, returned`)
	})
}

func TestLoopLeftBehindWithoutAnElectionMayNotAct(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Runner = lifecycle.New(lifecycle.Options{})
		kept := make(chan context.Context, 1)
		w.Lead("loop", func(ctx context.Context) error { kept <- ctx; return w.hang(ctx) })
		w.run()
		ctx := <-kept
		_, err := lifecycle.Leading(ctx)
		wantError(t, err, "")
		w.stop()
		w.ends("shutdown timed out waiting for loop")
		_, err = lifecycle.Leading(ctx)
		wantError(t, err, "not leading: the shutdown has timed out")
	})
}

func TestFinishingLeavesAForeignContextAlone(t *testing.T) {
	if ctx := t.Context(); lifecycle.Finishing(ctx) != ctx {
		t.Error("got another context")
	}
}

func TestChildrenOfOneNameBothRun(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Lead("x", func(ctx context.Context) error {
			lifecycle.Go(ctx, "item", lifecycle.Task(w.job("first", time.Second)))
			lifecycle.Go(ctx, "item", lifecycle.Task(w.job("second", 2*time.Second)))
			return idle(ctx)
		})
		w.run()
		w.pass(3 * time.Second)
		w.stop()
		w.ends()
		w.expect(`
			0s: won, open
			1s: first done
			2s: second done
			3s: stop, release, close, returned`)
		wantList(t, w.logged("Goroutine collected", "name"), "x/item", "x/item#2", "x")
	})
}
