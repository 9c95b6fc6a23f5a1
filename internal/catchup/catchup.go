package catchup

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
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
	identity, _ := lifecycle.Leading(ctx)
	errs := make([]error, len(informers))
	var group sync.WaitGroup
	for n, i := range informers {
		// Without an election there is no predecessor, and the client may be a fake.
		if !i.IsStopped() && (identity != "" || i.feed.Load() != nil) {
			group.Go(func() {
				if err := i.catchUp(ctx); err != nil {
					errs[n] = fmt.Errorf("cannot catch up on %s: %w", i, err)
				}
			})
		}
	}
	group.Wait()
	return errors.Join(errs...)
}

func (i *Informer) catchUp(ctx context.Context) error {
	f, store := i.feed.Load(), i.GetStore()
	if f == nil {
		return errUntapped
	}
	if len(store.ListKeys()) < largeStore {
		return i.compare(ctx, f, nil)
	}

	// A large collection is seldom quiet. Its next change carries the store past
	// the present version, often long before a full list could arrive.
	present, err := f.list(ctx, url.Values{"limit": {"1"}}, func(string, string) {})
	if err != nil || present == "" {
		return i.compare(ctx, f, nil)
	}
	reached := func() bool { return atLeast(store.LastStoreSyncResourceVersion(), present) }
	if reached() {
		return nil
	}

	ctx, cancel := context.WithCancel(ctx)
	var shortcut sync.WaitGroup
	defer shortcut.Wait()
	defer cancel()
	shortcut.Go(func() {
		for !reached() && sleep(ctx, 2*firstPoll) {
		}
		cancel()
	})
	// A second consistent read so soon would wait for up to 100 ms on the server.
	err = i.compare(ctx, f, url.Values{"resourceVersion": {present}, "resourceVersionMatch": {string(metav1.ResourceVersionMatchNotOlderThan)}})
	if reached() {
		return nil
	}
	return err
}

// compare lists the collection, and waits for the store to match it. options
// apply to the first attempt only.
func (i *Informer) compare(ctx context.Context, f *feed, options url.Values) error {
	var reason error
	for backoff := firstRetry; ctx.Err() == nil; backoff, options = min(2*backoff, lastRetry), nil {
		g := &gap{store: i.GetStore()}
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
			pause := backoff
			if refused, ok := errors.AsType[*listRefused](err); ok {
				pause = max(pause, refused.retryAfter)
			}
			sleep(ctx, pause)
		}
	}
	return Interrupted(ctx, reason)
}

// await reports whether g has closed. If not, ctx has ended or it takes a new list.
//
// It polls, since a store has no event for a bookmark, and a handler that is
// added to a running informer is first sent every object.
func (i *Informer) await(ctx context.Context, g *gap) bool {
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
		if !sleep(ctx, min(max(firstPoll, waited/8), lastPoll)) {
			return false
		}
	}
	return true
}
