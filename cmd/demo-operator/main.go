// Command demo-operator mirrors ConfigMaps, and shows how an operator is put
// together with stepdown.
//
// A ConfigMap in its namespace with the label mirror.example.com/source=true is
// copied into each namespace in its annotation mirror.example.com/to. The
// ConfigMap <lease name>-status says who leads and how the work is going.
//
// It uses only stepdown's public API. To start an operator of your own, copy this
// folder into your module and replace job.go and mirror.go.
package main

import (
	"context"
	"flag"
	"fmt"

	"k8s.io/client-go/kubernetes"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/conditions"
	"github.com/stepdown/stepdown/informers"
)

func main() {
	opts := stepdown.Options{Name: "demo-operator", Version: buildVersion()}
	opts.AddFlags(flag.CommandLine)
	drainDelay := flag.Duration("drain-delay", 0, "Step down in slow motion: keep mirroring for this long, ignoring every context.")
	printVersion := flag.Bool("version", false, "Print the version and exit.")
	flag.Parse()
	if *printVersion {
		fmt.Println("demo-operator", opts.Version)
		return
	}

	statusName := opts.Name + "-status"
	op, err := stepdown.New(opts)
	check(err, checkUsage(*drainDelay, statusName))
	client, err := kubernetes.NewForConfig(op.Config)
	check(err)

	var tracker conditions.Tracker
	mirror, err := newMirrorLoop(client, op.Namespace, &tracker, *drainDelay)
	check(err)
	status, err := newStatusLoop(client, op.Namespace, statusName, &tracker)
	check(err)

	op.Cache("configmaps", informers.Required(mirror.sources.Informer(), mirror.copies.Informer()))
	op.Cache("own-status", informers.Optional(status.informer))
	op.Init("first-pass", mirror.begin)
	op.Lead("mirror", mirror.run)
	op.Lead("status", status.run)
	op.Main(context.Background())
}
