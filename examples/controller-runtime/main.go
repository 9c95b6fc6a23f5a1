// Command controller-runtime runs a plain reconciler under stepdown, with
// stepdown's flags. It copies each ConfigMap in its namespace that has the label
// mirror.example.com/source=true into the namespaces that its annotation
// mirror.example.com/to lists. With --leader-elect-rejoin, it survives the loss of
// the Lease.
package main

import (
	"context"
	"flag"
	"fmt"
	"runtime/debug"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // for kubeconfigs that sign in with OIDC
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/lifecycle"
)

func main() {
	opts := stepdown.Options{Name: "demo-operator"}
	if info, ok := debug.ReadBuildInfo(); ok {
		opts.Version = info.Main.Version
	}
	drainDelay := flag.Duration("drain-delay", 0, "Step down in slow motion: keep mirroring for this long, ignoring every context.")
	printVersion := flag.Bool("version", false, "Print the version and exit.")
	opts.ParseFlags()
	if *printVersion {
		fmt.Println("controller-runtime", opts.Version)
		return
	}
	check(opts.Complete())

	mgr, err := ctrlruntime.NewManager(opts.Config, ctrl.Options{
		Cache: cache.Options{ByObject: map[client.Object]cache.ByObject{
			&corev1.ConfigMap{}: {Namespaces: map[string]cache.Config{
				opts.Namespace:      {LabelSelector: labels.Set{sourceLabel: "true"}.AsSelector()},
				cache.AllNamespaces: {LabelSelector: labels.Set{fromKey: opts.Namespace}.AsSelector()},
			}},
		}},
		// Only --drain-delay needs this, because it hides the controller from the adapter.
		LeaderElectionReleaseOnCancel: *drainDelay > 0,
	}, opts)
	check(err)

	r := &reconciler{Client: mgr.GetClient(), live: mgr.GetAPIReader(), namespace: opts.Namespace}
	setup := func(mgr ctrl.Manager) error { return r.SetupWithManager(withDrainDelay(mgr, *drainDelay)) }
	if opts.Lifecycle.Rejoin {
		// A controller starts only once. A group makes a new one for each term.
		check(mgr.Group("controllers", nil, setup))
	} else {
		check(setup(mgr))
	}
	mgr.Main(context.Background())
}

func check(err error) {
	if err != nil {
		lifecycle.Exit(err)
	}
}
