package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

// outageRetry is the longest pause between discovery requests that keep the replica unready.
const outageRetry = time.Second

// A kindSource takes the place of the cache in one source.Kind. Left alone, that source
// waits for every informer of the cache, asks for a missing kind only every ten seconds,
// and polls its handler every 100 ms. A kindSource waits for its own kind only, until
// that is proved current, and does all of the waiting before the source gets to poll.
type kindSource struct {
	cache.Cache
	owner  *followedCache
	caches *caches // those of the controller
	object client.Object
	key    informerKey
}

// WaitForCacheSync has nothing to wait for, since GetInformer has returned.
func (*kindSource) WaitForCacheSync(ctx context.Context) bool { return ctx.Err() == nil }

// GetInformer returns once the kind is served and its informer is current.
func (s *kindSource) GetInformer(ctx context.Context, _ client.Object, _ ...cache.InformerGetOption) (cache.Informer, error) {
	var informer cache.Informer
	err := retry.Until(ctx, func() (err error) {
		if informer, err = s.request(ctx); err != nil {
			return err
		}
		return s.await(ctx, informer)
	})
	if err != nil {
		return nil, err
	}
	return &sourceInformer{informer, ctx}, nil
}

// request starts the source's informer if need be, and does not wait for it. It fails
// if the kind cannot be mapped to a resource.
func (s *kindSource) request(ctx context.Context) (informer cache.Informer, err error) {
	get := func() (cache.Informer, error) {
		return s.Cache.GetInformer(ctx, s.object, cache.BlockUntilSynced(false))
	}
	if s.owner == s.caches.own {
		informer, err = s.caches.request(ctx, s.key, get)
	} else {
		informer, err = get()
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	s.owner.reportUnmapped(ctx, s.key, err)
	return informer, err
}

// await waits for the informers behind informer, of which each namespace has one.
func (s *kindSource) await(ctx context.Context, informer cache.Informer) error {
	// They are listed only once they run, so the last round must come after their sync.
	for listed := toolscache.IsDone(informer.HasSyncedChecker()); ctx.Err() == nil; listed = awaitListed(ctx, informer) {
		err := awaitCurrent(ctx, s.owner.informersOf(s.key))
		if informer.IsStopped() {
			return errors.New("the informer was removed")
		}
		if err != nil || listed {
			return err
		}
	}
	return ctx.Err()
}

// startInformers requests the informers of sources until all exist. It returns once only
// single kinds are missing, or when waiting ends, and goes on in the background. Until then
// it passes each failure of discovery as a whole to report.
func (c *caches) startInformers(waiting context.Context, sources []*kindSource, report func(error)) {
	if len(sources) == 0 {
		return
	}
	// A discovery request has no context, and a cluster that never answers blocks it for good.
	waiting, done := context.WithCancel(waiting)
	defer done()
	err := c.starter.start(nameDiscovery, lifecycle.Task(func(ctx context.Context) error {
		for backoff := (retry.Backoff{}); ; {
			var outage error
			sources, outage = requestEach(ctx, sources)
			pause := backoff.Next()
			if outage != nil && waiting.Err() == nil {
				report(outage)
				pause = min(pause, outageRetry)
			} else {
				done()
			}
			if len(sources) == 0 || !sleep.For(ctx, pause) {
				return nil
			}
		}
	}))
	if err == nil {
		<-waiting.Done()
	}
}

// requestEach returns the sources that still have no informer. It stops at a failure that
// is not about one kind, since the rest would fail in the same way.
func requestEach(ctx context.Context, sources []*kindSource) (missing []*kindSource, outage error) {
	for n, source := range sources {
		_, err := source.request(ctx)
		_, groupFailed := errors.AsType[*apiutil.ErrResourceDiscoveryFailed](err)
		switch {
		case groupFailed || meta.IsNoMatchError(err):
			missing = append(missing, source)
		case err != nil:
			return append(missing, sources[n:]...), fmt.Errorf("cannot sync %s: %w", source.key.kind.GroupKind(), err)
		}
	}
	return missing, nil
}

// A sourceInformer ties the handler of a source to the source's context.
type sourceInformer struct {
	cache.Informer
	ctx context.Context
}

// AddEventHandlerWithOptions returns once the handler has been given the existing
// objects. The handler is removed when the controller stops, which source.Kind
// does not see to.
func (i *sourceInformer) AddEventHandlerWithOptions(handler toolscache.ResourceEventHandler, opts toolscache.HandlerOptions) (toolscache.ResourceEventHandlerRegistration, error) {
	registration, err := i.Informer.AddEventHandlerWithOptions(sourceHandler{ResourceEventHandler: handler}, opts)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(i.ctx, func() { _ = i.RemoveEventHandler(registration) }) // fails only for another informer's registration
	toolscache.WaitFor(i.ctx, "", registration.HasSyncedChecker())
	return registration, nil
}
