package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/internal/sleep"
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
		informer, err = s.caches.users.request(ctx, s.caches.user, s.key, get)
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
	// Leader init may just have put right what kept one from listing.
	for _, i := range s.owner.informersOf(s.key) {
		if i.Problem() != nil {
			i.Hurry()
		}
	}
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

// startInformers requests the informers of sources until all exist. After each round it
// calls progress: with the error if discovery has failed as a whole, and with nil if only
// single kinds are left to retry.
func startInformers(ctx context.Context, sources []*kindSource, progress func(outage error)) {
	for backoff := (retry.Backoff{}); ; {
		var outage error
		sources = slices.DeleteFunc(sources, func(source *kindSource) (started bool) {
			if outage != nil { // the others would fail in the same way
				return false
			}
			_, err := source.request(ctx)
			_, groupFailed := errors.AsType[*apiutil.ErrResourceDiscoveryFailed](err)
			if err != nil && !groupFailed && !meta.IsNoMatchError(err) {
				outage = fmt.Errorf("cannot sync %s: %w", source.key.kind.GroupKind(), err)
			}
			return err == nil
		})
		progress(outage)

		pause := backoff.Next()
		if outage != nil {
			pause = min(pause, outageRetry)
		}
		if len(sources) == 0 || !sleep.For(ctx, pause) {
			return
		}
	}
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
