package ctrlruntime

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/http/pprof"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/metricsserver"
)

func (t *translation) servers() {
	from, to := t.from.Metrics, &t.to.Metrics
	carry(t, "Metrics.BindAddress", from.BindAddress, &to.MetricsAddress)
	carry(t, "HealthProbeBindAddress", t.from.HealthProbeBindAddress, &to.ProbeAddress)
	to.ProbeAddress = cmp.Or(to.ProbeAddress, addressOff)

	if to.Gatherer == nil {
		to.Gatherer = metrics.Registry
	} else if to.Gatherer != prometheus.Gatherer(metrics.Registry) {
		to.Gatherer = prometheus.Gatherers{metrics.Registry, to.Gatherer}
	}
	if from.SecureServing {
		translateTLS(from, to)
	}

	t.refuse(len(from.HandlerOpts) > 0 || from.ListenConfig.Control != nil,
		"Metrics.HandlerOpts and Metrics.ListenConfig are not supported: remove them, or serve such a handler from a manager.Server")
	t.refuse(from.FilterProvider != nil && t.to.Metrics.Filter != nil, "the manager and stepdown's options each have a metrics filter: set only one of them")
	t.refuse(cmp.Or(t.from.ReadinessEndpointName, "/readyz") != "/readyz" || cmp.Or(t.from.LivenessEndpointName, "/healthz") != "/healthz",
		"the probes are at /readyz and /healthz: remove ReadinessEndpointName and LivenessEndpointName, and point the Pod's probes there")
}

// translateTLS keeps to the stock server, which makes its own certificate if the
// files are missing, and lets anybody in unless it is given a filter.
func translateTLS(from ctrlmetrics.Options, to *metricsserver.Options) {
	if !to.Secure && from.FilterProvider == nil && to.Filter == nil {
		to.Filter = func(handler http.Handler) http.Handler { return handler }
	}
	to.Secure = true

	dir := cmp.Or(from.CertDir, filepath.Join(os.TempDir(), "k8s-metrics-server", "serving-certs"))
	cert, key := filepath.Join(dir, cmp.Or(from.CertName, "tls.crt")), filepath.Join(dir, cmp.Or(from.KeyName, "tls.key"))
	if exists(cert) && exists(key) && (to.CertFile == "" || from.CertDir != "") {
		to.CertFile, to.KeyFile = cert, key
	}

	last := to.TLS
	to.TLS = func(config *tls.Config) {
		for _, change := range from.TLSOpts {
			change(config)
		}
		if last != nil {
			last(config)
		}
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return !errors.Is(err, os.ErrNotExist)
}

// translateFilter makes the filter now, while it can still fail, around a handler
// that is filled in when the server starts.
func translateFilter(from ctrlmetrics.Options, to *stepdown.Options) error {
	if from.FilterProvider == nil || to.Metrics.MetricsAddress == addressOff {
		return nil
	}
	client, err := rest.HTTPClientFor(to.Config)
	if err != nil {
		return fmt.Errorf("making the metrics filter: %w", err)
	}
	filter, err := from.FilterProvider(to.Config, client)
	if err != nil {
		return fmt.Errorf("making the metrics filter: %w", err)
	}
	var pages struct{ http.Handler }
	filtered, err := filter(log.Log.WithName("metrics"), &pages)
	if err != nil {
		return fmt.Errorf("making the metrics filter: %w", err)
	}
	to.Metrics.Filter = func(handler http.Handler) http.Handler {
		pages.Handler = handler
		return filtered
	}
	return nil
}

func serveExtras(op *stepdown.Operator, opts manager.Options) error {
	if address := cmp.Or(opts.PprofBindAddress, addressOff); address != addressOff {
		mux := http.NewServeMux()
		for path, handler := range map[string]http.HandlerFunc{
			"": pprof.Index, "cmdline": pprof.Cmdline, "profile": pprof.Profile, "symbol": pprof.Symbol, "trace": pprof.Trace,
		} {
			mux.Handle("/debug/pprof/"+path, handler)
		}
		op.Serve(namePprof, metricsserver.HTTP(&http.Server{Addr: address, Handler: mux, ReadHeaderTimeout: 30 * time.Second}))
	}
	var errs []error
	for path, handler := range opts.Metrics.ExtraHandlers {
		errs = append(errs, op.Metrics.Handle(path, handler))
	}
	return errors.Join(errs...)
}

// awaitListening gives up after a while, since the check cannot pass where the
// server demands a client certificate. A server that fails says so itself.
func awaitListening(ctx context.Context, server webhook.Server) {
	if check := server.StartedChecker(); check != nil {
		_ = wait.PollUntilContextTimeout(ctx, 10*time.Millisecond, 5*time.Second, true, func(ctx context.Context) (bool, error) {
			return check(new(http.Request).WithContext(ctx)) == nil, nil
		})
	}
}

// hasConversionWebhook reports whether server has the conversion webhook.
func hasConversionWebhook(server webhook.Server) bool {
	mux := server.WebhookMux()
	if mux == nil {
		return false
	}
	_, pattern := mux.Handler(&http.Request{URL: &url.URL{Path: "/convert"}})
	return pattern == "/convert"
}
