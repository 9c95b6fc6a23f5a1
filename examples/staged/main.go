// Command staged starts in stages, as OpenShift's cluster-version operator does.
//
// Before the election it reads the key "channel" of the ConfigMap "settings" from
// a cache. Once elected it loads the ConfigMap "payload-<channel>", and starts
// three loops that keep a part of it each in the ConfigMap "staged-status". It
// writes a final status there, and steps down with exit code 0 when the channel
// changes.
package main

import (
	"context"
	"fmt"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeinformers "k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/conditions"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
)

func main() {
	opts := stepdown.Options{Name: "staged"}
	opts.ParseFlags()
	op, err := stepdown.New(opts)
	if err != nil {
		lifecycle.Exit(err)
	}
	client := kubernetes.NewForConfigOrDie(op.Config)
	factory := kubeinformers.NewSharedInformerFactoryWithOptions(client, 0, kubeinformers.WithNamespace(op.Namespace))
	configMaps := factory.Core().V1().ConfigMaps()
	op.Cache("informers", informers.Factory(factory))

	// The channel is fixed by its first reader, which runs after the cache has synced.
	current := channelReader(configMaps.Lister().ConfigMaps(op.Namespace))
	channel := sync.OnceValue(current)
	stopIfChanged := func() {
		if first, now := channel(), current(); now != first {
			op.Stop(fmt.Sprintf("the channel has changed from %q to %q", first, now))
		}
	}
	op.Background("settings", func(ctx context.Context) error {
		return onChange(ctx, configMaps.Informer(), stopIfChanged)
	})

	status := status{client.CoreV1().ConfigMaps(op.Namespace)}
	op.Init("payload", func(ctx context.Context) error {
		if channel() != current() { // The catch-up can find a change before the handler is told of it.
			stopIfChanged()
			return nil
		}
		payload, err := client.CoreV1().ConfigMaps(op.Namespace).Get(ctx, "payload-"+channel(), metav1.GetOptions{})
		if err != nil {
			return fmt.Errorf("loading the payload: %w", err)
		}
		var loops []<-chan struct{}
		for _, part := range []string{"network", "storage", "console"} {
			loops = append(loops, lifecycle.Go(ctx, part, status.keep(part, payload.Data[part])))
		}
		lifecycle.Go(ctx, "final-status", func(ctx context.Context) error {
			for _, collected := range loops {
				<-collected
			}
			return conditions.Retry(lifecycle.Finishing(ctx), status.set("state", "stopped"))
		})
		return conditions.Retry(ctx, status.set("state", "running"))
	})
	op.Main(context.Background())
}
