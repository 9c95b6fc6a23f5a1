package informers

import (
	"context"
	"fmt"
	"path"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

// Only discovery decides whether a resource is served, because that also covers
// built-in and aggregated APIs. The watch of the resource's definition only says when
// to ask.
const (
	// discoveryInterval is the longest time between two discovery requests.
	discoveryInterval = 10 * time.Second

	// Discovery lags behind the definition. So after the definition has changed, it is
	// asked every quickInterval for quickPeriod, or until the two agree.
	quickInterval = 200 * time.Millisecond
	quickPeriod   = 5 * time.Second

	// removalGrace is how long a resource must be missing to count as removed, unless
	// the deletion of its definition was seen. An API server that is starting can deny
	// for a moment that a resource exists.
	removalGrace = 3 * time.Second

	// The watch is reopened after rewatchDelay, or forbiddenDelay if it was forbidden.
	rewatchDelay   = 2 * time.Second
	forbiddenDelay = 5 * time.Minute
)

var definitions = schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}

// WhileServed returns a condition that holds while the API server serves resource.
// Pass it to [lifecycle.Runner.Group].
//
// It asks the discovery API every ten seconds. With the right to watch the resource's
// CustomResourceDefinition, it also asks as soon as that changes. Without that right, and
// for an aggregated API, it takes up to ten seconds to notice a change, and three more for
// a removal. Only the server's answer that the resource does not exist counts as a
// removal. An error or an outage changes nothing.
func WhileServed(cfg *rest.Config, resource schema.GroupVersionResource) lifecycle.Condition {
	return func(ctx context.Context, report func(error)) error {
		if cfg == nil || resource.Version == "" || resource.Resource == "" {
			return fmt.Errorf("cannot wait for the resource %q: pass a config, a version and the resource's plural name", resource)
		}
		discoveryClient, err := discovery.NewDiscoveryClientForConfig(cfg)
		if err != nil {
			return err
		}
		metadataClient, err := metadata.NewForConfig(cfg)
		if err != nil {
			return err
		}
		c := &servedCondition{resource: resource, discovery: discoveryClient.RESTClient(), events: make(chan watch.EventType)}
		var watching sync.WaitGroup
		defer watching.Wait()
		watching.Go(func() { c.watchDefinition(ctx, metadataClient.Resource(definitions)) })
		c.poll(ctx, report)
		return nil
	}
}

type servedCondition struct {
	resource  schema.GroupVersionResource
	discovery rest.Interface
	events    chan watch.EventType
}

func (c *servedCondition) String() string {
	return c.resource.GroupResource().String() + " at version " + c.resource.Version
}

func (c *servedCondition) poll(ctx context.Context, report func(error)) {
	var (
		holds, deleted          bool
		changedAt, missingSince time.Time
	)
	for {
		served, err := c.isServed(ctx)
		if err != nil || served {
			missingSince = time.Time{}
		} else if missingSince.IsZero() {
			missingSince = time.Now()
		}
		recentChange := time.Since(changedAt) < quickPeriod

		pause := discoveryInterval
		switch {
		case ctx.Err() != nil:
			return
		case err != nil && holds:
			klog.FromContext(ctx).V(2).Info("Discovery failed, so the resource still counts as served", "resource", c.String(), "err", err)
		case err != nil:
			report(fmt.Errorf("cannot tell whether %s is served: %w", c, err))
		case served:
			holds = true
			report(nil)
		case holds && (!deleted || !recentChange) && time.Since(missingSince) < removalGrace:
			pause = removalGrace / 3
		default:
			holds = false
			report(fmt.Errorf("%s is not served", c))
		}
		if recentChange && holds == deleted {
			pause = quickInterval
		}

		select {
		case event := <-c.events:
			changedAt, deleted = time.Now(), event == watch.Deleted
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

func (c *servedCondition) isServed(ctx context.Context) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, discoveryInterval)
	defer cancel()
	root := "/apis"
	if c.resource.Group == "" {
		root = "/api"
	}
	var list metav1.APIResourceList
	err := c.discovery.Get().AbsPath(path.Join(root, c.resource.Group, c.resource.Version)).Do(ctx).Into(&list)
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return slices.ContainsFunc(list.APIResources, func(r metav1.APIResource) bool { return r.Name == c.resource.Resource }), err
}

// watchDefinition passes on the events of the resource's definition until ctx ends.
func (c *servedCondition) watchDefinition(ctx context.Context, client metadata.ResourceInterface) {
	named := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", c.resource.GroupResource().String()).String()}
	for logged := false; ; {
		pause := rewatchDelay
		w, err := client.Watch(ctx, named)
		switch {
		case err == nil:
			c.forward(ctx, w)
		case apierrors.IsForbidden(err):
			if pause = forbiddenDelay; !logged {
				logged = true
				klog.FromContext(ctx).Info("Cannot watch CustomResourceDefinitions, so polling discovery instead", "resource", c.String(), "interval", discoveryInterval)
			}
		}
		if !sleep.For(ctx, pause) {
			return
		}
	}
}

func (c *servedCondition) forward(ctx context.Context, w watch.Interface) {
	defer w.Stop()
	for event := range w.ResultChan() { // which is closed when ctx ends
		if event.Type == watch.Error {
			return
		}
		select {
		case c.events <- event.Type:
		case <-ctx.Done():
			return
		}
	}
}
