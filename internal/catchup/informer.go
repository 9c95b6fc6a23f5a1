// Package catchup follows an informer through its HTTP requests, to say why it
// has not synced and to prove that it is current.
//
// An informer does not tell what it lists. But it passes its context to each
// request, so a tap in the transport can see the resource, the namespace and the
// selectors, and the user need not state them a second time.
package catchup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

const (
	// diagnosisInterval paces only the reasons. A sync is noticed at once.
	diagnosisInterval = 250 * time.Millisecond
	// reminderInterval is how often a long wait says what it is for.
	reminderInterval = 5 * time.Second
)

var errNoList = errors.New("its first list has not arrived")

// An Informer is a shared informer that is being followed.
type Informer struct {
	cache.SharedIndexInformer

	onError  cache.WatchErrorHandlerWithContext
	endpoint atomic.Pointer[listEndpoint] // nil until a request passes the tap
	problem  atomic.Pointer[error]        // why the last request failed, if it did
	resting  atomic.Bool                  // between a failure and the next request
	fed      atomic.Bool                  // once any request has succeeded
}

type informerKey struct{}

// Follow takes over the watch error handler of informer, which must not have
// been started.
func Follow(informer cache.SharedIndexInformer) (*Informer, error) {
	i := &Informer{SharedIndexInformer: informer, onError: cache.DefaultWatchErrorHandler}
	return i, informer.SetWatchErrorHandlerWithContext(i.failed)
}

// SetWatchErrorHandlerWithContext adds to the Informer's own handler.
func (i *Informer) SetWatchErrorHandlerWithContext(handler cache.WatchErrorHandlerWithContext) error {
	i.onError = handler
	return nil
}

// RunWithContext runs the informer, and marks its requests for the tap.
func (i *Informer) RunWithContext(ctx context.Context) {
	i.SharedIndexInformer.RunWithContext(context.WithValue(ctx, informerKey{}, i))
}

// Kind is the Go type of the cached objects, without its package.
func (i *Informer) Kind() string {
	name := i.HasSyncedChecker().Name()
	return name[strings.LastIndexAny(name, ". ")+1:]
}

// String names the resource, as well as it is known.
func (i *Informer) String() string {
	if f := i.endpoint.Load(); f != nil {
		return f.String()
	}
	return i.Kind()
}

func (i *Informer) failed(ctx context.Context, reflector *cache.Reflector, err error) {
	if ctx.Err() != nil {
		return // client-go would log the cancellation as an error
	}
	switch {
	case apierrors.IsResourceExpired(err), apierrors.IsGone(err), errors.Is(err, io.EOF):
	case apierrors.IsForbidden(err):
		i.problem.Store(new(fmt.Errorf("%w: grant list and watch on it", err)))
	case apierrors.IsNotFound(err):
		i.problem.Store(new(fmt.Errorf("%w: install its CustomResourceDefinition, or make the cache optional", err)))
	default:
		i.problem.Store(&err)
	}
	i.resting.Store(true)
	i.onError(ctx, reflector, err)
}

// NeverListed reports whether all of the informer's requests have failed and none is
// under way, so that whatever it comes to hold will have been read after this call.
func (i *Informer) NeverListed() bool { return i.resting.Load() && !i.fed.Load() && !i.HasSynced() }

// Unsynced says why each of the informers has not synced, or is nil if all have.
func Unsynced(informers []*Informer) error {
	var reasons []error
	for _, i := range informers {
		if i.HasSynced() || i.IsStopped() {
			continue
		}
		reason := errNoList
		if problem := i.problem.Load(); problem != nil {
			reason = *problem
		}
		reasons = append(reasons, fmt.Errorf("cannot sync %s: %w", i, reason))
	}
	return errors.Join(reasons...)
}

// AwaitSync returns nil once the informers have synced. Until then it gives the
// reasons to report, and now and then to the log.
func AwaitSync(ctx context.Context, informers []*Informer, report func(error)) error {
	diagnose, remind := time.NewTicker(diagnosisInterval), time.NewTicker(reminderInterval)
	defer diagnose.Stop()
	defer remind.Stop()

	for _, i := range informers {
		for !i.HasSynced() && !i.IsStopped() {
			select {
			case <-i.HasSyncedChecker().Done():
			case <-diagnose.C:
				if reason := Unsynced(informers); reason != nil {
					report(reason)
				}
			case <-remind.C:
				klog.FromContext(ctx).Info("Waiting for the cache to sync", "reason", Unsynced(informers))
			case <-ctx.Done():
				return Interrupted(ctx, Unsynced(informers))
			}
		}
	}
	return nil
}

// Interrupted is the error of ctx, with what was being waited for as text only,
// so that a stop is not taken for a failure.
func Interrupted(ctx context.Context, waitingFor error) error {
	if waitingFor == nil {
		return ctx.Err()
	}
	return fmt.Errorf("%s: %w", waitingFor.Error(), ctx.Err())
}
