package informers

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

const (
	// Discovery is read this often. That is the only way to follow an aggregated
	// API, or a CRD that we may not watch.
	discoveryInterval = 10 * time.Second

	// Discovery follows a change to a CRD with a short delay, so after each change it
	// is read several times in quick succession.
	quickInterval = 400 * time.Millisecond
	quickChecks   = 5

	// A resource counts as removed only if it is missing this many times in a row,
	// because one API server of several can lag behind the others.
	missesForRemoval = 3
)

// WhileServed returns a condition for [lifecycle.Runner.Group] that holds while the
// API server serves resource. An error or an outage does not change the answer.
//
// With permission to watch the resource's CustomResourceDefinition, it notices a
// change within about a second. Without it, and for an aggregated API, that takes
// up to about ten seconds.
func WhileServed(cfg *rest.Config, resource schema.GroupVersionResource) lifecycle.Condition {
	return func(ctx context.Context, report func(error)) error {
		if cfg == nil || resource.Version == "" || resource.Resource == "" {
			return fmt.Errorf("%w: informers.WhileServed needs a config, and a resource with a version and a plural name: got %q", lifecycle.ErrUsage, resource)
		}
		discoveryClient, err := discovery.NewDiscoveryClientForConfig(cfg)
		if err != nil {
			return err
		}
		metadataClient, err := metadata.NewForConfig(cfg)
		if err != nil {
			return err
		}

		changed := make(chan struct{}, 1)
		done := lifecycle.Go(ctx, "watch", func(ctx context.Context) error {
			watchDefinition(ctx, metadataClient, resource.GroupResource(), changed)
			return nil
		})
		followDiscovery(ctx, discoveryClient.RESTClient(), resource, changed, report)
		<-done
		return nil
	}
}

// followDiscovery reports whether resource is served, until ctx ends.
func followDiscovery(ctx context.Context, client rest.Interface, resource schema.GroupVersionResource, changed <-chan struct{}, report func(error)) {
	name := path.Join(resource.GroupVersion().String(), resource.Resource)
	var holds bool
	var misses, quickChecksLeft int
	for {
		switch served, err := isServed(ctx, client, resource); {
		case ctx.Err() != nil:
			return
		case err != nil:
			if misses = 0; !holds {
				report(fmt.Errorf("cannot tell whether %s is served: %w", name, err))
			}
		case served:
			holds, misses = true, 0
			report(nil)
		case holds && misses+1 < missesForRemoval:
			misses++
		default:
			holds, misses = false, 0
			report(errors.New(name + " is not served"))
		}

		pause := discoveryInterval
		if quickChecksLeft > 0 || misses > 0 {
			pause, quickChecksLeft = quickInterval, max(0, quickChecksLeft-1)
		}
		if !sleep.For(ctx, quickInterval) {
			return
		}
		select {
		case <-changed:
			quickChecksLeft = quickChecks
		case <-time.After(pause - quickInterval):
		case <-ctx.Done():
		}
	}
}

func isServed(ctx context.Context, client rest.Interface, resource schema.GroupVersionResource) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, discoveryInterval)
	defer cancel()
	prefix := "/apis"
	if resource.Group == "" {
		prefix = "/api"
	}
	var list metav1.APIResourceList
	switch err := client.Get().AbsPath(prefix, resource.Group, resource.Version).Do(ctx).Into(&list); {
	case apierrors.IsNotFound(err):
		return false, nil
	case err != nil:
		return false, err
	}
	return slices.ContainsFunc(list.APIResources, func(r metav1.APIResource) bool { return r.Name == resource.Resource }), nil
}

// watchDefinition signals each change to the resource's CRD. The signals only make
// discovery be read sooner, so a failed watch is simply tried again later.
func watchDefinition(ctx context.Context, client metadata.Interface, resource schema.GroupResource, changed chan<- struct{}) {
	definitions := client.Resource(schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"})
	opts := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", resource.String()).String()}
	for {
		pause := time.Second
		w, err := definitions.Watch(ctx, opts)
		switch {
		case apierrors.IsForbidden(err):
			pause = 5 * time.Minute
		case err != nil:
			pause = discoveryInterval
		default:
			for event := range w.ResultChan() { // ctx closes it
				if event.Type == watch.Error {
					pause = discoveryInterval
					break
				}
				select {
				case changed <- struct{}{}:
				default:
				}
			}
			w.Stop()
		}
		if !sleep.For(ctx, pause) {
			return
		}
	}
}
