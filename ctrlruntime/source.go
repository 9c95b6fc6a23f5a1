package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	// A controller that is waiting to start asks for a missing kind every
	// firstRetry to lastRetry. Otherwise a replica asks every idleRetry.
	firstRetry = 50 * time.Millisecond
	lastRetry  = 1500 * time.Millisecond
	idleRetry  = 10 * time.Second

	// currentPoll is how often a controller that is waiting to start looks at an
	// informer that is behind.
	currentPoll = 100 * time.Millisecond
)

// A kindSource takes the place of the cache in one source.Kind. Left alone, that
// source waits for every informer of the cache, asks for a missing kind only every
// ten seconds, and polls its handler every 100 ms. A kindSource waits for its own
// kind only, and does all of the waiting before the source gets to poll.
type kindSource struct {
	cache.Cache
	owner  *followedCache
	object client.Object
	kind   schema.GroupVersionKind // empty if the manager's scheme lacks the type

	// withinTerm is true if the source starts only after the catch-up.
	withinTerm bool
}

func (s *kindSource) String() string {
	if s.kind.Empty() {
		return fmt.Sprintf("%T", s.object)
	}
	return s.kind.GroupKind().String()
}

// WaitForCacheSync has nothing to wait for, since GetInformer has returned.
func (*kindSource) WaitForCacheSync(ctx context.Context) bool { return ctx.Err() == nil }

// GetInformer returns once the kind is served and its informer is current.
func (s *kindSource) GetInformer(ctx context.Context, _ client.Object, _ ...cache.InformerGetOption) (cache.Informer, error) {
	backoff := wait.Backoff{Duration: firstRetry, Factor: 2, Cap: lastRetry, Steps: math.MaxInt}
	for {
		began := time.Now()
		informer, err := s.request(ctx)
		// The cache blocks every read during a discovery request, so slow ones must be rare.
		pause := max(backoff.Step(), min(10*time.Since(began), idleRetry))
		if err == nil && s.awaitCurrent(ctx, informer) {
			return &sourceInformer{informer, ctx, s.withinTerm}, nil
		}
		if !sleep.For(ctx, pause) {
			return nil, ctx.Err()
		}
	}
}

// awaitCurrent reports false if ctx ends, or if the informer is removed.
func (s *kindSource) awaitCurrent(ctx context.Context, informer cache.Informer) bool {
	if informer.HasSynced() {
		return true
	}
	klog.FromContext(ctx).Info("The controller is waiting for a kind", "kind", s.String())
	// Leader init may just have put right what kept the informer from listing.
	for _, i := range s.owner.set.Informers() {
		if i.Problem() != nil {
			i.Hurry()
		}
	}
	for synced := informer.HasSyncedChecker().Done(); !informer.HasSynced(); {
		select {
		case <-synced:
			synced = nil
		case <-time.After(currentPoll):
		case <-ctx.Done():
			return false
		}
		if informer.IsStopped() {
			return false
		}
	}
	return true
}

// request starts the source's informer if need be, and does not wait for it. It
// fails if the kind cannot be mapped to a resource. The log and the status show
// that failure once for all sources, until a request succeeds.
func (s *kindSource) request(ctx context.Context) (cache.Informer, error) {
	informer, err := s.Cache.GetInformer(ctx, s.object, cache.BlockUntilSynced(false))
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	problem := scope.CacheProblem{Resource: s.String(), Reason: "Unavailable", Err: err}
	switch {
	case meta.IsNoMatchError(err):
		problem.Reason, problem.Err = "NotFound", fmt.Errorf("%w: install its CustomResourceDefinition", err)
	case runtime.IsNotRegisteredError(err):
		problem.Reason, problem.Err = "NotRegistered", fmt.Errorf("%w: add it to the manager's scheme", err)
	}

	c := s.owner
	c.mu.Lock()
	clearReport, reported := c.unmapped[problem.Resource]
	switch {
	case err == nil && reported:
		clearReport()
		delete(c.unmapped, problem.Resource)
	case err != nil && !reported:
		c.unmapped[problem.Resource] = scope.ReportCache(ctx, problem)
	}
	c.mu.Unlock()

	if err != nil && !reported {
		klog.FromContext(ctx).Error(problem.Err, "Cannot watch a kind, so its controllers will wait", "kind", problem.Resource)
	}
	return informer, err
}

// startInformers requests the informers of sources until all exist. It calls
// progress with the error each time that discovery fails as a whole, and with nil
// each time that only single kinds are left to retry.
func startInformers(ctx context.Context, sources []*kindSource, progress func(outage error)) {
	for {
		var missing []*kindSource
		for _, source := range sources {
			_, err := source.request(ctx)
			for ; err != nil && !concernsOneKind(err); _, err = source.request(ctx) {
				if progress(fmt.Errorf("cannot sync %s: %w", source, err)); !sleep.For(ctx, lastRetry) {
					return
				}
			}
			if err != nil {
				missing = append(missing, source)
			}
		}
		if progress(nil); len(missing) == 0 || !sleep.For(ctx, idleRetry) {
			return
		}
		sources = missing
	}
}

func concernsOneKind(err error) bool {
	_, groupFailed := errors.AsType[*apiutil.ErrResourceDiscoveryFailed](err)
	return groupFailed || meta.IsNoMatchError(err) || runtime.IsNotRegisteredError(err)
}

// A sourceInformer ties the handler of a source to the source's context.
type sourceInformer struct {
	cache.Informer
	ctx        context.Context
	withinTerm bool
}

// AddEventHandlerWithOptions returns once the handler has been given the existing
// objects. The handler is removed when the controller stops, which source.Kind
// does not see to.
func (i *sourceInformer) AddEventHandlerWithOptions(handler toolscache.ResourceEventHandler, opts toolscache.HandlerOptions) (toolscache.ResourceEventHandlerRegistration, error) {
	if i.withinTerm {
		handler = termHandler{handler}
	}
	registration, err := i.Informer.AddEventHandlerWithOptions(handler, opts)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(i.ctx, func() { _ = i.RemoveEventHandler(registration) }) // fails only for another informer's registration
	select {
	case <-registration.HasSyncedChecker().Done():
	case <-i.ctx.Done():
	}
	return registration, nil
}
