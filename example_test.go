package stepdown_test

import (
	"context"
	"fmt"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/metricsserver"
)

// An operator sets only Name, calls AddFlags, and ends in Main. This one does
// without a cluster, and so without an election.
func Example() {
	op, err := stepdown.New(stepdown.Options{
		Name:        "my-operator",
		Config:      &rest.Config{},
		LeaderElect: new(false),
		Metrics:     metricsserver.Options{MetricsAddress: "127.0.0.1:0", ProbeAddress: "127.0.0.1:0"},
	})
	if err != nil {
		lifecycle.Exit(err)
	}
	op.Lead("rollout", func(ctx context.Context) error {
		fmt.Println("phase:", op.Status().Phase)
		op.Stop("the example is over")
		<-ctx.Done()
		fmt.Println("phase:", op.Status().Phase)
		return nil
	})
	fmt.Println("error:", op.Run(context.Background()))
	// Output:
	// phase: leading
	// phase: stopping
	// error: <nil>
}
