package main

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/workqueue"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stepdown/stepdown/test/bench/peer"
)

func addController(mgr ctrl.Manager, job peer.Job) error {
	configMaps, err := corev1client.NewForConfigAndClient(mgr.GetConfig(), mgr.GetHTTPClient())
	if err != nil {
		return err
	}
	r := peer.Reconciler{Job: job, Client: configMaps, Cached: func(ctx context.Context, key client.ObjectKey) (*corev1.ConfigMap, error) {
		configMap := &corev1.ConfigMap{}
		return configMap, mgr.GetCache().Get(ctx, key, configMap)
	}}
	affected := func(_ context.Context, changed client.Object) (requests []ctrl.Request) {
		for _, key := range job.Affected(changed) {
			requests = append(requests, ctrl.Request{NamespacedName: key})
		}
		return requests
	}
	return ctrl.NewControllerManagedBy(mgr).
		Named("mirror").
		Watches(&corev1.ConfigMap{}, handler.EnqueueRequestsFromMapFunc(affected)).
		WithOptions(controller.Options{
			MaxConcurrentReconciles: 4,
			RateLimiter:             workqueue.NewTypedItemExponentialFailureRateLimiter[ctrl.Request](10*time.Millisecond, 10*time.Second),
		}).
		Complete(reconcile.Func(func(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
			return ctrl.Result{}, r.Reconcile(ctx, req.NamespacedName)
		}))
}
