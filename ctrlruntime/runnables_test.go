package ctrlruntime

import (
	"context"
	"errors"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	ctrlcontroller "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// A slowCache has not synced until its channel is closed, like a cache with an
// index on a large resource.
type slowCache struct {
	cache.Cache
	synced chan struct{}
}

func (c *slowCache) new(cfg *rest.Config, opts cache.Options) (_ cache.Cache, err error) {
	c.synced = make(chan struct{})
	c.Cache, err = cache.New(cfg, opts)
	return c, err
}

func (c *slowCache) WaitForCacheSync(ctx context.Context) bool {
	select {
	case <-c.synced:
		return c.Cache.WaitForCacheSync(ctx)
	case <-ctx.Done():
		return false
	}
}

func TestSourcesStartOnceTheCacheCanBeRead(t *testing.T) {
	var slow slowCache
	inWorld(t, manager.Options{NewCache: slow.new}, func(_ *testing.T, w *world) {
		w.addController("web", func(context.Context) {})
		close(w.win)
		w.start()
		w.expect()
		close(slow.synced)
		w.expect("web warm")
		w.stop()
		w.must(<-w.result)
	})
}

// A secondCluster is as much of a cluster.Cluster as the manager looks at.
type secondCluster struct {
	manager.RunnableFunc
	cache cache.Cache
}

func (c secondCluster) GetCache() cache.Cache { return c.cache }

func TestARunnableWithACacheSyncsBeforeTheElectionAndStopsBeforeTheRelease(t *testing.T) {
	inWorld(t, releasing, func(_ *testing.T, w *world) {
		slow := &slowCache{}
		_, err := slow.new(w.GetConfig(), cache.Options{})
		w.must(err)
		w.Operator().Serve("starter", asServer(nil, slow.Start))
		w.must(w.Add(secondCluster{w.slowLoop("cluster"), slow}))
		w.must(w.Add(w.loop("leader")))
		close(w.win)
		w.start()
		w.expect("cluster up")
		close(slow.synced)
		w.expect("leader up")
		w.finish()
		w.expect("leader down", "cluster down", "release")
	})
}

// A warming is a runnable with a Warmup of the test's choice.
type warming struct {
	manager.RunnableFunc
	warmup func(context.Context) error
	leads  bool
}

func (r warming) Warmup(ctx context.Context) error { return r.warmup(ctx) }
func (r warming) NeedLeaderElection() bool         { return r.leads }

func untilStopped(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestLateRunnableCanWarmUpAndRunOnAStandby(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		w.start()
		w.expect()
		w.must(w.Add(warming{RunnableFunc: w.loop("helper"), warmup: untilStopped}))
		w.expect("helper up")
		w.stop()
		w.must(<-w.result)
	})
}

func TestLateRunnableGetsTheWholeShutdownTimeout(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		w.start()
		w.expect()
		w.must(w.Add(everywhere{manager.RunnableFunc(func(ctx context.Context) error {
			<-ctx.Done()
			time.Sleep(20 * time.Second)
			w.note("flushed")
			return nil
		})}))
		w.expect()
		w.stop()
		w.must(<-w.result)
		w.expect("flushed")
		time.Sleep(time.Minute) // so that a runnable that was left behind is no deadlock too
	})
}

func TestWarmupOutlivesARunnableThatFinishes(t *testing.T) {
	inWorld(t, manager.Options{}, func(_ *testing.T, w *world) {
		w.must(w.Add(warming{func(context.Context) error { return nil }, w.loop("warmup"), true}))
		w.start()
		w.expect("warmup up")
		close(w.win)
		w.expect()
		w.stop()
		w.must(<-w.result)
	})
}

// A stuckSource answers a stop as source.Kind may, with an error that does not
// wrap the context's.
type stuckSource struct{}

func (stuckSource) Start(context.Context, workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
	return nil
}

func (stuckSource) WaitForSync(ctx context.Context) error {
	<-ctx.Done()
	return errors.New("cache did not sync")
}

func TestASourceThatTheAdapterCannotSeeIntoKeepsItsTimeout(t *testing.T) {
	for stopAfter, fails := range map[time.Duration]bool{time.Minute: false, 3 * time.Minute: true} {
		inWorld(t, manager.Options{}, func(t *testing.T, w *world) {
			c, err := ctrlcontroller.New("web", w, ctrlcontroller.Options{SkipNameValidation: new(true), Reconciler: reconcile.Func(nil)})
			w.must(err)
			w.must(c.Watch(stuckSource{}))
			close(w.win)
			w.start()
			time.Sleep(stopAfter)
			w.stop()
			if err := <-w.result; (err != nil) != fails {
				t.Errorf("stopped after %v: got %v", stopAfter, err)
			}
		})
	}
}
