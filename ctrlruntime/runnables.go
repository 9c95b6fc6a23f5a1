package ctrlruntime

import (
	"context"
	"errors"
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

	// group is the run that the runnables belong to. The manager's never stops.
	group scope.Group

	// A runnable that is added after the start cannot be registered with the runner
	// any more, so one of these starts it as a child in the right stage.
	servers, background, writers deferredStarter

	mu      sync.Mutex
	started bool
	names   sets.Set[string]
}

// newRunnables leaves it to the caller to open the starter of the servers.
func newRunnables(group scope.Group, owner registrar, m *adapter, caches *caches) *runnables {
	r := &runnables{owner: owner, manager: m, caches: caches, elected: make(chan struct{}), group: group, names: reservedNames()}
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
		if r.caches.parent == nil {
			r.manager.leading.Set(1)
			defer r.manager.leading.Set(0)
		}
		if err := r.caches.awaitHeld(ctx); err != nil {
			return err
		}
		elect()
		r.manager.release.awaitStop(ctx)
		return nil
	})
}

// watchElected is the Elected of a manager.
func (r *runnables) watchElected() <-chan struct{} {
	r.manager.release.electedIsUsed.Store(true)
	return r.elected
}

// A place is where a runnable belongs in the stock manager's order.
type place int

const (
	amongServers place = iota
	amongCaches
	onEveryReplica
	onTheLeader
)

// placeOf goes by the same interfaces as the stock manager, in the same order.
func placeOf(runnable manager.Runnable) place {
	elects, says := runnable.(manager.LeaderElectionRunnable)
	switch runnable.(type) {
	case hasCache:
		return amongCaches
	case webhook.Server:
		return amongServers
	case *manager.Server:
		if !elects.NeedLeaderElection() {
			return amongServers
		}
	case cache.Cache:
		if !says || !elects.NeedLeaderElection() {
			return amongCaches
		}
	}
	if says && !elects.NeedLeaderElection() {
		return onEveryReplica
	}
	return onTheLeader
}

// add is the Add of a manager. It registers runnable, or starts it if it is too late for that.
func (r *runnables) add(runnable manager.Runnable) error {
	if runnable == nil {
		return errors.New("cannot add a nil runnable: pass one that is not nil")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	name, place := uniqueName(r.names, runnable), placeOf(runnable)
	run := asTask(r.startFunc(name, place, runnable))
	// Many runnables that need no election act as the leader once Elected has closed.
	beforeRelease := func(ctx context.Context) error { return run(scope.StopBeforeRelease(ctx)) }

	switch place {
	case amongServers:
		op, isManager := r.owner.(*stepdown.Operator) // a group has no stage for servers
		if r.started || !isManager {
			return r.servers.start(name, run)
		}
		op.Serve(name, asServer(runnable, run))
	case amongCaches:
		if isStock(runnable) { // it does nothing but fill its cache
			return r.caches.add(r.manager.GetLogger(), name, cacheOf(runnable), run)
		}
		return r.caches.add(r.manager.GetLogger(), name, cacheOf(runnable), beforeRelease)
	case onEveryReplica:
		if r.started {
			return r.background.start(name, beforeRelease)
		}
		r.owner.Background(name, beforeRelease)
	case onTheLeader:
		if r.started {
			return r.writers.start(name, run)
		}
		r.owner.Lead(name, run)
	}
	return nil
}

func cacheOf(runnable manager.Runnable) cache.Cache {
	if cluster, ok := runnable.(hasCache); ok {
		return cluster.GetCache()
	}
	return runnable.(cache.Cache)
}

// startFunc returns the function that runs runnable, and arranges for what has to
// happen on every replica before that.
func (r *runnables) startFunc(name string, place place, runnable manager.Runnable) func(context.Context) error {
	start, policy := runnable.Start, r.manager.release
	if controller := asController(name, runnable, r.caches); controller != nil {
		r.group.Defer(controllerSeries.hold(controller.metricsName()))
		start = controller.starting(start, policy)
		if controller.wantsWarmInformers() {
			r.caches.warm(controller)
		}
	} else {
		if place == onTheLeader && !isStock(runnable) {
			start = policy.opaque(r.manager.GetLogger(), name, start)
		}
		if place >= onEveryReplica { // servers and caches do not wait, since informers may need them
			start = r.afterHeld(start)
		}
	}
	if warm, ok := runnable.(hasWarmup); ok {
		return r.warmUp(name, warm.Warmup, start)
	}
	return start
}

func (r *runnables) afterHeld(start func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		if err := r.caches.awaitHeld(ctx); err != nil {
			return err
		}
		return start(ctx)
	}
}

// warmUp has warmup called on every replica, and returns a start that also ends
// warmup's context when its own ends. A controller's queue shuts down with the
// context that warmed it up, and its workers do not return until then.
func (r *runnables) warmUp(name string, warmup, start func(context.Context) error) func(context.Context) error {
	stopping, stop := context.WithCancel(context.Background())
	// If this fails, the owner is stopping, and so does the runnable's own start.
	_ = r.background.start(name+"/warm-up", func(ctx context.Context) error {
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
