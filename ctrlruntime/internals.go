package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stepdown/stepdown/informers"
)

// controller-runtime has no API that says which kinds a controller will watch, or
// which informers a cache holds. This file finds both in its structs by reflection, and is
// the only one that knows their layout. Every field is checked by name and type, and
// checkUpstream tries the whole of it when a manager is made.
//
// The adapter sets only exported fields of a controller and of its Kind sources. It never
// writes to a cache that it has made itself, since cache.Options.NewInformer does the job.
// The one exception is takeOver, for a cache that the program has made.

const packagePrefix = "sigs.k8s.io/controller-runtime/pkg/"

// controllerFields points into a controller that controller.New has made.
type controllerFields struct {
	value reflect.Value

	// mu guards the other fields. The controller holds it while its sources start.
	mu          *sync.Mutex
	warmup      **bool
	syncTimeout *time.Duration
}

// findController returns the controller that runnable is or embeds.
func findController(runnable manager.Runnable) (_ controllerFields, ok bool) {
	found := find(reflect.ValueOf(runnable), "internal/controller", "Controller")
	if len(found) != 1 {
		return controllerFields{}, false
	}
	v := found[0]
	c := controllerFields{v, field[sync.Mutex](v, "mu"), field[*bool](v, "EnableWarmup"), field[time.Duration](v, "CacheSyncTimeout")}
	return c, c.mu != nil && c.warmup != nil && c.syncTimeout != nil && v.FieldByName("startWatches").Kind() == reflect.Slice
}

// reconciler is nil if the controller has a request type of its own.
func (c controllerFields) reconciler() *reconcile.Reconciler {
	return field[reconcile.Reconciler](c.value, "Do")
}

// metricsName is the value of the label "controller" in the controller's metrics.
func (c controllerFields) metricsName() string { return ptr.Deref(field[string](c.value, "Name"), "") }

// beforeEachReconcile makes a worker call hook after it has taken an item, and before
// it reconciles that. It reports false if it cannot.
func (c controllerFields) beforeEachReconcile(hook func()) bool {
	newLogger := c.value.FieldByName("LogConstructor") // func(*request) logr.Logger
	if newLogger.Kind() != reflect.Func || newLogger.Type().NumIn() != 1 || newLogger.Type().In(0).Kind() != reflect.Pointer {
		return false
	}
	newLogger = exported(newLogger)
	inner := reflect.ValueOf(newLogger.Interface())
	newLogger.Set(reflect.MakeFunc(inner.Type(), func(args []reflect.Value) []reflect.Value {
		if !args[0].IsNil() { // the controller passes nil for its own log lines
			hook()
		}
		return inner.Call(args)
	}))
	return true
}

// priorityQueue is not valid if the controller has no queue yet, or one of another type.
func (c controllerFields) priorityQueue() reflect.Value {
	if queue := indirect(c.value.FieldByName("Queue")); isType(queue, "controller/priorityqueue", "priorityqueue") {
		return queue
	}
	return reflect.Value{}
}

// itemsInProgress returns the items that the controller's queue has handed out, and not
// got back. seen is false unless that is controller-runtime's priority queue. The
// controller must have started.
func (c controllerFields) itemsInProgress() (items []string, seen bool) {
	queue := c.priorityQueue()
	mu := field[sync.Mutex](queue, "lockedLock")
	if mu == nil || queue.FieldByName("locked").Kind() != reflect.Map {
		return nil, false
	}
	mu.Lock()
	defer mu.Unlock()
	for item := range exported(queue.FieldByName("locked")).Seq() {
		items = append(items, fmt.Sprint(item))
	}
	return items, true
}

// unblockQueue discards an item that the queue is handing out although it has shut down.
//
// In controller-runtime v0.24 the priority queue can be sending an item to an idle
// worker just as that worker leaves. It then blocks for ever with its locks held. So do
// the other workers, and the leader would keep the Lease until its shutdown timed out.
// v0.25.3 does not need this.
func (c controllerFields) unblockQueue() {
	if !c.mu.TryLock() { // the workers have yet to start
		return
	}
	defer c.mu.Unlock()
	queue := c.priorityQueue()
	if done := field[chan struct{}](queue, "done"); done != nil && queue.FieldByName("get").Kind() == reflect.Chan {
		select {
		case <-*done:
			exported(queue.FieldByName("get")).TryRecv()
		default:
		}
	}
}

// kindFields points into a source that source.Kind has made.
type kindFields struct {
	object client.Object
	cache  *cache.Cache
}

func (c controllerFields) sourceCount() int { return c.value.FieldByName("startWatches").Len() }

// sources returns the controller's Kind sources that have not been started, and
// reports whether the controller will also wait for another source to sync.
func (c controllerFields) sources() (kinds []kindFields, waitsForOthers bool) {
	for _, source := range c.value.FieldByName("startWatches").Seq2() {
		if kind, ok := asKind(source); ok {
			kinds = append(kinds, kind)
		} else if !source.IsNil() && source.Elem().Type().Implements(reflect.TypeFor[interface{ WaitForSync(context.Context) error }]()) {
			waitsForOthers = true
		}
	}
	return kinds, waitsForOthers
}

// asKind does not look inside a source that wraps a Kind, because such a wrapper
// often exists in order not to start it.
func asKind(source reflect.Value) (_ kindFields, ok bool) {
	v := indirect(source)
	if !isType(v, "internal/source", "Kind") {
		return kindFields{}, false
	}
	object, kindCache := v.FieldByName("Type"), field[cache.Cache](v, "Cache")
	if !indirect(object).IsValid() || kindCache == nil || *kindCache == nil {
		return kindFields{}, false
	}
	typed, ok := exported(object).Interface().(client.Object)
	return kindFields{typed, kindCache}, ok
}

type newInformerFunc = func(toolscache.ListerWatcher, runtime.Object, time.Duration, toolscache.Indexers) toolscache.SharedIndexInformer

// informerMapFields points into one of the maps of informers that a cache is made
// of. cache.New makes one for each combination of namespace and settings.
type informerMapFields struct {
	// mu guards the other fields. Its address also identifies the map.
	mu          *sync.RWMutex
	started     *bool
	newInformer *newInformerFunc
	scheme      **runtime.Scheme
	config      **rest.Config
	httpClient  **http.Client
	tracker     reflect.Value
}

func (m informerMapFields) is(other informerMapFields) bool { return m.mu == other.mu }

// findInformerMaps returns the informer maps of c, or nil if it is not a cache
// from cache.New and does not embed one.
func findInformerMaps(c cache.Cache) []informerMapFields {
	var found []informerMapFields
	for _, v := range find(reflect.ValueOf(c), "cache/internal", "Informers") {
		m := informerMapFields{
			field[sync.RWMutex](v, "mu"), field[bool](v, "started"), field[newInformerFunc](v, "newInformer"),
			field[*runtime.Scheme](v, "scheme"), field[*rest.Config](v, "config"), field[*http.Client](v, "httpClient"), v.FieldByName("tracker"),
		}
		if m.mu == nil || m.started == nil || m.newInformer == nil || m.scheme == nil || m.config == nil || m.httpClient == nil || m.tracker.Kind() != reflect.Struct {
			return nil
		}
		found = append(found, m)
	}
	return found
}

// informers yields the informers that the map holds now.
func (m informerMapFields) informers(yield func(informerKey, *toolscache.SharedIndexInformer) bool) {
	for name, form := range map[string]form{"Structured": typed, "Unstructured": untyped, "Metadata": metadataOnly} {
		byKind := m.tracker.FieldByName(name)
		if byKind.Kind() != reflect.Map {
			continue
		}
		for key, entry := range exported(byKind).Seq2() {
			kind, _ := reflect.TypeAssert[schema.GroupVersionKind](key)
			if informer := field[toolscache.SharedIndexInformer](indirect(entry), "Informer"); informer != nil && !yield(informerKey{kind, form}, informer) {
				return
			}
		}
	}
}

// takeOver follows the present and future informers of a cache that the program has made
// without the adapter's options. That is the only way to keep a new leader from reading
// such a cache unproved. It taps the cache's HTTP client, unless that is the manager's.
func (c *followedCache) takeOver(managers *http.Client) error {
	if len(c.parts) == 0 {
		return errors.New("it was not made by cache.New")
	}
	c.scheme, c.server = *c.parts[0].scheme, (*c.parts[0].config).Host // which never change, and so need no lock
	tapped := map[*http.Client]*http.Client{managers: managers}
	for _, m := range c.parts {
		if err := c.takeOverMap(m, tapped); err != nil {
			return err
		}
	}
	c.followed.Store(true)
	return nil
}

// takeOverMap keeps in tapped the tapped copy of each client that it has seen.
func (c *followedCache) takeOverMap(m informerMapFields, tapped map[*http.Client]*http.Client) (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if *m.started {
		return errors.New("it was started before it was added to the manager")
	}

	client := *m.httpClient
	if tapped[client] == nil {
		if tapped[client], err = wrapClient(*m.config, client, informers.Tap); err != nil {
			return err
		}
	}
	*m.httpClient, *m.newInformer = tapped[client], c.following(*m.newInformer)

	for key, informer := range m.informers {
		*informer = c.follow(*informer, key)
		// This informer holds the original client, so that has to change in place. The tap
		// leaves its other users alone.
		if tapped[client] != client {
			client.Transport = tapped[client].Transport
		}
	}
	return nil
}

// find returns the structs of one controller-runtime type that v is made of. It
// looks into embedded fields that can be started, and into the parts of
// controller-runtime's own composite caches. It leaves a program's other fields
// alone, since it cannot know what guards them.
func find(v reflect.Value, pkg, name string) []reflect.Value {
	if v = indirect(v); isType(v, pkg, name) {
		return []reflect.Value{v}
	}
	if v.Kind() != reflect.Struct {
		return nil
	}
	composite, cacheType := v.Type().PkgPath() == packagePrefix+"cache", reflect.TypeFor[cache.Cache]()
	var found []reflect.Value
	for f, value := range v.Fields() {
		switch {
		case f.Anonymous && f.Type.Implements(reflect.TypeFor[manager.Runnable]()), composite && f.Type == cacheType:
			found = append(found, find(value, pkg, name)...)
		case composite && f.Type.Kind() == reflect.Map && f.Type.Elem() == cacheType:
			for _, part := range value.Seq2() {
				found = append(found, find(part, pkg, name)...)
			}
		}
	}
	return found
}

// isStock reports whether value is one of controller-runtime's own caches, clusters or
// certificate watchers, with nothing of the program's around it. Those only read.
func isStock(value manager.Runnable) bool {
	v := indirect(reflect.ValueOf(value))
	return v.IsValid() && slices.Contains([]string{"cache", "cluster", "certwatcher"}, strings.TrimPrefix(v.Type().PkgPath(), packagePrefix))
}

// isType ignores type arguments.
func isType(v reflect.Value, pkg, name string) bool {
	if v.Kind() != reflect.Struct || !v.CanAddr() {
		return false
	}
	base, _, _ := strings.Cut(v.Type().Name(), "[")
	return v.Type().PkgPath() == packagePrefix+pkg && base == name
}

func indirect(v reflect.Value) reflect.Value {
	for v.Kind() == reflect.Interface || v.Kind() == reflect.Pointer {
		v = v.Elem()
	}
	return v
}

// exported lifts the limits that package reflect puts on a value that was reached
// through an unexported field.
func exported(v reflect.Value) reflect.Value {
	return reflect.NewAt(v.Type(), v.Addr().UnsafePointer()).Elem()
}

// field returns the address of a field of the struct v, exported or not. It
// returns nil if v has no field of that name and type.
func field[T any](v reflect.Value, name string) *T {
	if v.Kind() != reflect.Struct {
		return nil
	}
	f := v.FieldByName(name)
	if !f.CanAddr() || f.Type() != reflect.TypeFor[T]() {
		return nil
	}
	return (*T)(f.Addr().UnsafePointer())
}
