package catchup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/scope"
)

// drainTimeout is far longer than an informer takes to apply one event. The
// limit is for an event that never reaches the store, as when a
// transform rejects it.
const drainTimeout = 5 * time.Second

// An Informer is a shared informer whose requests the tap can recognize.
type Informer struct {
	cache.SharedIndexInformer

	stream *stream
	// listProblem is why the lists of checks are failing.
	listProblem problem
	// set is nil unless the informer belongs to one.
	set *Set
	// startsCurrent makes the first list a consistent read.
	startsCurrent bool

	// behind is not nil while reads have to wait for a check.
	behind atomic.Pointer[lag]
	checks sync.WaitGroup
	// lastCatchUp is nil until the first catch-up begins.
	lastCatchUp atomic.Pointer[catchUpStart]

	mu sync.Mutex
	// ctx is nil until the informer runs. It has the logger and the runner's
	// values, and ends when the informer stops.
	ctx        context.Context
	stopChecks context.CancelFunc
	check      *check // nil unless one is running
	lastError  error  // the last that the reflector reported
	onError    cache.WatchErrorHandlerWithContext
	win        *scope.Win    // the latest term that a check was started for
	started    chan struct{} // closed when ctx is set
}

// Follow takes over the watch error handler of informer, which must not have been
// started. Following an Informer again returns it as it is.
func Follow(informer cache.SharedIndexInformer) (*Informer, error) {
	i, followed := informer.(*Informer)
	if !followed {
		i = newInformer(informer)
	}
	return i, i.SharedIndexInformer.SetWatchErrorHandlerWithContext(i.reflectorFailed)
}

func newInformer(informer cache.SharedIndexInformer) *Informer {
	i := &Informer{SharedIndexInformer: informer, onError: cache.DefaultWatchErrorHandler, started: make(chan struct{})}
	i.stream = &stream{informer: i, hurry: make(chan struct{})}
	i.stream.problem.informer, i.stream.problem.message = i, "Warning: an informer's request failed, and will be retried"
	i.listProblem.informer, i.listProblem.message = i, "Cannot list for catch-up"
	return i
}

// SetWatchErrorHandlerWithContext sets a handler that runs after the Informer's own.
func (i *Informer) SetWatchErrorHandlerWithContext(handler cache.WatchErrorHandlerWithContext) error {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.onError = handler
	return nil
}

// SetWatchErrorHandler is SetWatchErrorHandlerWithContext for a handler without a context.
func (i *Informer) SetWatchErrorHandler(handler cache.WatchErrorHandler) error {
	return i.SetWatchErrorHandlerWithContext(func(_ context.Context, r *cache.Reflector, err error) { handler(r, err) })
}

// Run is RunWithContext for a stop channel.
func (i *Informer) Run(stop <-chan struct{}) { i.RunWithContext(wait.ContextForChannel(stop)) }

// RunWithContext runs the informer, and marks its requests for the tap. Like
// client-go's, it returns at once if the informer has been run before.
func (i *Informer) RunWithContext(ctx context.Context) {
	if !i.attach(i.set.valuesOr(ctx)) {
		return
	}
	defer i.detach()
	i.set.add(i)
	defer i.set.remove(i)
	i.SharedIndexInformer.RunWithContext(context.WithValue(ctx, streamKey{}, i.stream))
}

// attach lets checks run, with the logger and the runner's values of ctx. It
// reports false if it has been called before.
func (i *Informer) attach(ctx context.Context) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.ctx != nil {
		return false
	}
	i.ctx, i.stopChecks = context.WithCancel(context.WithoutCancel(ctx))
	close(i.started)
	return true
}

// detach ends the informer's check, and withdraws its problems.
func (i *Informer) detach() {
	i.mu.Lock()
	i.stopChecks() // under the lock, so that no check starts during the wait
	i.mu.Unlock()
	i.checks.Wait()
	i.stream.problem.clear()
}

func (i *Informer) logContext() context.Context {
	i.mu.Lock()
	defer i.mu.Unlock()
	return cmp.Or(i.ctx, context.Background())
}

// Kind is the Go type of the cached objects, without its package.
func (i *Informer) Kind() string {
	name := i.HasSyncedChecker().Name()
	return name[strings.LastIndexAny(name, ". ")+1:]
}

// String names the resource and its namespace, or the kind if the tap has not seen
// a request yet.
func (i *Informer) String() string {
	if e := i.stream.currentEndpoint(); e != nil {
		return e.String()
	}
	return i.Kind()
}

// resourceName is like String, but without the namespace.
func (i *Informer) resourceName() string {
	if e := i.stream.currentEndpoint(); e != nil {
		resource, _ := resourceOf(&e.url)
		return resource.GroupResource().String()
	}
	return i.Kind()
}

// reflectorFailed sees what the tap cannot: objects that do not decode, and the
// errors of clients that are not tapped.
func (i *Informer) reflectorFailed(ctx context.Context, reflector *cache.Reflector, err error) {
	if ctx.Err() != nil {
		return // client-go would log the cancellation as an error
	}
	i.mu.Lock()
	if !apierrors.IsResourceExpired(err) && !apierrors.IsGone(err) && !errors.Is(err, io.EOF) {
		i.lastError = err
	}
	onError := i.onError
	i.mu.Unlock()
	onError(ctx, reflector, err)
}

// Problem returns the reason why requests for the informer are failing, or nil.
func (i *Informer) Problem() error {
	if err := cmp.Or(i.stream.problem.get().err, i.listProblem.get().err); err != nil || i.HasSynced() {
		return err
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if a := answerOf(i.lastError); a.code != 0 {
		return a
	} else if i.lastError != nil {
		return unreadableError{i.lastError}
	}
	return nil
}

// An unreadableError is a list that the server sent and the reflector rejected.
type unreadableError struct{ error }

// hasOwnProblem reports whether the informer is in trouble because of its
// resource, so that other informers may well be healthy.
func (i *Informer) hasOwnProblem() bool {
	err := i.Problem()
	_, unreadable := errors.AsType[unreadableError](err)
	return unreadable || answerOf(err).isAboutResource()
}

// Hurry makes an informer that is waiting to retry a request send it now.
func (i *Informer) Hurry() { i.stream.retryNow() }

func (i *Informer) storeVersion() string { return i.GetStore().LastStoreSyncResourceVersion() }

// clearStoreVersion is called just before the list of a rebuild. The store has a
// version again only when that list has replaced its contents, and there is no
// other way to tell when that has happened. It reports whether the store had one.
func (i *Informer) clearStoreVersion(ctx context.Context) (hadVersion bool) {
	// Events that the reflector has queued would set the version too.
	version, movedAt := i.storeVersion(), time.Now()
	poll(ctx, func() bool {
		if now := i.storeVersion(); now != version {
			version, movedAt = now, time.Now()
		}
		return !isBefore(version, i.LastSyncResourceVersion()) || time.Since(movedAt) >= drainTimeout
	})
	i.GetStore().Bookmark("")
	return version != ""
}

// poll reports whether done became true before ctx ended. Polling is the only way
// to follow a store's version: a bookmark reaches no event handler.
func poll(ctx context.Context, done func() bool) bool {
	backoff := wait.Backoff{Duration: 500 * time.Microsecond, Factor: 1.125, Steps: math.MaxInt, Cap: 50 * time.Millisecond}
	return backoff.DelayFunc().Until(ctx, true, true, func(context.Context) (bool, error) { return done(), nil }) == nil
}

// Interrupted returns the error of ctx, together with what was being waited for.
// The latter is kept as text only, so that a stop is not taken for a failure.
func Interrupted(ctx context.Context, waitingFor error) error {
	if waitingFor == nil {
		return ctx.Err()
	}
	return fmt.Errorf("%s: %w", waitingFor.Error(), ctx.Err())
}
