package peer

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/klog/v2"
)

const off = "0"

// Serve serves metrics and probes for the rest of the process's life. A stock
// manager has servers of its own, but does not say which ports they were given.
func (o Options) Serve(metrics prometheus.Gatherer) error {
	return errors.Join(
		serve("metrics", o.MetricsAddress, promhttp.HandlerFor(metrics, promhttp.HandlerOpts{})),
		serve("probes", o.ProbeAddress, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })),
	)
}

func serve(name, address string, handler http.Handler) error {
	if address == off {
		return nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("serving %s: %w", name, err)
	}
	logger := klog.Background().WithValues("server", name)
	logger.Info("Listening", "address", listener.Addr().String())
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	go func() { logger.Error(server.Serve(listener), "Stopped serving") }()
	return nil
}
