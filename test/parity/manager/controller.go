package main

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stepdown/stepdown/test/bench/peer"
)

func addMirrorController(mgr ctrl.Manager, job peer.Job) error {
	configMaps, err := corev1client.NewForConfigAndClient(mgr.GetConfig(), mgr.GetHTTPClient())
	if err != nil {
		return err
	}
	r := peer.Reconciler{Job: job, Client: configMaps, PatchTimeout: *patchTimeout, Cached: func(ctx context.Context, key client.ObjectKey) (*corev1.ConfigMap, error) {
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
			if *outside != "" && req.Name == "disk" {
				return ctrl.Result{}, callOutside(ctx)
			}
			return ctrl.Result{}, r.Reconcile(ctx, req.NamespacedName)
		}))
}

// addWidgetController adds a controller that only needs its kind to be served.
func addWidgetController(mgr ctrl.Manager, apiVersion string) error {
	widget := &unstructured.Unstructured{}
	widget.SetAPIVersion(apiVersion)
	widget.SetKind("Widget")
	return ctrl.NewControllerManagedBy(mgr).For(widget).Complete(reconcile.Func(func(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
		return ctrl.Result{}, client.IgnoreNotFound(mgr.GetCache().Get(ctx, req.NamespacedName, widget.DeepCopy()))
	}))
}

// callOutside knows nothing of stepdown, as the SDK of a cloud would not.
func callOutside(ctx context.Context) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, *outside+"/disk", nil)
	if err != nil {
		return err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

// addKindControllers logs a line when each of its controllers has reconciled.
func addKindControllers(mgr ctrl.Manager, kinds int) error {
	var started atomic.Int64
	for n := range kinds {
		object := &unstructured.Unstructured{}
		object.SetAPIVersion(fmt.Sprintf("group%d.example.com/v1", n/10))
		object.SetKind(fmt.Sprint("Kind", n))
		reconciled := sync.OnceFunc(func() {
			if started.Add(1) == int64(kinds) {
				klog.Background().Info("Reconciled every kind")
			}
		})
		err := ctrl.NewControllerManagedBy(mgr).For(object).Complete(reconcile.Func(func(context.Context, ctrl.Request) (ctrl.Result, error) {
			reconciled()
			return ctrl.Result{}, nil
		}))
		if err != nil {
			return err
		}
	}
	return nil
}
