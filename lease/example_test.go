package lease_test

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/stepdown/stepdown/lease"
)

func Example() {
	ctx := context.Background()
	cfg, stop := lease.StartCluster() // in a program, rest.InClusterConfig
	defer stop()

	elector, err := lease.New(cfg, lease.Options{Namespace: "ns", Name: "my-operator", Profile: lease.Kubernetes})
	if err != nil {
		panic(err)
	}
	defer elector.Close(ctx)

	term, err := elector.Campaign(ctx)
	if err != nil {
		panic(err)
	}
	term.Open()
	fmt.Println("leading:", elector.Status().Leading)

	// Work goes here, until it is done or term.Lost() is closed.

	if err := term.Release(ctx); err != nil {
		panic(err)
	}
	fmt.Println(term.Err())
	// Output:
	// leading: true
	// the lease was released
}

func ExampleElector_Guard() {
	ctx := context.Background()
	cfg, stop := lease.StartCluster() // in a program, rest.InClusterConfig
	defer stop()

	elector, err := lease.New(cfg, lease.Options{Namespace: "ns", Name: "my-operator"})
	if err != nil {
		panic(err)
	}
	client := corev1client.NewForConfigOrDie(elector.Guard(cfg))

	_, err = client.ConfigMaps("ns").Create(ctx, &corev1.ConfigMap{}, metav1.CreateOptions{})
	if refused, ok := errors.AsType[*lease.RefusedError](err); ok {
		fmt.Println(refused.Reason)
	}
	// Output: this process has not been elected
}
