package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

// The write loop is registered first, and still starts last and stops first.
func Example() {
	r := lifecycle.New(lifecycle.Options{})
	r.Lead("rollout", func(ctx context.Context) error {
		fmt.Println("rollout is working")
		r.Stop("the config changed")
		<-ctx.Done()
		fmt.Println("rollout has stopped")
		return nil
	})
	r.Serve("metrics", func(ctx context.Context, report func(error)) error {
		fmt.Println("metrics are served")
		report(nil)
		<-ctx.Done()
		fmt.Println("metrics have stopped")
		return nil
	})
	fmt.Println("error:", r.Run(context.Background()))
	// Output:
	// metrics are served
	// rollout is working
	// rollout has stopped
	// metrics have stopped
	// error: <nil>
}

// A group can be added and stopped while the process runs, and Status says what it is
// doing.
func ExampleRunner_Group() {
	r := lifecycle.New(lifecycle.Options{})
	working := make(chan struct{})
	setup := func(_ context.Context, g *lifecycle.Group) error {
		g.Lead("sync", func(ctx context.Context) error {
			close(working)
			<-ctx.Done()
			fmt.Println("sync has stopped")
			return nil
		})
		return nil
	}

	r.Background("tenants", lifecycle.Task(func(ctx context.Context) error {
		defer r.Stop("the example is over")
		if err := r.Group("tenant-a", nil, setup); err != nil {
			return err
		}
		<-working
		for _, g := range r.Status().Groups {
			fmt.Println(g.Name, "is", g.State)
		}
		return r.StopGroup(ctx, "tenant-a")
	}))
	fmt.Println("error:", r.Run(context.Background()))
	// Output:
	// tenant-a is leading
	// sync has stopped
	// error: <nil>
}

// Leader init loads what only a leader needs, and starts loops from it.
func ExampleGo() {
	r := lifecycle.New(lifecycle.Options{})
	r.Init("payload", func(ctx context.Context) error {
		for _, component := range []string{"dns", "ingress"} {
			lifecycle.Go(ctx, component, func(ctx context.Context) error {
				if component == "ingress" {
					return errors.New("the manifest is invalid")
				}
				<-ctx.Done()
				return nil
			})
		}
		return nil
	})
	fmt.Println(r.Run(context.Background()))
	// Output: payload/ingress: the manifest is invalid
}

func ExampleFinishing() {
	writeStatus := func(ctx context.Context) error {
		fmt.Println("final status written, context error:", ctx.Err())
		return nil
	}

	r := lifecycle.New(lifecycle.Options{})
	r.Lead("status", func(ctx context.Context) error {
		r.Stop("an upgrade")
		<-ctx.Done()
		return writeStatus(lifecycle.Finishing(ctx))
	})
	fmt.Println("error:", r.Run(context.Background()))
	// Output:
	// final status written, context error: <nil>
	// error: <nil>
}

func ExampleStuckError() {
	unblock := make(chan struct{})
	defer close(unblock)

	r := lifecycle.New(lifecycle.Options{ShutdownTimeout: 10 * time.Millisecond})
	r.Lead("deaf", func(context.Context) error {
		r.Stop("an upgrade")
		<-unblock
		return nil
	})
	if stuck, ok := errors.AsType[*lifecycle.StuckError](r.Run(context.Background())); ok {
		fmt.Println(stuck.Names)
	}
	// Output: [deaf]
}
