// Command stockmanager does the mirror job under controller-runtime's own manager
// and election, with warm controllers and release on cancel. Its cache and its
// controller are configured as in examples/controller-runtime.
package main

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/stepdown/stepdown/test/bench/peer"
)

func main() { peer.Main(run) }

func run(opts peer.Options) error {
	ctx := ctrl.SetupSignalHandler()
	ctrl.SetLogger(klog.Background())
	if err := opts.Serve(metrics.Registry); err != nil {
		return err
	}

	job := peer.Job{Namespace: opts.Namespace}
	mgr, err := ctrl.NewManager(opts.Config, ctrl.Options{
		LeaderElection:                true,
		LeaderElectionID:              opts.Lease,
		LeaderElectionNamespace:       opts.Namespace,
		LeaderElectionReleaseOnCancel: true,
		LeaseDuration:                 &opts.LeaseDuration,
		RenewDeadline:                 &opts.RenewDeadline,
		RetryPeriod:                   &opts.RetryPeriod,
		GracefulShutdownTimeout:       &opts.ShutdownTimeout,
		Controller:                    config.Controller{EnableWarmup: new(true)},
		Metrics:                       metricsserver.Options{BindAddress: "0"},
		Cache: cache.Options{ByObject: map[client.Object]cache.ByObject{
			&corev1.ConfigMap{}: {Namespaces: map[string]cache.Config{
				job.Namespace:       {LabelSelector: job.Sources()},
				cache.AllNamespaces: {LabelSelector: job.Copies()},
			}},
		}},
	})
	if err != nil {
		return err
	}
	// The manager syncs before the election only those informers that exist by then.
	if _, err := mgr.GetCache().GetInformer(ctx, &corev1.ConfigMap{}); err != nil {
		return err
	}
	if err := addController(slowManager{mgr, opts}, job); err != nil {
		return err
	}
	return mgr.Start(ctx)
}
