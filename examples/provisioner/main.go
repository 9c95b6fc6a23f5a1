// Command provisioner is an operator that acts outside Kubernetes. For each ConfigMap in
// its namespace that has the label example.com/disk, it has a cloud's HTTP API create a
// disk, and then runs a command that formats the disk.
//
// Only one replica does either at a time, also during a handover.
package main

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"net/url"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeinformers "k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/workers"
)

var (
	cloudURL = flag.String("cloud", "http://127.0.0.1:9000", "The `URL` of the cloud's API.")
	format   = flag.String("format", "echo", "The `program` that formats a disk. It gets the disk's name.")
)

func main() {
	opts := stepdown.Options{Name: "provisioner"}
	opts.ParseFlags()
	op, err := stepdown.New(opts)
	if err != nil {
		lifecycle.Exit(err)
	}

	factory := kubeinformers.NewSharedInformerFactoryWithOptions(kubernetes.NewForConfigOrDie(op.Config), 0,
		kubeinformers.WithNamespace(op.Namespace),
		kubeinformers.WithTweakListOptions(func(o *metav1.ListOptions) { o.LabelSelector = "example.com/disk" }))
	p := provisioner{
		disks: factory.Core().V1().ConfigMaps().Informer(),
		// Only the leader can use this client, and it keeps the Lease until each call is answered.
		cloud: &http.Client{Transport: op.GuardHTTP(nil), Timeout: time.Minute},
	}
	op.Cache("informers", informers.Factory(factory))
	op.Lead("provision", p.run)
	op.Main(context.Background())
}

type provisioner struct {
	disks cache.SharedIndexInformer
	cloud *http.Client
}

// run provisions each disk when this replica becomes the leader, and again when it changes.
func (p provisioner) run(ctx context.Context) error {
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[string]())
	add := func(object any) { queue.Add(object.(metav1.Object).GetName()) }
	handler, err := p.disks.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: add, UpdateFunc: func(_, object any) { add(object) }})
	if err != nil {
		return err
	}
	defer p.disks.RemoveEventHandler(handler) //nolint:errcheck // it fails only for another informer's handler
	return workers.Run(ctx, queue, 2, p.provision)
}

// provision can safely be repeated. After a crash, the next leader cannot know how far it got.
func (p provisioner) provision(ctx context.Context, disk string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPut, *cloudURL+"/disks/"+url.PathEscape(disk), nil)
	if err != nil {
		return err
	}
	resp, err := p.cloud.Do(req)
	if err != nil {
		return err
	}
	if resp.Body.Close(); resp.StatusCode != http.StatusOK {
		return fmt.Errorf("creating the disk: the cloud answered %s", resp.Status)
	}

	// The command, and whatever it starts, ends before another replica can begin.
	if output, err := lifecycle.Command(ctx, *format, disk).CombinedOutput(); err != nil {
		return fmt.Errorf("formatting the disk: %w: %q", err, output)
	}
	return nil
}
