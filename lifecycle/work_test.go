package lifecycle_test

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lifecycle"
)

func slowItem(ctx context.Context, item string, d time.Duration) {
	defer lifecycle.Track(ctx, item)()
	time.Sleep(d)
}

func TestStuckWorkIsLoggedOnceWithItsOwnStack(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Lead("loop", func(ctx context.Context) error {
			go slowItem(ctx, "quick", 59*time.Second)
			go slowItem(ctx, "slow", 10*time.Minute)
			return idle(ctx)
		})
		w.run()
		w.pass(5 * time.Minute)
		if s := w.Status(); s.Phase != "leading" || len(s.StuckWork) != 1 || s.StuckWork[0].Item != "slow" {
			t.Errorf("got %+v, want a leader with one stuck item", s)
		}
		w.pass(10 * time.Minute)
		if stuck := w.Status().StuckWork; len(stuck) > 0 {
			t.Errorf("%+v has finished, but is still listed", stuck)
		}
		wantList(t, w.logged("Warning: Work is stuck", "name", "item", "for"), "loop slow 1m0s")
		wantList(t, w.logged("Stuck work has finished", "item", "took"), "slow 10m0s")
		if stack := fmt.Sprint(w.logged("Warning: Work is stuck", "stack")); !strings.Contains(stack, "slowItem") || strings.Contains(stack, ".idle") {
			t.Errorf("want the stack of the item and no other, got:\n%s", stack)
		}
	})
}

func TestWorkTimeout(t *testing.T) {
	const advice = ` has run for longer than the work timeout of 30s: its stack is in the log, under "Work is stuck"`
	for name, c := range map[string]struct {
		arrange   func(*world)
		err, want string
	}{
		"leader init that never returns": {
			func(w *world) { w.Init("x", w.hang) },
			`x: the work on "leader init"` + advice + "\nshutdown timed out waiting for x (x is on \"leader init\")", "40s: abandon, close, returned",
		},
		"an item that ends with its context": {
			func(w *world) {
				w.Lead("x", func(ctx context.Context) error {
					defer lifecycle.Track(ctx, "a")()
					return idle(lifecycle.Finishing(ctx))
				})
			},
			`x: the work on "a"` + advice, "39s: abandon, close, returned",
		},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{WorkTimeout: 30 * time.Second}, func(t *testing.T, w *world) {
				c.arrange(w)
				w.run()
				w.forget()
				w.ends(c.err)
				w.expect(c.want)
				wantList(t, w.logged("Warning: Work is stuck", "name"), "x")
			})
		})
	}
}

func TestWorkThatFinishesBetweenTheLimitsIsNoFailure(t *testing.T) {
	bubble(t, lifecycle.Options{WorkTimeout: 5 * time.Minute}, func(_ *testing.T, w *world) {
		w.Lead("loop", func(ctx context.Context) error { slowItem(ctx, "a", 4*time.Minute); return idle(ctx) })
		w.run()
		w.pass(time.Hour)
		w.stop()
		w.ends()
	})
}

func TestWorkThatMayTakeLongIsLeftAloneForThatTime(t *testing.T) {
	bubble(t, lifecycle.Options{WorkTimeout: 2 * time.Minute}, func(t *testing.T, w *world) {
		w.Lead("loop", func(ctx context.Context) error {
			// The first item's word must not cover the second, which runs beside it.
			first, second := scope.NewItem(ctx), scope.NewItem(ctx)
			go slowItem(second, "second", 90*time.Second)
			done := lifecycle.Track(first, "first")
			time.Sleep(time.Nanosecond)
			lifecycle.MayTake(first, 5*time.Minute)
			time.Sleep(6*time.Minute + time.Second)
			done()
			return idle(ctx)
		})
		w.run()
		w.pass(time.Hour)
		wantList(t, w.logged("Warning: Work is stuck", "item", "for"), "second 1m0s", "first 6m0s")
		w.stop()
		w.ends()
	})
}

func TestShortLivedChildrenLeaveNothingBehind(t *testing.T) {
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	r := lifecycle.New(lifecycle.Options{})
	logger := funcr.New(func(_, line string) {
		if strings.Contains(line, "child") && r.Status().Phase == "leading" {
			t.Errorf("logged at the default verbosity: %s", line)
			r.Stop("failed")
		}
	}, funcr.Options{})

	r.Lead("loop", func(ctx context.Context) error {
		defer r.Stop("done")
		before := heap()
		for i := range 10_000 { // each with a child of its own
			parent, cancel := context.WithTimeout(ctx, time.Hour)
			if i%2 == 0 {
				parent = context.WithoutCancel(parent)
			}
			var grandchild <-chan struct{}
			<-lifecycle.Go(parent, fmt.Sprint("child-", i), lifecycle.Task(func(ctx context.Context) error {
				grandchild = lifecycle.Go(ctx, "own", lifecycle.Task(func(context.Context) error { return nil }))
				return nil
			}))
			if grandchild != nil {
				<-grandchild
			}
			cancel()
		}
		if grown := heap() - before; grown > 1<<20 {
			t.Errorf("the heap grew by %d bytes", grown)
		}
		return nil
	})
	must(t, r.Run(klog.NewContext(t.Context(), logger)))
}

func BenchmarkTrack(b *testing.B) {
	r := lifecycle.New(lifecycle.Options{})
	r.Lead("loop", func(ctx context.Context) error {
		for b.Loop() {
			lifecycle.Track(ctx, "namespace/name")()
		}
		r.Stop("done")
		return nil
	})
	if err := r.Run(klog.NewContext(b.Context(), klog.Logger{})); err != nil {
		b.Fatal(err)
	}
}
