package ctrlruntime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/pprof"
	"os"
	"path/filepath"
	"reflect"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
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
	to.MetricsAddress = cmp.Or(to.MetricsAddress, ctrlmetrics.DefaultBindAddress)
	to.ProbeAddress = cmp.Or(to.ProbeAddress, addressOff)

	if to.Gatherer == nil {
		to.Gatherer = metrics.Registry
	} else if to.Gatherer != prometheus.Gatherer(metrics.Registry) {
		to.Gatherer = prometheus.Gatherers{metrics.Registry, to.Gatherer}
	}
	if from.SecureServing {
		translateTLS(from, to)
	}

	to.ReadyPath, to.LivePath, to.ListenConfig = t.from.ReadinessEndpointName, t.from.LivenessEndpointName, from.ListenConfig
	// HandlerOpts is looked up by name, because controller-runtime v0.24 lacks it.
	if changes := field[[]func(*promhttp.HandlerOpts)](reflect.ValueOf(&from).Elem(), "HandlerOpts"); changes != nil && len(*changes) > 0 {
		to.HandlerOpts = chain(*changes, nil)
	}
	t.refuse(from.FilterProvider != nil && t.to.Metrics.Filter != nil, "the manager and stepdown's options each have a metrics filter: set only one of them")
}

// chain returns a function that makes the manager's changes, and then stepdown's
// own, which may be nil.
func chain[T any](managers []func(*T), own func(*T)) func(*T) {
	return func(value *T) {
		for _, change := range managers {
			change(value)
		}
		if own != nil {
			own(value)
		}
	}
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

	to.TLS = chain(from.TLSOpts, to.TLS)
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
		return err
	}
	filter, err := from.FilterProvider(to.Config, client)
	if err != nil {
		return err
	}
	var pages struct{ http.Handler }
	filtered, err := filter(log.Log.WithName("metrics"), &pages)
	if err != nil {
		return err
	}
	to.Metrics.Filter = func(handler http.Handler) http.Handler {
		pages.Handler = handler
		return filtered
	}
	return nil
}

// tryProbeAddress fails where the stock manager does, which opens this listener as it is made.
func tryProbeAddress(opts manager.Options) error {
	if cmp.Or(opts.HealthProbeBindAddress, addressOff) == addressOff {
		return nil
	}
	listener, err := opts.Metrics.ListenConfig.Listen(context.Background(), "tcp", opts.HealthProbeBindAddress)
	if err != nil {
		return fmt.Errorf("cannot serve the probes: %w", err)
	}
	return listener.Close()
}

func serveExtras(op *stepdown.Operator, opts manager.Options) (err error) {
	if address := cmp.Or(opts.PprofBindAddress, addressOff); address != addressOff {
		mux := http.NewServeMux()
		for path, handler := range map[string]http.HandlerFunc{
			"": pprof.Index, "cmdline": pprof.Cmdline, "profile": pprof.Profile, "symbol": pprof.Symbol, "trace": pprof.Trace,
		} {
			mux.Handle("/debug/pprof/"+path, handler)
		}
		op.Serve(namePprof, metricsserver.HTTP(&http.Server{Addr: address, Handler: mux, ReadHeaderTimeout: 30 * time.Second}))
	}
	for path, handler := range opts.Metrics.ExtraHandlers {
		err = errors.Join(err, op.Metrics.Handle(path, handler))
	}
	return err
}

// asServer runs a server, which may be nil, and reports it ready. For a webhook server
// that is once it listens, because informers may need its conversions. The wait is
// limited, since the check cannot pass where the server demands a client certificate.
func asServer(server manager.Runnable, run func(context.Context) error) func(context.Context, func(error)) error {
	return func(ctx context.Context, report func(error)) error {
		check := healthz.Ping
		if hooks, ok := server.(webhook.Server); ok && hooks.StartedChecker() != nil {
			check = hooks.StartedChecker()
		}
		awaiting, cancel := context.WithCancel(ctx)
		var group sync.WaitGroup
		defer group.Wait()
		defer cancel()
		group.Go(func() {
			_ = wait.PollUntilContextTimeout(awaiting, 10*time.Millisecond, patience, true, func(ctx context.Context) (bool, error) {
				return check(new(http.Request).WithContext(ctx)) == nil, nil
			})
			if awaiting.Err() == nil { // a server that has failed says so itself
				report(nil)
			}
		})
		return run(ctx)
	}
}
