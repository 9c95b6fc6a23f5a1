// Command per-namespace runs a group for each namespace that has a label. Each
// group has an informer for its own namespace, and deletes the ConfigMaps there that
// have the label example.com/expired.
package main

import (
	"context"
	"flag"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	kubeinformers "k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
)

func main() {
	opts := stepdown.Options{Name: "per-namespace"}
	selector := flag.String("selector", "example.com/tenant", "The label selector of the namespaces.")
	opts.ParseFlags()
	op, err := stepdown.New(opts)
	if err != nil {
		lifecycle.Exit(err)
	}
	client := kubernetes.NewForConfigOrDie(op.Config)
	namespaces := kubeinformers.NewSharedInformerFactoryWithOptions(client, 0, matching(*selector)).Core().V1().Namespaces().Informer()
	op.Cache("namespaces", informers.Required(namespaces))

	// This loop runs on every replica, so that a standby has each group's cache too.
	op.Background("tenants", func(ctx context.Context) error {
		running := sets.New[string]()
		return onChange(ctx, namespaces, func() {
			wanted := sets.New(namespaces.GetStore().ListKeys()...)
			for namespace := range wanted.Difference(running) {
				if op.Group("tenant-"+namespace, nil, tenant(client, namespace)) == nil { // it logs its error
					running.Insert(namespace)
				}
			}
			for namespace := range running.Difference(wanted) {
				if op.StopGroup(ctx, "tenant-"+namespace) == nil {
					running.Delete(namespace)
				}
			}
		})
	})
	op.Main(context.Background())
}

// tenant returns the setup function of one namespace's group.
func tenant(client kubernetes.Interface, namespace string) func(context.Context, *lifecycle.Group) error {
	return func(_ context.Context, g *lifecycle.Group) error {
		factory := kubeinformers.NewSharedInformerFactoryWithOptions(client, 0, kubeinformers.WithNamespace(namespace), matching("example.com/expired"))
		expired := factory.Core().V1().ConfigMaps()
		g.Cache("configmaps", informers.Required(expired.Informer()))
		g.Lead("sweep", func(ctx context.Context) error {
			wait.UntilWithContext(ctx, func(ctx context.Context) {
				configMaps, _ := expired.Lister().List(labels.Everything()) // a lister cannot fail
				for _, configMap := range configMaps {
					unchanged := metav1.NewRVDeletionPrecondition(configMap.ResourceVersion)
					if err := client.CoreV1().ConfigMaps(namespace).Delete(ctx, configMap.Name, *unchanged); err != nil && ctx.Err() == nil {
						runtime.HandleErrorWithContext(ctx, err, "Cannot sweep", "name", configMap.Name)
					}
				}
			}, time.Second)
			return nil
		})
		return nil
	}
}

func matching(selector string) kubeinformers.SharedInformerOption {
	return kubeinformers.WithTweakListOptions(func(o *metav1.ListOptions) { o.LabelSelector = selector })
}

// onChange calls sync after objects have been added or deleted, until ctx ends.
func onChange(ctx context.Context, informer cache.SharedIndexInformer, sync func()) error {
	changed := make(chan struct{}, 1)
	notify := func(any) {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	if _, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: notify, DeleteFunc: notify}); err != nil {
		return err
	}
	for {
		select {
		case <-changed:
			sync()
		case <-ctx.Done():
			return nil
		}
	}
}
