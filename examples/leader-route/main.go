// Command leader-route serves something that only the leader has: a report that it
// builds when it wins. Every replica listens and is ready, but the Service "reports"
// reaches only the leader.
//
// route.yaml has that Service, and the rights that the route needs. policy.yaml narrows
// those rights to the one label.
package main

import (
	"context"
	"flag"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/leaderroute"
	"github.com/stepdown/stepdown/lifecycle"
)

func main() {
	address := flag.String("reports-bind-address", ":9090", "Where to serve the report.")
	opts := stepdown.Options{Name: "leader-route"}
	opts.ParseFlags()
	op, err := stepdown.New(opts)
	if err != nil {
		lifecycle.Exit(err)
	}
	if err := leaderroute.Add(op, "reports"); err != nil {
		lifecycle.Exit(err)
	}

	var report atomic.Pointer[string]
	op.Init("build", func(context.Context) error { // The route opens when this has returned.
		report.Store(new("built at " + time.Now().Format(time.RFC3339)))
		return nil
	})
	op.Serve("reports", serve(*address, func(w http.ResponseWriter, _ *http.Request) {
		if text := report.Load(); text != nil {
			fmt.Fprintln(w, *text)
		} else {
			http.Error(w, "this replica does not lead", http.StatusServiceUnavailable)
		}
	}))
	op.Main(context.Background())
}

// serve returns a server that finishes its requests when it is stopped.
func serve(address string, handler http.HandlerFunc) func(context.Context, func(error)) error {
	return func(ctx context.Context, listening func(error)) error {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return err
		}
		klog.FromContext(ctx).Info("Serving reports", "address", listener.Addr().String())
		listening(nil)
		server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
		lifecycle.Go(ctx, "shutdown", func(ctx context.Context) error {
			<-ctx.Done()
			return server.Shutdown(lifecycle.Finishing(ctx))
		})
		if err := server.Serve(listener); ctx.Err() == nil {
			return err
		}
		return nil
	}
}
