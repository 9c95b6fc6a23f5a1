// Command kubebuilt is laid out as kubebuilder would, and takes all of its
// settings from the manager's options. It has a controller, an admission webhook
// and a conversion webhook for Widgets.
//
// With --stock it runs on controller-runtime's own manager. Each --with adds
// something that real operators do, in the same code for both managers.
package main

import (
	"context"
	"flag"
	"log/slog"
	"os"
	"slices"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/runtime/schema"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/internal/drill/loopback"
)

func main() {
	var (
		opts        ctrl.Options
		metrics     metricsserver.Options
		hooks       = webhook.Options{Host: "127.0.0.1"}
		kind        = schema.GroupVersionKind{Kind: "Widget"}
		own         stepdown.Options
		convertPath string
		outside     string
		with        []string
		stock       bool
	)
	flag.StringVar(&metrics.BindAddress, "metrics-bind-address", "0", "")
	flag.StringVar(&opts.HealthProbeBindAddress, "health-probe-bind-address", "0", "")
	flag.StringVar(&opts.LeaderElectionID, "leader-elect-resource-name", "", "")
	flag.StringVar(&opts.LeaderElectionNamespace, "leader-elect-resource-namespace", "", "")
	flag.IntVar(&hooks.Port, "webhook-port", 0, "")
	flag.StringVar(&hooks.CertDir, "webhook-cert-path", "", "")
	flag.StringVar(&kind.Group, "group", "", "")
	flag.StringVar(&kind.Version, "api-version", "v1", "")
	flag.StringVar(&convertPath, "convert-path", "/convert", "")
	flag.Func("with", "", func(name string) error { with = append(with, name); return nil })
	flag.StringVar(&outside, "outside", "", "The URL of a service beyond Kubernetes.")
	flag.BoolVar(&opts.LeaderElectionReleaseOnCancel, "release-on-cancel", true, "")
	flag.DurationVar(&own.Lifecycle.Linger, "linger", 0, "")
	flag.BoolVar(&opts.LeaderElection, "leader-elect", true, "")
	flag.BoolVar(&stock, "stock", false, "")
	flag.BoolVar(&own.Lease.WriteBeforeFirstTerm, "write-before-first-term", false, "")
	flag.String("logging-format", "json", "It is always json.")
	flag.Parse()
	ctrl.SetLogger(logr.FromSlogHandler(slog.NewJSONHandler(os.Stderr, nil)))
	opts.Metrics, opts.WebhookServer = metrics, webhook.NewServer(hooks)

	if slices.Contains(with, "read-your-writes") {
		enableReadYourWrites(&opts)
	}

	var (
		mgr ctrl.Manager
		err error
	)
	if stock {
		// The stock manager does not say which port it has bound, and the tests need to know.
		probes, portErr := loopback.FreeAddress()
		check(portErr)
		opts.HealthProbeBindAddress = probes.String()
		ctrl.Log.Info("Listening", "server", "probes", "address", opts.HealthProbeBindAddress)
		mgr, err = ctrl.NewManager(ctrl.GetConfigOrDie(), opts)
	} else {
		mgr, err = ctrlruntime.NewManager(ctrl.GetConfigOrDie(), opts, own)
	}
	check(err)
	for _, name := range with {
		check(features[name](program{mgr, opts.LeaderElectionNamespace, kind, hooks.CertDir, outside}))
	}
	check((&reconciler{kind: kind}).SetupWithManager(mgr))
	setupWebhooksWithManager(mgr, convertPath)
	check(mgr.AddHealthzCheck("healthz", healthz.Ping))
	check(mgr.AddReadyzCheck("readyz", healthz.Ping))
	if adapter, ok := mgr.(ctrlruntime.Manager); ok {
		adapter.Main(context.Background())
	}
	check(mgr.Start(ctrl.SetupSignalHandler()))
}

func check(err error) {
	if err != nil {
		ctrl.Log.Error(err, "Cannot start")
		os.Exit(1)
	}
}
