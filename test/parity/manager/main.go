// Command manager is one controller-runtime program that runs on the stock
// manager, or with --adapter on stepdown's. It does the mirror job, with a cache
// and a controller that are configured as in examples/controller-runtime.
package main

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/leaderroute"
	"github.com/stepdown/stepdown/test/bench/peer"
)

var (
	adapter      = peer.Flags.Bool("adapter", false, "Run on stepdown's manager.")
	warmUp       = peer.Flags.Bool("warm-up", true, "Set EnableWarmup, and sync the mirror's informer before the election. False leaves both to the manager.")
	release      = peer.Flags.Bool("release-on-cancel", true, "Set LeaderElectionReleaseOnCancel.")
	informers    = peer.Flags.Int("informers", 0, "Also keep this many informers of Secrets, each in a namespace of its own.")
	widgets      = peer.Flags.String("widgets", "", "Also run a controller for the Widgets of this `group/version`.")
	service      = peer.Flags.String("leader-service", "", "Under the adapter, make the Service of this name reach only the leader.")
	patchTimeout = peer.Flags.Duration("patch-timeout", 0, "Update copies by a patch with this timeout.")
	kinds        = peer.Flags.Int("kinds", 0, "Also run a controller for each of this many kinds, from Kind0 in group0.example.com, with ten in a group.")
	outside      = peer.Flags.String("outside", "", "Call this `URL` in each reconcile of the source named disk.")
)

func main() { peer.Main(run) }

func run(opts peer.Options) error {
	job := peer.Job{Namespace: opts.Namespace}
	if *adapter {
		options := managerOptions(opts, job)
		options.Metrics.BindAddress, options.HealthProbeBindAddress = opts.MetricsAddress, opts.ProbeAddress
		mgr, err := ctrlruntime.NewManager(opts.Config, options, stepdown.Options{LogFormat: "json"})
		if err == nil {
			err = setUp(mgr, opts, job)
		}
		if err == nil && *service != "" {
			err = leaderroute.Add(mgr.Operator(), *service)
		}
		if err == nil {
			mgr.Main(context.Background())
		}
		return err
	}

	ctx := ctrl.SetupSignalHandler()
	ctrl.SetLogger(klog.Background())
	mgr, err := ctrl.NewManager(opts.Config, managerOptions(opts, job))
	if err != nil {
		return err
	}
	if err := errors.Join(opts.Serve(metrics.Registry), setUp(mgr, opts, job)); err != nil {
		return err
	}
	return mgr.Start(ctx)
}

func managerOptions(opts peer.Options, job peer.Job) ctrl.Options {
	options := ctrl.Options{
		LeaderElection:                true,
		LeaderElectionID:              opts.Lease,
		LeaderElectionNamespace:       opts.Namespace,
		LeaderElectionReleaseOnCancel: *release,
		LeaseDuration:                 &opts.LeaseDuration,
		RenewDeadline:                 &opts.RenewDeadline,
		RetryPeriod:                   &opts.RetryPeriod,
		GracefulShutdownTimeout:       &opts.ShutdownTimeout,
	}
	options.Metrics.BindAddress = "0"
	if *warmUp {
		options.Controller.EnableWarmup = new(true)
	}
	options.Cache.ByObject = map[client.Object]cache.ByObject{
		&corev1.ConfigMap{}: {Namespaces: map[string]cache.Config{
			job.Namespace:       {LabelSelector: job.Sources()},
			cache.AllNamespaces: {LabelSelector: job.Copies()},
		}},
	}
	if *informers > 0 {
		// A namespace need not exist to be watched.
		namespaces := map[string]cache.Config{}
		for i := range *informers {
			namespaces[fmt.Sprint("tenant-", i)] = cache.Config{}
		}
		options.Cache.ByObject[&corev1.Secret{}] = cache.ByObject{Namespaces: namespaces}
	}
	return options
}

func setUp(mgr ctrl.Manager, opts peer.Options, job peer.Job) error {
	// The stock manager syncs before the election only the informers that exist by then.
	for object, early := range map[client.Object]bool{&corev1.ConfigMap{}: *warmUp, &corev1.Secret{}: *informers > 0} {
		if early {
			if _, err := mgr.GetCache().GetInformer(context.Background(), object); err != nil {
				return err
			}
		}
	}
	if *widgets != "" {
		if err := addWidgetController(mgr, *widgets); err != nil {
			return err
		}
	}
	if err := addKindControllers(mgr, *kinds); err != nil {
		return err
	}
	return addMirrorController(slowManager{mgr, opts}, job)
}
