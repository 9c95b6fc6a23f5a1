// Command customized uses what the library offers only in code, and so the demo
// operator cannot show: a logger, TLS settings, a server and a transport of the
// user's own.
package main

import (
	"context"
	"crypto/tls"
	"flag"
	"io"
	"log/slog"
	"net/http"
	"os"
	"strings"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/metricsserver"
)

func main() {
	opts := stepdown.Options{
		Version: "customized",
		Logger:  logr.FromSlogHandler(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: slog.Level(-6)})).WithValues("through", "slog"),
		Metrics: metricsserver.Options{TLS: func(c *tls.Config) { c.MinVersion = tls.VersionTLS13 }},
	}
	opts.AddFlags(flag.CommandLine)
	hang := flag.Bool("hang", false, "Never return from a request for the Lease, whatever its context says.")
	flag.Parse()
	if err := opts.Complete(); err != nil {
		lifecycle.Exit(err)
	}
	if *hang {
		opts.Config.Wrap(func(next http.RoundTripper) http.RoundTripper { return hangingTransport{next} })
	}

	op, err := stepdown.New(opts)
	if err != nil {
		lifecycle.Exit(err)
	}
	op.Serve("webhook", metricsserver.HTTP(&http.Server{Addr: "127.0.0.1:0", Handler: http.HandlerFunc(echo)}))
	op.Lead("idle", func(stop context.Context) error {
		<-stop.Done()
		return nil
	})
	op.Main(context.Background())
}

func echo(w http.ResponseWriter, r *http.Request) {
	klog.FromContext(r.Context()).Info("Reading a request")
	if body, err := io.ReadAll(r.Body); err == nil {
		_, _ = w.Write(body)
	}
}

// A hangingTransport behaves as a stuck credential plugin does.
type hangingTransport struct{ next http.RoundTripper }

func (t hangingTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if strings.Contains(r.URL.Path, "/leases") {
		select {}
	}
	return t.next.RoundTrip(r)
}
