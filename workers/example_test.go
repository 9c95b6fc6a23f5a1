package workers_test

import (
	"context"
	"fmt"

	"k8s.io/client-go/util/workqueue"

	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/workers"
)

func Example() {
	r := lifecycle.New(lifecycle.Options{})
	r.Lead("mirror", func(ctx context.Context) error {
		queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[string]())
		queue.Add("default/settings")

		return workers.Run(ctx, queue, 4, func(ctx context.Context, key string) error {
			r.Stop("an upgrade")
			fmt.Println("finished", key)
			return ctx.Err()
		})
	})
	fmt.Println("error:", r.Run(context.Background()))
	// Output:
	// finished default/settings
	// error: <nil>
}
