package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/lifecycle"
)

// These are what the stock manager looks for in a runnable.
type (
	hasCache  interface{ GetCache() cache.Cache }
	hasWarmup interface{ Warmup(context.Context) error }
)

// A registrar is the operator or one of its groups.
type registrar interface {
	Cache(name string, cache lifecycle.Cache)
	Background(name string, run func(context.Context) error)
	Lead(name string, run func(context.Context) error)
}

// runnables gives each runnable a name, and the role that matches its place in
// the stock manager's order. The manager has one, and so has each run of a group.
type runnables struct {
	owner   registrar
	manager *adapter
	caches  *caches
	elected chan struct{}

	// onController is told the name of each controller that is added.
	onController func(name string)

	// A runnable that is added after the start cannot be registered with the runner
	// any more, so one of these starts it as a child in the right stage.
	servers, background, writers deferredStarter

	mu      sync.Mutex
	started bool
	names   sets.Set[string]
}

// newRunnables leaves it to the caller to open the starter of the servers.
func newRunnables(owner registrar, m *adapter, caches *caches, onController func(name string)) *runnables {
	r := &runnables{owner: owner, manager: m, caches: caches, elected: make(chan struct{}), onController: onController, names: reservedNames()}
	owner.Cache(nameCache, caches)
	owner.Background(nameLate, r.background.run)
	return r
}

// markStarted records that nothing more can be registered with the owner.
func (r *runnables) markStarted() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.started {
		return
	}
	r.started = true

	// Write loops are launched in the order of their registration, after leader init. This
	// one is the last, so a program that stops as soon as it is elected still sees every
	// runnable start.
	elect := sync.OnceFunc(func() { close(r.elected) }) // with rejoin there are many terms
	r.owner.Lead(nameElected, func(ctx context.Context) error {
		r.writers.open(ctx)
		return r.caches.afterHeld(func(ctx context.Context) error {
			elect()
			r.manager.release.awaitStop(ctx)
			return nil
		})(ctx)
	})
}

// watchElected is the Elected of a manager.
func (r *runnables) watchElected() <-chan struct{} {
	r.manager.release.electedIsUsed.Store(true)
	return r.elected
}

// addOrExplain is the Add of a manager. owner is what to call it in an error.
func (r *runnables) addOrExplain(runnable manager.Runnable, owner string) error {
	if runnable == nil {
		return errors.New("cannot add a nil runnable: pass one that is not nil")
	}
	if !r.add(runnable) {
		return fmt.Errorf("cannot add a runnable: the %s is shutting down", owner)
	}
	return nil
}

// add registers or starts runnable. It reports false if the manager is stopping.
func (r *runnables) add(runnable manager.Runnable) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	name := uniqueName(r.names, runnable)
	run := asTask(r.startFunc(name, runnable))
	// Many runnables that need no election act as the leader once Elected has closed.
	beforeRelease := func(ctx context.Context) error { return run(scope.StopBeforeRelease(ctx)) }
	runCache := beforeRelease
	if isStock(runnable) { // it does nothing but fill its cache
		runCache = run
	}

	if needsLease(runnable) {
		if r.started {
			return r.writers.start(name, run)
		}
		r.owner.Lead(name, run)
		return true
	}
	switch runnable := runnable.(type) {
	case *manager.Server:
		return r.serve(name, func(context.Context) {}, run)
	case hasCache:
		return r.caches.add(r.manager.GetLogger(), name, runnable.GetCache(), runCache)
	case cache.Cache:
		return r.caches.add(r.manager.GetLogger(), name, runnable, runCache)
	case webhook.Server:
		return r.serve(name, func(ctx context.Context) { awaitListening(ctx, runnable) }, run)
	}

	if r.started {
		return r.background.start(name, beforeRelease)
	}
	r.owner.Background(name, beforeRelease)
	return true
}

func (r *runnables) serve(name string, awaitReady func(context.Context), run func(context.Context) error) bool {
	// A group has no stage for servers.
	if op, isManager := r.owner.(*stepdown.Operator); isManager && !r.started {
		op.Serve(name, readyAfter(awaitReady, run))
		return true
	}
	return r.servers.start(name, run)
}

func needsLease(runnable manager.Runnable) bool {
	switch runnable := runnable.(type) {
	case hasCache, webhook.Server:
		return false
	case manager.LeaderElectionRunnable:
		return runnable.NeedLeaderElection()
	case cache.Cache:
		return false
	}
	return true
}

// startsBeforeSync is true for the servers and caches that informers may need.
func startsBeforeSync(runnable manager.Runnable) bool {
	switch runnable.(type) {
	case *manager.Server, hasCache, cache.Cache, webhook.Server:
		return true
	}
	return false
}

// startFunc returns the function that runs runnable, and arranges for what has to
// happen on every replica before that.
func (r *runnables) startFunc(name string, runnable manager.Runnable) func(context.Context) error {
	policy := r.manager.release
	start, controller := runnable.Start, asController(name, runnable, r.caches)
	switch leads := needsLease(runnable); {
	case controller != nil:
		r.onController(controller.metricsName())
		start = controller.starting(start, policy)
		if controller.wantsWarmInformers() {
			r.caches.warm(controller)
		}
	case leads:
		policy.announce(r.manager.GetLogger(), name)
		start = r.caches.afterHeld(policy.opaque(name, leads, start))
	case !startsBeforeSync(runnable):
		start = r.caches.afterHeld(policy.opaque(name, leads, start))
	}

	warm, ok := runnable.(hasWarmup)
	switch {
	case !ok:
		return start
	case controller != nil && controller.warmsUp():
		return r.warmUp(name, func(ctx context.Context) error {
			controller.prepare()
			return warm.Warmup(ctx)
		}, start)
	}
	return r.warmUp(name, warm.Warmup, start)
}

// warmUp has warmup called on every replica, and returns a start that also ends
// warmup's context when its own ends. A controller's queue shuts down with the
// context that warmed it up, and its workers do not return until then.
func (r *runnables) warmUp(name string, warmup, start func(context.Context) error) func(context.Context) error {
	stopping, stop := context.WithCancel(context.Background())
	r.background.start(name+"/warm-up", func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		context.AfterFunc(stopping, cancel)
		return asTask(warmup)(ctx)
	})
	return func(ctx context.Context) error {
		context.AfterFunc(ctx, stop)
		return start(ctx)
	}
}

// asTask judges the result of run as the stock manager does. A runnable may return
// at any time, and an error that it returns while stopping is only logged.
func asTask(run func(context.Context) error) func(context.Context) error {
	return lifecycle.Task(func(ctx context.Context) error {
		err := run(ctx)
		if err == nil || ctx.Err() == nil {
			return err
		}
		if !errors.Is(err, context.Canceled) {
			klog.FromContext(ctx).Error(err, "A runnable returned an error while stopping")
		}
		return nil
	})
}

// readyAfter runs run, and reports it ready once await has returned.
func readyAfter(await func(context.Context), run func(context.Context) error) func(context.Context, func(error)) error {
	return func(ctx context.Context, report func(error)) error {
		awaiting, cancel := context.WithCancel(ctx)
		var group sync.WaitGroup
		defer group.Wait()
		defer cancel()
		group.Go(func() {
			if await(awaiting); awaiting.Err() == nil {
				report(nil)
			}
		})
		return run(ctx)
	}
}
