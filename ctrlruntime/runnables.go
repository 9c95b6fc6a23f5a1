package ctrlruntime

import (
	"context"
	"fmt"
	"path"
	"reflect"
	"runtime"
	"strings"
	"sync"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/internal/names"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	nameCache     = "cache"
	nameElected   = "elected"
	nameEvents    = "events"
	nameInformers = "informers"
	nameLate      = "late"
	namePprof     = "pprof"
)

// These are what the stock manager looks for in a runnable.
type (
	hasCache  interface{ GetCache() cache.Cache }
	hasWarmup interface{ Warmup(context.Context) error }
)

// runnables gives each runnable a name, and the role that matches its place in
// the stock manager's order.
type runnables struct {
	op      *stepdown.Operator
	cache   *managerCache
	elected chan struct{}

	// A runnable that is added after the start cannot be registered with the runner
	// any more, so one of these starts it as a child in the right stage.
	withCache, inBackground, whileLeading deferredStarter

	mu       sync.Mutex
	started  bool
	names    sets.Set[string]
	webhooks []webhook.Server
}

func newRunnables(op *stepdown.Operator, cache *managerCache) *runnables {
	r := &runnables{op: op, cache: cache, elected: make(chan struct{}), names: sets.New(names.Reserved()...)}
	r.names.Insert(nameCache, nameElected, nameLate, namePprof, nameEvents, nameInformers)
	op.Cache(nameCache, cache)
	op.Background(nameLate, func(ctx context.Context) error {
		r.inBackground.open(ctx)
		<-ctx.Done()
		return nil
	})
	op.Init(nameElected, func(ctx context.Context) error {
		r.whileLeading.open(ctx)
		close(r.elected)
		return nil
	})
	return r
}

// markStarted records that the manager is starting.
func (r *runnables) markStarted() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.started {
		for _, server := range r.webhooks {
			r.cache.servesConversion = r.cache.servesConversion || hasConversionWebhook(server)
		}
	}
	r.started = true
}

// add registers or starts runnable. It reports false if the manager is stopping.
func (r *runnables) add(runnable manager.Runnable) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	name, leads := r.uniqueName(runnable), needsLease(runnable)
	// The stock manager does not count it as a failure when a runnable returns nil.
	run := lifecycle.Task(runnable.Start)
	if warm, ok := runnable.(hasWarmup); ok {
		run = lifecycle.Task(r.warmUp(name, warm, runnable.Start))
	}

	switch {
	case r.started && leads:
		return r.whileLeading.start(name, run)
	case r.started && startsWithCache(runnable):
		return r.withCache.start(name, run)
	case r.started:
		return r.inBackground.start(name, r.cache.afterSync(run))
	case leads:
		r.op.Lead(name, run)
		return true
	}

	switch runnable := runnable.(type) {
	case *manager.Server:
		r.op.Serve(name, readyAfter(func(context.Context) {}, run))
	case hasCache:
		r.op.Cache(name, otherCache(readyAfter(func(ctx context.Context) { runnable.GetCache().WaitForCacheSync(ctx) }, run)))
	case webhook.Server:
		r.webhooks = append(r.webhooks, runnable)
		r.op.Serve(name, readyAfter(func(ctx context.Context) { awaitListening(ctx, runnable) }, run))
	default:
		r.op.Background(name, r.cache.afterSync(run))
	}
	return true
}

func needsLease(runnable manager.Runnable) bool {
	switch runnable := runnable.(type) {
	case hasCache, webhook.Server:
		return false
	case manager.LeaderElectionRunnable:
		return runnable.NeedLeaderElection()
	}
	return true
}

// startsWithCache reports whether the cache may need runnable in order to get warm.
func startsWithCache(runnable manager.Runnable) bool {
	switch runnable.(type) {
	case *manager.Server, hasCache, webhook.Server:
		return true
	}
	return false
}

// warmUp has Warmup called on every replica, and returns start tied to it. A
// controller's queue shuts down with the context that warmed it, and its workers
// do not return until then.
func (r *runnables) warmUp(name string, runnable hasWarmup, start func(context.Context) error) func(context.Context) error {
	stopping, stop := context.WithCancel(context.Background())
	// Only a controller's Warmup is known to return.
	_, isController := runnable.(interface{ GetLogger() logr.Logger })
	warmed := func() {}
	if isController && !r.started {
		warmed = r.cache.expectWarmup(name)
	}

	r.withCache.start(name+"/warm-up", lifecycle.Task(func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		context.AfterFunc(stopping, cancel)
		err := runnable.Warmup(ctx)
		if ctx.Err() != nil {
			return nil // a source that is interrupted may say only that it did not sync
		}
		if err == nil {
			warmed()
		}
		return err
	}))
	return func(ctx context.Context) error {
		context.AfterFunc(ctx, stop)
		return start(ctx)
	}
}

func (r *runnables) uniqueName(runnable manager.Runnable) string {
	base := nameOf(runnable)
	name := base
	for n := 2; r.names.Has(name); n++ {
		name = fmt.Sprintf("%s-%d", base, n)
	}
	r.names.Insert(name)
	return name
}

// nameOf names a controller by its Name field, which takes reflection because its
// type is internal. Any other runnable is named after its function or its type.
func nameOf(runnable manager.Runnable) string {
	if _, ok := runnable.(webhook.Server); ok {
		return "webhooks"
	}
	switch value := reflect.Indirect(reflect.ValueOf(runnable)); value.Kind() {
	case reflect.Func:
		return strings.TrimSuffix(path.Base(runtime.FuncForPC(value.Pointer()).Name()), "-fm")
	case reflect.Struct:
		if field, ok := value.Type().FieldByName("Name"); ok && len(field.Index) == 1 && field.Type.Kind() == reflect.String {
			if name := value.Field(field.Index[0]).String(); name != "" {
				return name
			}
		}
	default:
	}
	name, _, _ := strings.Cut(strings.TrimPrefix(fmt.Sprintf("%T", runnable), "*"), "[")
	return name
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

// An otherCache belongs to a second cluster, which the adapter did not make and
// so cannot catch up.
type otherCache func(ctx context.Context, report func(error)) error

func (c otherCache) Run(ctx context.Context, report func(error)) error { return c(ctx, report) }
func (otherCache) CatchUp(context.Context) error                       { return nil }
