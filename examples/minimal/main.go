// Command minimal is a whole operator. While it leads, it deletes the ConfigMaps
// in its namespace that have the label example.com/expired.
package main

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/lifecycle"
)

func main() {
	opts := stepdown.Options{Name: "minimal"} // the name of the Lease
	opts.ParseFlags()
	op, err := stepdown.New(opts)
	if err != nil {
		lifecycle.Exit(err)
	}
	client := kubernetes.NewForConfigOrDie(op.Config) // can write only while this replica leads
	op.Lead("sweep", sweeper(client, op.Namespace))   // runs only on the leader
	op.Main(context.Background())                     // handles signals, serves metrics and probes, and exits
}

func sweeper(client kubernetes.Interface, namespace string) func(context.Context) error {
	expired := metav1.ListOptions{LabelSelector: "example.com/expired"}
	return func(ctx context.Context) error {
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			if err := client.CoreV1().ConfigMaps(namespace).DeleteCollection(lifecycle.Finishing(ctx), metav1.DeleteOptions{}, expired); err != nil {
				runtime.HandleErrorWithContext(ctx, err, "Cannot sweep")
			}
		}, 10*time.Second)
		return nil
	}
}
