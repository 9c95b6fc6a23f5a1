package catchup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/sleep"
)

// refreshInterval is how often a [Factory] looks for informers that are new.
const refreshInterval = 250 * time.Millisecond

// A SharedFactory is what all informer factories have in common. K is a
// reflect.Type for a typed factory, and a GroupVersionResource for a dynamic or a
// metadata factory.
type SharedFactory[K comparable] interface {
	Start(stopCh <-chan struct{})
	WaitForCacheSync(stopCh <-chan struct{}) map[K]bool
}

// A Factory follows all informers of a shared informer factory.
//
// A factory runs its informers itself, all under one context, so the context of a
// request says only which factory it is from. The factory can then be asked for
// its informer of the requested resource. Informers that something else has
// started do not even have that context: see foreign.go for those.
type Factory struct {
	// shared is used through reflection, because each generated factory has its own
	// types in the signatures of InformerFor and ForResource.
	shared reflect.Value
	start  func(context.Context)
	// members returns the informers that have been started.
	members func() []member

	mu  sync.Mutex
	ctx context.Context // nil until Run
	// informers is keyed by store, since a factory may wrap one informer anew each
	// time that it is asked for it.
	informers map[cache.Store]*Informer
	// unadopted says why an informer that has synced is not followed yet.
	unadopted map[*Informer]error
	// hasForeign is set if an informer runs under someone else's context.
	hasForeign bool
}

// A member is an informer, and what its factory knows it by: a Go type or a resource.
type member struct {
	informer cache.SharedIndexInformer
	goType   reflect.Type
	resource schema.GroupVersionResource
}

// factoryKey marks the context under which a Factory starts informers.
type factoryKey struct{}

// runningFactories finds a Factory by its stop channel, for factories that take no context.
var runningFactories sync.Map

// NewFactory returns an error if shared is not one of the known kinds of factory.
func NewFactory[K comparable](shared SharedFactory[K]) (*Factory, error) {
	f := &Factory{shared: reflect.ValueOf(shared), informers: map[cache.Store]*Informer{}, unadopted: map[*Informer]error{}}
	byType := reflect.TypeFor[K]() == reflect.TypeFor[reflect.Type]()
	switch {
	case shared == nil:
		return nil, errors.New("the factory is nil: pass the result of NewSharedInformerFactory")
	case !f.shared.MethodByName("ForResource").IsValid(), byType && !f.shared.MethodByName("InformerFor").IsValid(),
		!byType && reflect.TypeFor[K]() != reflect.TypeFor[schema.GroupVersionResource]():
		return nil, fmt.Errorf("%T is not a typed, dynamic or metadata informer factory: hand its informers to informers.Required instead", shared)
	}

	f.start = func(ctx context.Context) { shared.Start(ctx.Done()) }
	if withContext, ok := shared.(interface{ StartWithContext(context.Context) }); ok {
		f.start = withContext.StartWithContext
	}
	closed := make(chan struct{})
	close(closed)
	f.members = func() (members []member) {
		for key := range shared.WaitForCacheSync(closed) {
			switch key := any(key).(type) {
			case reflect.Type:
				members = append(members, member{informer: f.informerForType(key), goType: key})
			case schema.GroupVersionResource:
				members = append(members, member{informer: f.informerForResource(key), resource: key})
			}
		}
		return members
	}
	return f, nil
}

// informerForType must be given the type of an informer that exists.
func (f *Factory) informerForType(t reflect.Type) cache.SharedIndexInformer {
	method := f.shared.MethodByName("InformerFor")
	result := method.Call([]reflect.Value{reflect.New(t.Elem()), reflect.Zero(method.Type().In(1))})
	informer, _ := reflect.TypeAssert[cache.SharedIndexInformer](result[0])
	return informer
}

// informerForResource returns nil if the factory does not know the resource.
func (f *Factory) informerForResource(resource schema.GroupVersionResource) cache.SharedIndexInformer {
	result := f.shared.MethodByName("ForResource").Call([]reflect.Value{reflect.ValueOf(resource)})
	generic, ok := result[0].Interface().(interface {
		Informer() cache.SharedIndexInformer
	})
	if !ok {
		return nil
	}
	return generic.Informer()
}

// streamOfFactory returns the stream for a request of an informer that a Factory
// has started, or nil.
func streamOfFactory(req *http.Request) *stream {
	f, _ := req.Context().Value(factoryKey{}).(*Factory)
	if f == nil {
		found, _ := runningFactories.Load(req.Context().Done())
		if f, _ = found.(*Factory); f == nil {
			return nil
		}
	}
	resource, _ := resourceOf(req.URL)
	if informer := f.informerForResource(resource); informer != nil {
		return f.follow(informer).stream
	}
	return nil
}

func (f *Factory) follow(informer cache.SharedIndexInformer) *Informer {
	f.mu.Lock()
	defer f.mu.Unlock()
	i := f.informers[informer.GetStore()]
	if i == nil {
		i = newInformer(informer)
		i.startsCurrent = true // it may have been asked for in the middle of a term
		i.attach(f.ctx)
		f.informers[informer.GetStore()] = i
	}
	return i
}

// refresh starts the informers that are new, and returns all of them.
func (f *Factory) refresh(ctx context.Context) (informers []*Informer) {
	f.mu.Lock()
	running := f.ctx
	f.mu.Unlock()
	if running.Err() == nil {
		f.start(running)
	}

	for _, m := range f.members() {
		i := f.follow(m.informer)
		informers = append(informers, i)
		// Without an election, the client may be a fake.
		if !i.HasSynced() || i.IsStopped() || i.stream.currentEndpoint() != nil || !scope.HasElection(ctx) {
			continue
		}
		err := adopt(ctx, i, m, f.namespace())
		f.mu.Lock()
		f.unadopted[i], f.hasForeign = err, true
		f.mu.Unlock()
	}
	return informers
}

// namespace returns the one namespace that the factory is limited to, which is
// empty for all of them, or nil if it is not known. It only helps to tell started
// factories apart, so it does not matter much that the field is not exported.
func (f *Factory) namespace() *string {
	if factory := reflect.Indirect(f.shared); factory.Kind() == reflect.Struct {
		if field := factory.FieldByName("namespace"); field.Kind() == reflect.String {
			return new(field.String())
		}
	}
	return nil
}

// awaitAdopted returns once the tap knows the requests of each of the informers
// that has synced. Until then it passes the reasons to report.
func (f *Factory) awaitAdopted(ctx context.Context, report func(error)) ([]*Informer, error) {
	for {
		informers := f.refresh(ctx)
		var reasons []error
		f.mu.Lock()
		for _, i := range informers {
			if err, ok := f.unadopted[i]; ok && i.stream.currentEndpoint() == nil && !i.IsStopped() {
				reasons = append(reasons, fmt.Errorf("cannot catch up on %s: %w", i, err))
			}
		}
		f.mu.Unlock()
		if len(reasons) == 0 {
			return informers, nil
		}
		if report(errors.Join(reasons...)); !sleep.For(ctx, recheckInterval) {
			return nil, Interrupted(ctx, errors.Join(reasons...))
		}
	}
}

// Run starts the informers that the factory has, and those that it is asked for
// later, until ctx ends. It calls report with nil once the former can be used.
func (f *Factory) Run(ctx context.Context, report func(error)) error {
	ctx, stop := context.WithCancel(ctx)
	running := context.WithValue(ctx, factoryKey{}, f)
	f.mu.Lock()
	f.ctx = running
	f.mu.Unlock()
	runningFactories.Store(ctx.Done(), f)
	defer runningFactories.Delete(ctx.Done())
	defer f.awaitStopped()
	defer stop()

	if err := AwaitSync(ctx, f.refresh(ctx), report); err != nil {
		return err
	}
	informers, err := f.awaitAdopted(ctx, logEvery(ctx, "Waiting for the cache to sync", report))
	if err != nil {
		return err
	}
	if err := AwaitUsable(ctx, slices.DeleteFunc(informers, func(i *Informer) bool { return !i.HasSynced() }), report); err != nil {
		return err
	}
	for report(nil); sleep.For(ctx, refreshInterval); {
		f.refresh(ctx)
	}
	return nil
}

func (f *Factory) awaitStopped() {
	f.mu.Lock()
	informers, hasForeign := slices.Collect(maps.Values(f.informers)), f.hasForeign
	f.mu.Unlock()
	for _, i := range informers {
		i.detach()
		forgetAdopted(i.stream)
	}
	// Informers that something else has started are not ours to wait for.
	if !hasForeign {
		ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
		defer cancel()
		poll(ctx, func() bool { return !slices.ContainsFunc(informers, func(i *Informer) bool { return !i.IsStopped() }) })
	}
}

// stopTimeout is far longer than informers take to stop, unless a reflector is
// sleeping through its backoff.
const stopTimeout = time.Second

// CatchUp is [All] for the informers that the factory has now.
func (f *Factory) CatchUp(ctx context.Context) error {
	informers, err := f.awaitAdopted(ctx, func(error) {})
	if err != nil {
		return err
	}
	return catchUp(ctx, informers, never)
}
