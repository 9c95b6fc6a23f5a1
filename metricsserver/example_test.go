package metricsserver_test

import (
	"context"
	"fmt"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/metricsserver"
)

func Example() {
	runner := lifecycle.New(lifecycle.Options{})
	server, err := metricsserver.New(runner, metricsserver.Options{MetricsAddress: "127.0.0.1:0", ProbeAddress: "127.0.0.1:0"})
	if err != nil {
		lifecycle.Exit(err)
	}
	rollouts := prometheus.NewCounter(prometheus.CounterOpts{Name: "rollouts_total", Help: "Rollouts begun."})
	if err := server.Register(rollouts); err != nil {
		lifecycle.Exit(err)
	}
	runner.Serve("metrics", server.Run)

	runner.Lead("rollout", func(ctx context.Context) error {
		rollouts.Inc()
		runner.Stop("the example is over")
		<-ctx.Done()
		metrics := runner.Status().Goroutines[0]
		fmt.Println("during the drain,", metrics.Name, "is", metrics.State)
		return nil
	})
	fmt.Println(runner.Run(context.Background()))
	// Output:
	// during the drain, metrics is running
	// <nil>
}

func ExampleHTTP() {
	webhook := &http.Server{Addr: "127.0.0.1:0", Handler: http.NotFoundHandler()}

	runner := lifecycle.New(lifecycle.Options{})
	runner.Serve("webhook", metricsserver.HTTP(webhook))
	runner.Init("check", func(context.Context) error {
		server := runner.Status().Goroutines[1]
		fmt.Println("before any write,", server.Name, "is", server.State)
		runner.Stop("the example is over")
		return nil
	})
	fmt.Println(runner.Run(context.Background()))
	// Output:
	// before any write, webhook is running
	// <nil>
}
