package lifecycle_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// A groupChecker builds groups whose goroutines check the order as they run.
type groupChecker struct {
	t       *testing.T
	writers atomic.Int32 // in all groups
	loops   atomic.Int32 // how many have ever started
	running sync.Map     // the names of the groups whose cache is running
}

func (c *groupChecker) setup(name string, step time.Duration) func(*lifecycle.Group) error {
	return func(g *lifecycle.Group) error {
		var synced, caughtUp, initialized, writing, background atomic.Bool
		require := func(ok bool, what string) {
			if !ok {
				c.t.Errorf("%s: %s", name, what)
			}
		}
		g.Cache("cache", cache{
			func(ctx context.Context, report func(error)) error {
				_, overlaps := c.running.LoadOrStore(name, true)
				require(!overlaps, "two runs overlap")
				defer c.running.Delete(name)
				if sleep(ctx, step) == nil {
					synced.Store(true)
					report(nil)
				}
				<-ctx.Done()
				require(!writing.Load() && !background.Load(), "the cache stopped before the loops")
				return nil
			},
			func(ctx context.Context) error {
				require(synced.Load(), "the catch-up began before the sync")
				defer caughtUp.Store(true)
				return sleep(ctx, step)
			},
		})
		g.Background("background", func(ctx context.Context) error {
			background.Store(true)
			defer background.Store(false)
			<-ctx.Done()
			require(!writing.Load(), "the background loop stopped before the write loop")
			return nil
		})
		g.Init("init", func(ctx context.Context) error {
			require(caughtUp.Load(), "init began before the catch-up ended")
			defer initialized.Store(true)
			return sleep(ctx, step)
		})
		g.Lead("loop", func(ctx context.Context) error {
			require(initialized.Load() && !writing.Swap(true), "the loop began before init ended, or twice")
			defer writing.Store(false)
			c.loops.Add(1)
			c.writers.Add(1)
			defer c.writers.Add(-1)
			<-ctx.Done()
			return sleep(lifecycle.Finishing(ctx), step)
		})
		return nil
	}
}

// The bubble fails the test if a goroutine is left behind.
func TestGroupsKeepTheOrderUnderRandomSchedules(t *testing.T) {
	var loops int32
	for seed := range uint64(40) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
				random, c := rand.New(rand.NewPCG(seed, 0)), &groupChecker{t: t}
				pause := func() time.Duration { return time.Duration(random.IntN(4)) * time.Second / 2 }
				campaign := pause()
				w.onCampaign = func(ctx context.Context) error { return sleep(ctx, campaign) }
				w.onRelease = func(context.Context) error {
					if n := c.writers.Load(); n > 0 {
						t.Errorf("the lease was released under %d write loops", n)
					}
					return nil
				}
				while, set := toggle()
				must(t, w.Group("conditional", while, c.setup("conditional", pause())))
				w.run()

				for range 40 {
					switch name := fmt.Sprint("group-", random.IntN(3)); random.IntN(10) {
					case 0, 1, 2:
						_ = w.Group(name, nil, c.setup(name, pause())) // The name may be in use.
					case 3, 4:
						w.StopGroup(name)
					case 5, 6:
						set <- nil
					case 7:
						set <- errAbsent
					case 8:
						w.lose()
					case 9:
						must(t, w.Resign("random"))
					}
					time.Sleep(pause())
				}
				if seed%2 == 0 { // Otherwise, stop in the middle of things.
					set <- nil
					w.pass(time.Minute)
					if running, want := c.writers.Load(), len(w.Status().Groups); int(running) != want {
						t.Errorf("%d write loops run in the groups %s", running, w.groups())
					}
				}
				w.pass(0) // A loss that is noticed only after the stop would fail the run.
				w.stop()
				w.ends()
				if left := w.Status().Goroutines; len(left) > 0 {
					t.Errorf("%v are left", left)
				}
				loops += c.loops.Load()
			})
		})
	}
	if loops < 100 {
		t.Errorf("only %d write loops ran, so the schedules test little", loops)
	}
}

// runGroups calls test while r leads, with a setup that signals each write loop's start.
func runGroups(tb testing.TB, test func(r *lifecycle.Runner, setup func(*lifecycle.Group) error, started <-chan struct{})) {
	r, started, result := lifecycle.New(lifecycle.Options{}), make(chan struct{}), make(chan error)
	go func() { result <- r.Run(klog.NewContext(tb.Context(), klog.Logger{})) }()
	test(r, func(g *lifecycle.Group) error {
		g.Cache("cache", cache{run: serving(idle)})
		g.Lead("loop", func(ctx context.Context) error { started <- struct{}{}; return idle(ctx) })
		return nil
	}, started)
	r.Stop("done")
	if err := <-result; err != nil {
		tb.Error(err)
	}
}

func heapInUse() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestAThousandGroupsLeaveNothingBehind(t *testing.T) {
	runGroups(t, func(r *lifecycle.Runner, setup func(*lifecycle.Group) error, started <-chan struct{}) {
		goroutines := runtime.NumGoroutine()
		before := heapInUse()
		for i := range 1000 {
			name := fmt.Sprint("group-", i)
			must(t, r.Group(name, nil, setup))
			<-started
			<-r.StopGroup(name)
		}
		if after := heapInUse(); after-before > 200<<10 || runtime.NumGoroutine() > goroutines+10 {
			t.Errorf("the heap grew by %d bytes, and %d goroutines became %d", after-before, goroutines, runtime.NumGoroutine())
		}
	})
}

// BenchmarkGroups starts n groups side by side, and shuts them down.
func BenchmarkGroups(b *testing.B) {
	for _, n := range []int{100, 1000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			var grown int64
			for b.Loop() {
				runGroups(b, func(r *lifecycle.Runner, setup func(*lifecycle.Group) error, started <-chan struct{}) {
					b.StopTimer()
					before := heapInUse()
					b.StartTimer()
					for i := range n {
						_ = r.Group(fmt.Sprint("group-", i), nil, setup)
					}
					for range n {
						<-started
					}
					b.StopTimer()
					after := heapInUse()
					grown += after - before
					b.StartTimer()
				})
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/group")
			b.ReportMetric(float64(grown)/float64(b.N*n), "heap-B/group")
		})
	}
}
