// Command cobra is an operator with a cobra command line. While it leads, it
// records an Event for each ConfigMap in its namespace that changes.
//
// It lives in the test module to keep cobra out of the library's dependencies.
package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	kubeinformers "k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/workers"
)

func main() {
	opts := stepdown.Options{Name: "cobra"}
	cmd := &cobra.Command{
		Use:           "cobra",
		Args:          cobra.NoArgs,
		SilenceErrors: true,
		Run:           func(cmd *cobra.Command, _ []string) { lifecycle.Exit(run(cmd.Context(), opts)) },
	}
	// The program's own flags come first. One that stepdown has too sets both.
	cmd.Flags().StringP("namespace", "n", "", "The namespace to watch.")
	opts.AddPFlags(cmd.Flags())

	if err := cmd.Execute(); err != nil {
		lifecycle.Exit(fmt.Errorf("%w: %w", lifecycle.ErrUsage, err))
	}
}

// run returns only if the operator cannot be set up.
func run(ctx context.Context, opts stepdown.Options) error {
	op, err := stepdown.New(opts)
	if err != nil {
		return err
	}
	client, err := kubernetes.NewForConfig(op.Config)
	if err != nil {
		return err
	}
	recorder, err := op.EventRecorder(scheme.Scheme, "cobra")
	if err != nil {
		return err
	}
	configMaps := kubeinformers.NewSharedInformerFactoryWithOptions(client, 0, kubeinformers.WithNamespace(op.Namespace)).Core().V1().ConfigMaps()
	op.Cache("configmaps", informers.Required(configMaps.Informer()))

	op.Lead("report", func(ctx context.Context) error {
		// A queue with a name appears in the workqueue_ metrics.
		queue := workqueue.NewTypedRateLimitingQueueWithConfig(workqueue.DefaultTypedControllerRateLimiter[string](),
			workqueue.TypedRateLimitingQueueConfig[string]{Name: "report"})
		handler, err := configMaps.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc:    func(object any) { queue.Add(object.(*corev1.ConfigMap).Name) },
			UpdateFunc: func(_, object any) { queue.Add(object.(*corev1.ConfigMap).Name) },
		})
		if err != nil {
			return err
		}
		defer func() { _ = configMaps.Informer().RemoveEventHandler(handler) }()

		return workers.Run(ctx, queue, 2, func(_ context.Context, name string) error {
			if configMap, err := configMaps.Lister().ConfigMaps(op.Namespace).Get(name); err == nil {
				recorder.Eventf(configMap, corev1.EventTypeNormal, "Seen", "Saw version %s", configMap.ResourceVersion)
			}
			return nil
		})
	})
	op.Main(ctx)
	return nil
}
