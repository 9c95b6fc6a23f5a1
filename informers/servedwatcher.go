package informers

import (
	"context"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/retry"
	"github.com/stepdown/stepdown/internal/sleep"
)

// forbiddenDelay is how long a watcher waits before it tries a forbidden watch again.
const forbiddenDelay = 5 * time.Minute

var definitions = schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}

// watchers has the watcher of each config that a running condition uses. Two configs
// share none, because nothing says whether they have the same credentials.
//
// Its lock guards all watchers and their conditions too. It is never held during a request.
var watchers = struct {
	sync.Mutex
	byConfig map[*rest.Config]*servedWatcher
}{byConfig: map[*rest.Config]*servedWatcher{}}

// A servedWatcher does the requests for any number of conditions. It runs from when the
// first of them joins until the last has left.
type servedWatcher struct {
	// wake asks for a round of discovery.
	wake       chan struct{}
	stop       func()
	conditions sets.Set[*servedCondition]
}

// join has c updated until it leaves. ctx supplies only the logger.
func (c *servedCondition) join(ctx context.Context, cfg *rest.Config) (err error) {
	watchers.Lock()
	defer watchers.Unlock()
	w := watchers.byConfig[cfg]
	if w == nil {
		if w, err = startWatcher(klog.FromContext(ctx), cfg); err != nil {
			return err
		}
		watchers.byConfig[cfg] = w
	}
	w.conditions.Insert(c)
	w.askSoon()
	return nil
}

func (c *servedCondition) leave(cfg *rest.Config) {
	watchers.Lock()
	w := watchers.byConfig[cfg]
	if w.conditions.Delete(c).Len() == 0 {
		delete(watchers.byConfig, cfg)
		defer w.stop() // which waits for goroutines that take the lock
	}
	watchers.Unlock()
}

func startWatcher(logger klog.Logger, cfg *rest.Config) (*servedWatcher, error) {
	discoverer, err := newDiscoverer(cfg)
	if err != nil {
		return nil, err
	}
	client, err := metadata.NewForConfigAndClient(cfg, discoverer.client)
	if err != nil {
		return nil, err
	}

	ctx, cancel := context.WithCancel(klog.NewContext(context.Background(), logger))
	var running sync.WaitGroup
	w := &servedWatcher{wake: make(chan struct{}, 1), stop: func() { cancel(); running.Wait() }, conditions: sets.New[*servedCondition]()}
	running.Go(func() { w.poll(ctx, discoverer) })
	running.Go(func() { w.watchDefinitions(ctx, client.Resource(definitions)) })
	return w, nil
}

func (w *servedWatcher) askSoon() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// poll asks discovery about all conditions at once, as often as the most urgent one wants.
func (w *servedWatcher) poll(ctx context.Context, discoverer *discoverer) {
	var backoff retry.Backoff
	for pause := discoveryInterval; ; {
		select {
		case <-w.wake:
		case <-time.After(pause - quickInterval):
		case <-ctx.Done():
			return
		}

		versions := sets.New[schema.GroupVersion]()
		watchers.Lock()
		for c := range w.conditions {
			versions.Insert(c.resource.GroupVersion())
		}
		watchers.Unlock()
		answers := discoverer.discover(ctx, versions)

		pause = discoveryInterval
		undecided := false
		watchers.Lock()
		for c := range w.conditions {
			// A condition that has joined meanwhile may have no answer. It has asked for the next round.
			if answer, ok := answers[c.resource.GroupVersion()]; ok {
				pause = min(pause, c.update(answer))
				undecided = undecided || answer.err != nil && !c.holds
			}
		}
		watchers.Unlock()

		if undecided { // a failure keeps a group from starting
			pause = min(pause, backoff.Next())
		} else {
			backoff = retry.Backoff{}
		}
		sleep.For(ctx, quickInterval)
	}
}

// watchDefinitions tells the conditions of changes to their definitions, until ctx ends.
func (w *servedWatcher) watchDefinitions(ctx context.Context, client metadata.ResourceInterface) {
	// The definitions that exist already are of no interest, and can be megabytes.
	opts := metav1.ListOptions{SendInitialEvents: new(false), ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan}
	logForbidden := sync.OnceFunc(func() {
		klog.FromContext(ctx).Info("Cannot watch CustomResourceDefinitions, so polling discovery instead", "interval", discoveryInterval)
	})
	for backoff := (retry.Backoff{}); backoff.Wait(ctx); {
		switch events, err := client.Watch(ctx, opts); {
		case err == nil:
			opened := time.Now()
			w.askSoon() // for whatever has changed while there was no watch
			w.forward(events)
			if time.Since(opened) >= discoveryInterval {
				backoff = retry.Backoff{}
			}
		case apierrors.IsInvalid(err): // the server has streaming lists turned off
			opts = metav1.ListOptions{}
		case apierrors.IsForbidden(err):
			logForbidden()
			sleep.For(ctx, forbiddenDelay)
		}
	}
}

func (w *servedWatcher) forward(events watch.Interface) {
	defer events.Stop()
	for event := range events.ResultChan() { // which is closed when its context ends
		definition, ok := event.Object.(metav1.Object)
		if !ok { // an error
			return
		}
		watchers.Lock()
		for c := range w.conditions {
			if c.definition == definition.GetName() {
				c.changedAt, c.deleted = time.Now(), event.Type == watch.Deleted
				w.askSoon()
			}
		}
		watchers.Unlock()
	}
}
