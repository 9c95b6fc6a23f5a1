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
	"time"

	"k8s.io/client-go/kubernetes"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // for kubeconfigs that sign in with OIDC

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/conditions"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/leaderroute"
	"github.com/stepdown/stepdown/lifecycle"
)

func main() {
	opts := stepdown.Options{Name: "demo-operator", Version: buildVersion()}
	opts.AddFlags(flag.CommandLine)
	drainDelay := flag.Duration("drain-delay", 0, "Step down in slow motion: keep mirroring for this long, ignoring every context.")
	leaderService := flag.String("leader-service", "", "Make the Service of this `name` reach only the leader.")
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
	check(register(op.Runner, client, op.Namespace, statusName, *drainDelay))
	if *leaderService != "" {
		check(leaderroute.Add(op, *leaderService))
	}
	op.Main(context.Background())
}

// register adds the operator's caches and loops to r. The tests call it too, with a fake
// client.
func register(r *lifecycle.Runner, client kubernetes.Interface, namespace, statusName string, drainDelay time.Duration) error {
	var tracker conditions.Tracker
	mirror, err := newMirrorLoop(client, namespace, &tracker, drainDelay)
	if err != nil {
		return err
	}
	status, err := newStatusLoop(client, namespace, statusName, &tracker)
	if err != nil {
		return err
	}

	r.Cache("configmaps", informers.Required(mirror.sources.Informer(), mirror.copies.Informer()))
	r.Cache("own-status", informers.Optional(status.informer))
	r.Init("first-pass", mirror.begin)
	r.Lead("mirror", mirror.run)
	r.Lead("status", status.run)
	return nil
}
