package informers_test

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	kubeinformers "k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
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
