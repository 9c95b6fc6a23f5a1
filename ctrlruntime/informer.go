package ctrlruntime

import (
	"context"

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

// A termHandler is a handler that is added after the catch-up and removed when the
// term ends. No catch-up will ever wait for it, so it is spared the memory that
// tracking its progress would cost.
type termHandler struct {
	toolscache.ResourceEventHandler
}

func (i *informer) AddEventHandlerWithOptions(handler toolscache.ResourceEventHandler, opts toolscache.HandlerOptions) (toolscache.ResourceEventHandlerRegistration, error) {
	if term, ok := handler.(termHandler); ok {
		return i.SharedIndexInformer.AddEventHandlerWithOptions(term.ResourceEventHandler, opts)
	}
	return i.Informer.AddEventHandlerWithOptions(handler, opts)
}
