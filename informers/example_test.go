package informers_test

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	kubeinformers "k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/workers"
)

func Example() {
	// In a cluster: kubernetes.NewForConfigOrDie(op.Config).
	client := fake.NewClientset(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "worker-0"}})
	nodes := kubeinformers.NewSharedInformerFactory(client, 0).Core().V1().Nodes()

	r := lifecycle.New(lifecycle.Options{})
	r.Cache("nodes", informers.Required(nodes.Informer()))
	r.Init("census", func(context.Context) error {
		defer r.Stop("the census is done")
		all, err := nodes.Lister().List(labels.Everything())
		for _, node := range all {
			fmt.Println(node.Name)
		}
		return err
	})
	fmt.Println("error:", r.Run(context.Background()))
	// Output:
	// worker-0
	// error: <nil>
}

// control is a write loop with a queue. The queue and its handler last for one term, so a
// standby holds nothing but its cache.
func control(informer cache.SharedIndexInformer, handle func(context.Context, cache.ObjectName) error) func(context.Context) error {
	return func(ctx context.Context) error {
		queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[cache.ObjectName]())
		add := func(object any) {
			if name, err := cache.DeletionHandlingObjectToName(object); err == nil {
				queue.Add(name)
			}
		}
		handler, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc: add, UpdateFunc: func(_, object any) { add(object) }, DeleteFunc: add,
		})
		if err != nil {
			return err
		}
		return errors.Join(workers.Run(ctx, queue, 1, handle), informer.RemoveEventHandler(handler))
	}
}

func Example_workQueue() {
	client := fake.NewClientset(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "worker-0"}})
	factory := kubeinformers.NewSharedInformerFactory(client, 0)
	nodes := factory.Core().V1().Nodes().Informer() // at startup, so that a standby fills it

	r := lifecycle.New(lifecycle.Options{})
	r.Cache("informers", informers.Factory(factory))
	r.Lead("nodes", control(nodes, func(_ context.Context, name cache.ObjectName) error {
		fmt.Println("reconciling", name)
		r.Stop("the example is over")
		return nil
	}))
	fmt.Println("error:", r.Run(context.Background()))
	// Output:
	// reconciling worker-0
	// error: <nil>
}
