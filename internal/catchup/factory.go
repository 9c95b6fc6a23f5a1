package catchup

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/internal/tap"
)

// stopTimeout is far longer than informers take to stop, unless a reflector is sleeping
// through its backoff.
const stopTimeout = time.Second

// A SharedFactory is what all informer factories have in common. K is a reflect.Type for a
// typed factory, and a GroupVersionResource for a dynamic or a metadata factory.
type SharedFactory[K comparable] interface {
	Start(stopCh <-chan struct{})
	WaitForCacheSync(stopCh <-chan struct{}) map[K]bool
}

// A Factory follows all informers of a shared informer factory.
//
// A factory runs its informers itself, all under one context, so the tap can say only which
// collections are requested under that context. match.go works out whose each one is.
type Factory struct {
	// shared is used through reflection, because each generated factory has its own types in
	// the signatures of InformerFor and ForResource.
	shared reflect.Value
	start  func(context.Context)
	// started returns the informers that the factory has started.
	started func() []member

	mu sync.Mutex
	// ctx and group are those of the latest Run.
	ctx   context.Context
	group *tap.Group
	// members is keyed by store, since a factory may wrap one informer anew each time that
	// it is asked for it.
	members map[cache.Store]*member
	// matched has the streams whose informer is known.
	matched sets.Set[*tap.Stream]
	// kinds has what discovery has said.
	kinds map[schema.GroupVersionResource]string
}

// A member is an informer, and what its factory knows it by: a Go type or a resource.
type member struct {
	plain    cache.SharedIndexInformer
	goType   reflect.Type
	resource schema.GroupVersionResource

	informer *Informer
	// isForeign is set if something else has started the informer.
	isForeign bool
}

// NewFactory returns an error if shared is not one of the known kinds of factory.
func NewFactory[K comparable](shared SharedFactory[K]) (*Factory, error) {
	f := &Factory{shared: reflect.ValueOf(shared)}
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
	// A wait that has already ended is the only way to learn what a factory has.
	closed := make(chan struct{})
	close(closed)
	f.started = func() (members []member) {
		for key := range shared.WaitForCacheSync(closed) {
			switch key := any(key).(type) {
			case reflect.Type:
				members = append(members, member{plain: f.informerForType(key), goType: key})
			case schema.GroupVersionResource:
				members = append(members, member{plain: f.informerForResource(key), resource: key})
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

// informerForResource makes the informer if the factory does not have it. It returns nil if
// the factory does not know the resource.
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

// refresh starts the informers that are new, looks for the streams that are not known yet,
// and returns all informers. Its error names those that have synced and have no stream.
func (f *Factory) refresh(ctx context.Context) (informers []*Informer, unmatched error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ctx.Err() != nil {
		return nil, f.ctx.Err()
	}
	f.start(f.ctx)
	for _, m := range f.started() {
		if store := m.plain.GetStore(); f.members[store] == nil {
			m.informer = Wrap(m.plain)
			m.informer.attach(f.ctx)
			f.members[store] = &m
		}
	}

	var reasons []error
	for _, m := range f.members {
		informers = append(informers, m.informer)
		if f.matched.Has(m.informer.stream.Load()) || m.plain.IsStopped() {
			continue
		}
		if err := f.match(ctx, m); err != nil {
			reasons = append(reasons, fmt.Errorf("cannot catch up on %s: %w", m.informer, err))
		}
	}
	return informers, errors.Join(reasons...)
}

// awaitMatched returns the informers, once all have synced and have their streams. Until
// then it passes the reasons to report.
func (f *Factory) awaitMatched(ctx context.Context, report func(error)) ([]*Informer, error) {
	for {
		informers, _ := f.refresh(ctx)
		// The reason why an informer does not sync is in its stream, which may be found late.
		if err := AwaitSync(ctx, informers, func(reason error) { report(reason); _, _ = f.refresh(ctx) }); err != nil {
			return nil, err
		}
		_, unmatched := f.refresh(ctx)
		if unmatched == nil {
			return informers, nil
		}
		report(unmatched)
		if !sleep.For(ctx, diagnosisInterval) {
			return nil, retry.Interrupted(ctx, unmatched)
		}
	}
}

// Run starts the informers that the factory has, and those that it is asked for later, until
// ctx ends. It calls report with nil once the former can be used.
func (f *Factory) Run(ctx context.Context, report func(error)) error {
	ctx, stop := context.WithCancel(ctx)
	f.mu.Lock()
	f.group, f.ctx = tap.NewGroup(ctx)
	f.members, f.matched, f.kinds = map[cache.Store]*member{}, sets.New[*tap.Stream](), map[schema.GroupVersionResource]string{}
	f.mu.Unlock()
	defer f.awaitStopped()
	defer stop()

	informers, err := f.awaitMatched(ctx, report)
	if err != nil {
		return err
	}
	if err := AwaitUsable(ctx, informers, report); err != nil {
		return err
	}
	report(nil)
	return Hold(ctx, func() []*Informer {
		informers, _ := f.refresh(ctx) // the next catch-up reports what is unmatched
		return informers
	})
}

func (f *Factory) awaitStopped() {
	f.mu.Lock()
	defer f.mu.Unlock()
	var ours []*member
	for _, m := range f.members {
		m.informer.detach(errStopped)
		if !m.isForeign {
			ours = append(ours, m)
		}
	}
	f.group.Close()
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	poll(ctx, func() bool { return !slices.ContainsFunc(ours, func(m *member) bool { return !m.plain.IsStopped() }) })
}

// CatchUp is [All] for the informers that the factory has now.
func (f *Factory) CatchUp(ctx context.Context) error {
	informers, err := f.awaitMatched(ctx, func(error) {})
	if err != nil {
		return err
	}
	return All(ctx, informers)
}
