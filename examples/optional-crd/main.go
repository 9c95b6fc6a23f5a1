// Command optional-crd works with a CustomResourceDefinition that may not be
// installed. While the cluster serves widgets, the leader puts the label
// example.com/seen on each widget in its namespace.
package main

import (
	"context"
	"flag"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/workers"
)

func main() {
	opts := stepdown.Options{Name: "optional-crd"}
	apiGroup := flag.String("api-group", "example.com", "The API group of the widgets.")
	opts.ParseFlags()
	op, err := stepdown.New(opts)
	if err != nil {
		lifecycle.Exit(err)
	}
	client := dynamic.NewForConfigOrDie(op.Config)
	widgets := schema.GroupVersionResource{Group: *apiGroup, Version: "v1", Resource: "widgets"}
	unseen := func(o *metav1.ListOptions) { o.LabelSelector = "!example.com/seen" }

	// The function runs each time the definition is installed, so it makes a new informer.
	err = op.Group("widgets", informers.WhileServed(op.Config, widgets), func(_ context.Context, g *lifecycle.Group) error {
		informer := dynamicinformer.NewFilteredDynamicInformer(client, widgets, op.Namespace, 0, nil, unseen).Informer()
		g.Cache("cache", informers.Required(informer))
		g.Lead("label", labeller(informer, client.Resource(widgets).Namespace(op.Namespace)))
		return nil
	})
	if err != nil {
		lifecycle.Exit(err)
	}
	op.Main(context.Background())
}

func labeller(informer cache.SharedIndexInformer, widgets dynamic.ResourceInterface) func(context.Context) error {
	seen := []byte(`{"metadata":{"labels":{"example.com/seen":"true"}}}`)
	return func(ctx context.Context) error {
		queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[string]())
		defer queue.ShutDown()
		handler, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc: func(widget any) { queue.Add(widget.(metav1.Object).GetName()) },
		})
		if err != nil {
			return err
		}
		defer informer.RemoveEventHandler(handler) //nolint:errcheck // fails only for another informer's handler

		return workers.Run(ctx, queue, 2, func(ctx context.Context, name string) error {
			_, err := widgets.Patch(ctx, name, types.MergePatchType, seen, metav1.PatchOptions{})
			if apierrors.IsNotFound(err) {
				return nil
			}
			return err
		})
	}
}
