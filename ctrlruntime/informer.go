package ctrlruntime

import (
	"context"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/catchup"
)

// An informer is what a followedCache gives controller-runtime in place of a plain
// shared informer.
type informer struct {
	*catchup.Informer
	cache *followedCache
	kind  schema.GroupVersionKind // empty in a cache whose reads the adapter does not see

	form form

	// early is true if the program asked for the informer before the manager started.
	early      bool
	hasHandler atomic.Bool
}

// RunWithContext lists the informer under its kind for as long as it runs.
func (i *informer) RunWithContext(ctx context.Context) {
	defer i.cache.index(i)()
	i.Informer.RunWithContext(ctx)
}

// HasSynced is also false while the informer is known to be behind the server.
// Every read of a controller-runtime cache first waits for HasSynced, so no read
// returns stale objects, even from a cache that the program holds directly.
func (i *informer) HasSynced() bool { return i.Informer.HasSynced() && i.Current() }

// isHeld reports whether the program seems to use the informer directly, through a
// handler or its store, where nothing can make a read wait. The alternative is that
// the informer is there only because of an index. Every informer has one for
// namespaces.
func (i *informer) isHeld() bool {
	return i.early && (i.hasHandler.Load() || len(i.GetIndexer().GetIndexers()) <= 1)
}

func (i *informer) AddEventHandler(handler toolscache.ResourceEventHandler) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{})
}

func (i *informer) AddEventHandlerWithResyncPeriod(handler toolscache.ResourceEventHandler, period time.Duration) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{ResyncPeriod: &period})
}

// A termHandler is a handler that is added after the catch-up and removed when the
// term ends. No catch-up will ever wait for it, so it is spared the memory that
// tracking its progress would cost.
type termHandler struct {
	toolscache.ResourceEventHandler
}

// A recentFirstHandler marks the objects that have changed since the win as not being
// in the initial list. controller-runtime queues that list at low priority, so a change
// made during the catch-up would otherwise wait behind objects that need no work.
type recentFirstHandler struct {
	toolscache.ResourceEventHandler
	informer *catchup.Informer
}

func (h recentFirstHandler) OnAdd(item any, isInInitialList bool) {
	object, ok := item.(metav1.Object)
	isRecent := isInInitialList && ok && h.informer.IsRecent(object.GetResourceVersion())
	h.ResourceEventHandler.OnAdd(item, isInInitialList && !isRecent)
}

func (i *informer) AddEventHandlerWithOptions(handler toolscache.ResourceEventHandler, opts toolscache.HandlerOptions) (toolscache.ResourceEventHandlerRegistration, error) {
	if term, ok := handler.(termHandler); ok {
		return i.SharedIndexInformer.AddEventHandlerWithOptions(recentFirstHandler{term.ResourceEventHandler, i.Informer}, opts)
	}
	if !i.cache.managerStarted.Load() {
		i.hasHandler.Store(true)
	}
	return i.Informer.AddEventHandlerWithOptions(handler, opts)
}
