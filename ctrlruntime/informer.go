package ctrlruntime

import (
	"context"
	"runtime/pprof"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/catchup"
)

// An informer is what a followedCache gives controller-runtime in place of a plain
// shared informer.
type informer struct {
	*catchup.Informer
	cache *followedCache
	key   informerKey

	// early is true if the informer was made during the setup of the cache's owner, and
	// hasEarlyHandler if the program also added a handler then.
	early           bool
	hasEarlyHandler atomic.Bool
}

// seemsHeld guesses whether the program uses the informer directly, for a cache whose
// GetInformer the adapter does not see. It does if it has asked for it before the start,
// unless that was only for the sake of an index.
func (i *informer) seemsHeld() bool {
	hasIndex := len(i.GetIndexer().GetIndexers()) > 1 // every informer has one, for namespaces
	return i.early && (i.hasEarlyHandler.Load() || !hasIndex)
}

// RunWithContext lists the informer under its key for as long as it runs.
//
// controller-runtime passes a context that can only end, on a goroutine that has the
// pprof labels of whoever first read the kind. The informer belongs to the cache, and
// needs the Runner to know of terms, so it takes values and labels from the cache.
func (i *informer) RunWithContext(ctx context.Context) {
	if ofCache := i.cache.ctx.Load(); ofCache != nil {
		ctx = klog.NewContext(withBase{ctx, context.WithoutCancel(*ofCache)}, klog.FromContext(*ofCache))
	}
	pprof.SetGoroutineLabels(ctx)
	defer i.cache.list(i)()
	i.Informer.RunWithContext(ctx)
}

// HasSynced is also false while the informer is not proved current. That is for a cache
// that the program reads without the adapter in between: controller-runtime waits for
// HasSynced before each read, and offers no other hook. [checkUpstream] makes sure of it.
func (i *informer) HasSynced() bool {
	return i.Current() || i.IsStopped() && i.hasListed()
}

func (i *informer) hasListed() bool { return i.Informer.HasSynced() }

func (i *informer) AddEventHandler(handler toolscache.ResourceEventHandler) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{})
}

func (i *informer) AddEventHandlerWithResyncPeriod(handler toolscache.ResourceEventHandler, period time.Duration) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{ResyncPeriod: &period})
}

func (i *informer) AddEventHandlerWithOptions(handler toolscache.ResourceEventHandler, opts toolscache.HandlerOptions) (toolscache.ResourceEventHandlerRegistration, error) {
	if ofSource, ok := handler.(sourceHandler); ok {
		ofSource.informer = i.Informer
		handler = ofSource
	} else if i.cache.inSetup.Load() {
		i.hasEarlyHandler.Store(true)
	}
	return i.Informer.AddEventHandlerWithOptions(handler, opts)
}

// A sourceHandler is the handler of a controller's source. It marks the objects that have
// changed since the win as not being in the initial list. controller-runtime queues that
// list at low priority, so a change made during the catch-up would otherwise wait behind
// objects that need no work.
type sourceHandler struct {
	toolscache.ResourceEventHandler

	// informer is set by each informer that gets the handler: a kind may have one for each
	// namespace. It stays nil if the program's own cache wraps the handler on the way.
	informer *catchup.Informer
}

func (h sourceHandler) OnAdd(item any, isInInitialList bool) {
	object, ok := item.(metav1.Object)
	isRecent := isInInitialList && ok && h.informer != nil && h.informer.IsRecent(object.GetResourceVersion())
	h.ResourceEventHandler.OnAdd(item, isInInitialList && !isRecent)
}
