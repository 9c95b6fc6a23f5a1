package ctrlruntime_test

import (
	"context"
	"fmt"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/lifecycle"
)

// An operator passes its own config and options, sets up its controllers as
// before, and ends in Main. This one does without a cluster.
func Example() {
	mgr, err := ctrlruntime.NewManager(&rest.Config{}, manager.Options{Metrics: server.Options{BindAddress: "0"}}, stepdown.Options{})
	if err != nil {
		lifecycle.Exit(err)
	}
	err = mgr.Add(manager.RunnableFunc(func(ctx context.Context) error {
		fmt.Println("working")
		mgr.Operator().Stop("the example is over")
		<-ctx.Done()
		fmt.Println("stopped")
		return nil
	}))
	if err != nil {
		lifecycle.Exit(err)
	}
	fmt.Println("error:", mgr.Start(context.Background()))
	// Output:
	// working
	// stopped
	// error: <nil>
}
