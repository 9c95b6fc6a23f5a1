package catchup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/tap"
)

const (
	// refusalGrace is how long a read waits for a resource that the server refuses or cannot
	// serve. An API server that has just started does both for a moment.
	refusalGrace = 3 * time.Second
	// maxReadWait is how long a read waits if the server has given no such reason.
	maxReadWait = 2 * time.Minute
	// silentListLimit is how long a first list may send nothing before it counts as a problem.
	silentListLimit = 5 * time.Second
	// recentFor is how long after the start of a check the changes since then count as recent.
	recentFor = time.Minute
)

var (
	errNoList   = errors.New("its first list has not arrived")
	errStopped  = errors.New("its informer has stopped")
	errUntapped = errors.New("its requests cannot be seen: build its client from the Operator's Config or from informers.Tap, " +
		"and have its ListWatch pass on the context (ListWithContextFunc, or code-generator v0.33 and later)")
)

// ErrRunTwice means that an informer was already running when it was started.
var ErrRunTwice = errors.New("the informer is run by something else: hand it to one cache only, and do not start its factory, or else use informers.Factory")

// An Informer is a shared informer that knows whether its store is current.
type Informer struct {
	cache.SharedIndexInformer

	// stream changes once for an informer of a Factory, when its real one has been found.
	stream atomic.Pointer[tap.Stream]
	// provedIn is the epoch of the latest proof, or nil.
	provedIn atomic.Pointer[tap.Epoch]
	// check is the latest, which may have ended.
	check atomic.Pointer[check]

	// ctx has the Runner's values. It may be read once started is closed.
	ctx              context.Context
	started, stopped chan struct{}
	checks           sync.WaitGroup
	// whyStopped may be read once stopped is closed.
	whyStopped error

	mu sync.Mutex
	// lastError is the last that the reflector reported.
	lastError error
}

// Wrap follows an informer that has not been started.
func Wrap(informer cache.SharedIndexInformer) *Informer {
	i := &Informer{SharedIndexInformer: informer, started: make(chan struct{}), stopped: make(chan struct{})}
	i.stream.Store(tap.NewStream())
	return i
}

// SetWatchErrorHandlerWithContext also lets [Informer.Problem] know what the tap cannot
// see: objects that do not decode, and the errors of a client that is not tapped.
func (i *Informer) SetWatchErrorHandlerWithContext(handler cache.WatchErrorHandlerWithContext) error {
	return i.SharedIndexInformer.SetWatchErrorHandlerWithContext(func(ctx context.Context, r *cache.Reflector, err error) {
		if ctx.Err() != nil {
			return // client-go would log the cancellation as an error
		}
		if !apierrors.IsResourceExpired(err) && !apierrors.IsGone(err) && !errors.Is(err, io.EOF) {
			i.mu.Lock()
			i.lastError = err
			i.mu.Unlock()
		}
		handler(ctx, r, err)
	})
}

// SetWatchErrorHandler is SetWatchErrorHandlerWithContext for a handler without a context.
func (i *Informer) SetWatchErrorHandler(handler cache.WatchErrorHandler) error {
	return i.SetWatchErrorHandlerWithContext(func(_ context.Context, r *cache.Reflector, err error) { handler(r, err) })
}

// Run is RunWithContext for a stop channel.
func (i *Informer) Run(stop <-chan struct{}) { i.RunWithContext(wait.ContextForChannel(stop)) }

// RunWithContext runs the informer. ctx must have the Runner's values, since that is where
// the informer learns of terms. Like client-go's, it returns at once if it has run before.
func (i *Informer) RunWithContext(ctx context.Context) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	marked := i.attach(ctx)
	if marked == nil {
		return
	}
	i.SharedIndexInformer.RunWithContext(marked)
	why := errStopped
	if ctx.Err() == nil {
		why = ErrRunTwice
	}
	stop()
	i.detach(why)
	i.stream.Load().Close()
}

// attach lets checks run under ctx, and returns a context that marks requests as the
// informer's. It returns nil if it has been called before.
func (i *Informer) attach(ctx context.Context) context.Context {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.ctx != nil {
		return nil
	}
	defer close(i.started)
	i.ctx = ctx
	return i.stream.Load().Attach(ctx)
}

// detach waits for the informer's check, once its context has ended.
func (i *Informer) detach(why error) {
	i.mu.Lock()
	i.whyStopped = why
	close(i.stopped) // under the lock, so that no check starts during the wait
	i.mu.Unlock()
	i.checks.Wait()
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// advance is the one decision on whether the store may be used. If it may, both results
// are nil. If it never will, there is an error. Otherwise advance starts what is needed,
// and returns a channel that is closed when it is worth asking again.
//
// A standby's store needs no proof, unless the caller insists.
func (i *Informer) advance(insist bool) (<-chan struct{}, error) {
	if !isClosed(i.started) {
		return i.started, nil
	}
	stream := i.stream.Load()
	epoch := stream.Epoch()
	if proved := i.provedIn.Load(); proved != nil && *proved == epoch {
		return nil, nil
	}

	switch synced := i.HasSyncedChecker().Done(); {
	case isClosed(i.stopped):
		return nil, i.whyStopped
	case !isClosed(synced):
		return synced, nil
	case epoch.Term == 0 && !insist:
		return nil, nil
	case !i.isTapped():
		return nil, i.requireTap()
	case stream.FirstListedIn(epoch):
		i.provedIn.Store(new(epoch))
		return nil, nil
	}

	// A check that is running may be for an earlier epoch. It still has repairs to finish,
	// and the next one starts when somebody asks again.
	i.mu.Lock()
	defer i.mu.Unlock()
	if c := i.check.Load(); c != nil && (!isClosed(c.done) || c.epoch == epoch) {
		return c.done, nil
	}
	if isClosed(i.stopped) || i.ctx.Err() != nil {
		return i.stopped, nil
	}
	c := &check{informer: i, stream: stream, epoch: epoch, began: time.Now(), versionAtStart: i.storeVersion(), done: make(chan struct{})}
	i.check.Store(c)
	i.checks.Go(func() {
		if c.run(i.ctx) == nil {
			i.provedIn.Store(&c.epoch)
			close(c.done)
		}
	})
	return c.done, nil
}

func (i *Informer) isTapped() bool {
	_, isTapped := i.stream.Load().Collection()
	return isTapped
}

// requireTap is for an informer that has synced. Without an election there is no
// predecessor, so nothing has to be proved and the client may be a fake.
func (i *Informer) requireTap() error {
	if !i.isTapped() && scope.HasElection(i.ctx) {
		return errUntapped
	}
	return nil
}

// await returns once advance is content. Each tick calls meanwhile, whose error ends the wait.
func (i *Informer) await(ctx context.Context, insist bool, tick <-chan time.Time, meanwhile func() error) error {
	for {
		progress, err := i.advance(insist)
		if progress == nil {
			return err
		}
		select {
		case <-progress:
		case <-i.stopped:
			return i.whyStopped
		case <-tick:
			if err := meanwhile(); err != nil {
				return err
			}
		case <-ctx.Done():
			return retry.Interrupted(ctx, i.waitingFor())
		}
	}
}

// Current reports whether the store may be read without a wait. It starts the proof
// if nobody has, and never blocks.
func (i *Informer) Current() bool {
	progress, err := i.advance(false)
	return progress == nil && err == nil
}

// Await returns nil once the informer has synced and, during a term, its store has every
// write that was complete at the win. It fails only if ctx ends, the informer stops, or
// there is an election and the tap cannot see the informer's requests.
func (i *Informer) Await(ctx context.Context) error {
	if !i.Current() {
		i.Hurry() // the caller may have just installed its CRD
		if err := i.await(ctx, false, nil, nil); err != nil {
			return err
		}
	}
	return i.requireTap() // a standby has to know that it could not lead
}

// BeforeRead is [Informer.Await] for a read of the store. If the server refuses the resource
// or cannot serve it, the wait may be long, so after a few seconds reads fail at once with the
// reason. That keeps one resource from tying up every worker. A read of an informer that has
// never synced is left to wait, because programs rely on that as they start.
func (i *Informer) BeforeRead(ctx context.Context) error {
	if i.Current() {
		return nil
	}
	giveUp := func() error {
		c := i.check.Load()
		if c == nil || isClosed(c.done) {
			return nil
		}
		if waited := time.Since(c.began); waited >= maxReadWait || waited >= refusalGrace && i.HasOwnProblem() {
			return i.waitingFor()
		}
		return nil
	}
	ticker := time.NewTicker(diagnosisInterval)
	defer ticker.Stop()
	err := giveUp()
	if err == nil {
		err = i.await(ctx, false, ticker.C, giveUp)
	}
	if err != nil {
		return fmt.Errorf("the cache of %s is not current: %w", i, err)
	}
	return nil
}

// waitingFor says why the store is not current yet.
func (i *Informer) waitingFor() error {
	c, problem := i.check.Load(), i.Problem()
	switch {
	case c == nil:
		return cmp.Or(problem, errNoList)
	case problem == nil:
		return c.status()
	}
	return fmt.Errorf("%w: %w", c.status(), problem)
}

// Problem returns the reason why requests for the informer are failing, or nil.
func (i *Informer) Problem() error {
	if err := i.stream.Load().Problem(); err != nil || i.HasSynced() {
		return err
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if a := tap.AnswerOf(i.lastError); a.Code != 0 {
		return a
	} else if i.lastError != nil {
		return unreadableError{i.lastError}
	}
	return nil
}

// An unreadableError is a list that the server sent and the reflector rejected.
type unreadableError struct{ error }

// HasOwnProblem reports whether the informer is in trouble because of its resource, so that
// other informers may well be healthy.
func (i *Informer) HasOwnProblem() bool {
	err := i.Problem()
	if err == nil {
		return !i.HasSynced() && i.stream.Load().Activity().SilentFor >= silentListLimit
	}
	_, isUnreadable := errors.AsType[unreadableError](err)
	return isUnreadable || tap.AnswerOf(err).IsAboutResource()
}

// isMissing reports whether the informer is waiting for its resource to be installed.
func (i *Informer) isMissing() bool {
	return !i.HasSynced() && tap.AnswerOf(i.Problem()).Code == http.StatusNotFound
}

// Hurry makes an informer that is waiting to retry a request send it now.
func (i *Informer) Hurry() {
	// A list that is kept back for the win is for the check to let go.
	if stream := i.stream.Load(); !stream.Activity().Holding {
		stream.Hurry()
	}
}

// IsRecent reports whether a check began within the last minute, and the store received the
// given version of an object after that. It is for ordering work, and is false for versions
// that cannot be compared.
func (i *Informer) IsRecent(resourceVersion string) bool {
	c := i.check.Load()
	return c != nil && time.Since(c.began) < recentFor && tap.IsBefore(c.versionAtStart, resourceVersion)
}

func (i *Informer) storeVersion() string { return i.GetStore().LastStoreSyncResourceVersion() }

// Kind is the Go type of the cached objects, without its package.
func (i *Informer) Kind() string {
	name := i.HasSyncedChecker().Name()
	return name[strings.LastIndexAny(name, ". ")+1:]
}

// Namespace is empty for all namespaces, and until the tap has seen a request.
func (i *Informer) Namespace() string {
	collection, _ := i.stream.Load().Collection()
	return collection.Namespace
}

// String names the resource and its namespace, or the kind if the tap has seen no request.
func (i *Informer) String() string {
	if collection, ok := i.stream.Load().Collection(); ok {
		return collection.String()
	}
	return i.Kind()
}
