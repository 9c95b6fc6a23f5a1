// Command controller-runtime does the demo operator's mirror job as a plain
// reconciler, under stepdown and with its flags.
package main

import (
	"context"
	"flag"
	"fmt"
	"runtime/debug"

	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/ctrlruntime"
	"github.com/stepdown/stepdown/internal/mirror"
	"github.com/stepdown/stepdown/lifecycle"
)

func main() {
	opts := stepdown.Options{Name: "demo-operator"}
	if info, ok := debug.ReadBuildInfo(); ok {
		opts.Version = info.Main.Version
	}
	opts.AddFlags(flag.CommandLine)
	drainDelay := flag.Duration("drain-delay", 0, "Step down in slow motion: go on mirroring for this long, heedless of any context.")
	printVersion := flag.Bool("version", false, "Print the version and exit.")
	flag.Parse()
	if *printVersion {
		fmt.Println("controller-runtime", opts.Version)
		return
	}
	check(opts.Complete())

	job := mirror.Job{Namespace: opts.Namespace}
	mgr, err := ctrlruntime.NewManager(opts.Config, ctrl.Options{
		Cache: cache.Options{ByObject: map[client.Object]cache.ByObject{
			&corev1.ConfigMap{}: {Namespaces: map[string]cache.Config{
				job.Namespace:       {LabelSelector: job.Sources()},
				cache.AllNamespaces: {LabelSelector: job.Copies()},
			}},
		}},
	}, opts)
	check(err)

	r := &reconciler{Client: mgr.GetClient(), live: mgr.GetAPIReader(), job: job}
	check(r.SetupWithManager(withDrainDelay(mgr, *drainDelay)))
	mgr.Main(context.Background())
}

func check(err error) {
	if err != nil {
		lifecycle.Exit(err)
	}
}
