// Command kubebuilt is laid out as kubebuilder would, and takes all of its
// settings from the manager's options. It has a controller, an admission webhook
// and a conversion webhook for Widgets.
package main

import (
	"context"
	"flag"
	"log/slog"
	"os"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/runtime/schema"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/ctrlruntime"
)

func main() {
	var (
		opts    = ctrl.Options{LeaderElection: true}
		metrics metricsserver.Options
		hooks   = webhook.Options{Host: "127.0.0.1"}
		kind    = schema.GroupVersionKind{Kind: "Widget"}
	)
	flag.StringVar(&metrics.BindAddress, "metrics-bind-address", "0", "")
	flag.StringVar(&opts.HealthProbeBindAddress, "health-probe-bind-address", "0", "")
	flag.StringVar(&opts.LeaderElectionID, "leader-elect-resource-name", "", "")
	flag.StringVar(&opts.LeaderElectionNamespace, "leader-elect-resource-namespace", "", "")
	flag.IntVar(&hooks.Port, "webhook-port", 0, "")
	flag.StringVar(&hooks.CertDir, "webhook-cert-path", "", "")
	flag.StringVar(&kind.Group, "group", "", "")
	flag.StringVar(&kind.Version, "api-version", "v1", "")
	flag.String("logging-format", "json", "It is always json.")
	flag.Parse()
	ctrl.SetLogger(logr.FromSlogHandler(slog.NewJSONHandler(os.Stderr, nil)))
	opts.Metrics, opts.WebhookServer = metrics, webhook.NewServer(hooks)

	mgr, err := ctrlruntime.NewManager(ctrl.GetConfigOrDie(), opts, stepdown.Options{})
	check(err)
	check((&reconciler{kind: kind}).SetupWithManager(mgr))
	setupWebhooksWithManager(mgr)
	check(mgr.AddHealthzCheck("healthz", healthz.Ping))
	check(mgr.AddReadyzCheck("readyz", healthz.Ping))
	mgr.Main(context.Background())
}

func check(err error) {
	if err != nil {
		ctrl.Log.Error(err, "Cannot start")
		os.Exit(1)
	}
}
