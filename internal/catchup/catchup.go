package catchup

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	// From about this many objects on, a list takes several round trips' time.
	largeStore = 2000

	firstPoll, lastPoll = 500 * time.Microsecond, 50 * time.Millisecond
)

var errUntapped = errors.New("its requests cannot be seen: build its client from the Operator's Config or from informers.Tap, " +
	"and have its ListWatch pass on the context (ListWithContextFunc, or code-generator v0.33 and later)")

// All returns once each informer reflects every write that was complete when the
// call began.
func All(ctx context.Context, informers []*Informer) error {
	if err := AwaitSync(ctx, informers, func(error) {}); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, i := range informers {
		// Without an election there is no predecessor, and the client may be a fake.
		if i.IsStopped() || !scope.HasElection(ctx) && i.endpoint.Load() == nil {
			continue
		}
		group.Go(func() error {
			if err := i.catchUp(ctx); err != nil {
				return fmt.Errorf("cannot catch up on %s: %w", i, err)
			}
			return nil
		})
	}
	return group.Wait()
}

func (i *Informer) catchUp(ctx context.Context) error {
	f, store := i.endpoint.Load(), i.GetStore()
	if f == nil {
		return errUntapped
	}
	if len(store.ListKeys()) < largeStore {
		return i.compare(ctx, f, nil)
	}

	present, err := f.list(ctx, url.Values{"limit": {"1"}}, func(string, string) {})
	if err != nil || present == "" {
		return i.compare(ctx, f, nil)
	}
	if atLeast(store.LastStoreSyncResourceVersion(), present) {
		return nil
	}
	return i.race(ctx, f, present)
}

// race takes the first of three proofs that a large store reflects the version
// present. Each is enough alone.
func (i *Informer) race(ctx context.Context, f *listEndpoint, present string) error {
	ctx, settle := context.WithCancel(ctx)
	var shortcuts sync.WaitGroup
	var proven atomic.Bool
	reach := func(version string) {
		for !atLeast(i.GetStore().LastStoreSyncResourceVersion(), version) {
			if !sleep.For(ctx, 2*firstPoll) {
				return
			}
		}
		proven.Store(true)
		settle()
	}

	// On a busy resource, the next change carries the store past the present.
	shortcuts.Go(func() { reach(present) })
	// On a quiet one, a replay takes about a second, whatever the size.
	shortcuts.Go(func() {
		if last, err := f.lastChange(ctx, i.GetStore().LastStoreSyncResourceVersion(), present); err == nil {
			reach(last)
		}
	})
	// Only the list always works. It is not another consistent read, which so soon
	// after the first would wait for up to 100 ms on the server.
	err := i.compare(ctx, f, url.Values{"resourceVersion": {present}, "resourceVersionMatch": {string(metav1.ResourceVersionMatchNotOlderThan)}})

	settle()
	if shortcuts.Wait(); proven.Load() {
		return nil
	}
	return err
}

// compare lists the collection, and waits for the store to match it. options
// apply to the first attempt only.
func (i *Informer) compare(ctx context.Context, f *listEndpoint, options url.Values) error {
	var reason error
	for backoff := newBackoff(0); ctx.Err() == nil; options = nil {
		g := &diff{store: i.GetStore()}
		var err error
		switch g.version, err = f.list(ctx, options, g.add); {
		case err == nil:
			if i.await(ctx, g) {
				return nil
			}
			reason = errors.New(g.String())
		case ctx.Err() == nil:
			reason = err
			klog.FromContext(ctx).Error(err, "Cannot list for catch-up", "resource", f.String())
			pause := backoff.Step()
			if answer, ok := errors.AsType[*refused](err); ok {
				pause = max(pause, answer.retryAfter)
			}
			sleep.For(ctx, pause)
		}
	}
	return Interrupted(ctx, reason)
}

// await reports whether g has closed. If not, ctx has ended or it takes a new list.
//
// It polls, since a store has no event for a bookmark, and a handler that is
// added to a running informer is first sent every object.
func (i *Informer) await(ctx context.Context, g *diff) bool {
	began, remindAfter := time.Now(), reminderInterval
	for !g.closed() && !i.IsStopped() {
		waited := time.Since(began)
		if waited >= remindAfter {
			remindAfter += reminderInterval
			klog.FromContext(ctx).Info("Waiting for the cache to catch up", "resource", i.String(), "reason", g.String())
			if !g.ordered() {
				return false
			}
		}
		if !sleep.For(ctx, min(max(firstPoll, waited/8), lastPoll)) {
			return false
		}
	}
	return true
}
