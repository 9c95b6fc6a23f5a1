package main

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"

	"github.com/stepdown/stepdown/internal/mirror"
)

// A reconciler is asked about one copy at a time. It knows nothing of stepdown.
type reconciler struct {
	client.Client
	live client.Reader
	job  mirror.Job
}

func (r *reconciler) SetupWithManager(mgr ctrl.Manager) error {
	affected := func(_ context.Context, changed client.Object) (requests []ctrl.Request) {
		for _, key := range r.job.Affected(changed) {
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
		Complete(r)
}

func (r *reconciler) Reconcile(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
	err := r.sync(ctx, req.NamespacedName)
	if ctx.Err() != nil || apierrors.IsConflict(err) {
		// The next leader will see to it, or the cache will tell of the change.
		return ctrl.Result{}, nil
	}
	return ctrl.Result{}, err
}

func (r *reconciler) sync(ctx context.Context, key client.ObjectKey) error {
	source, err := get(ctx, r, client.ObjectKey{Namespace: r.job.Namespace, Name: key.Name})
	if err != nil {
		return err
	}
	wanted, err := r.job.Wants(source, key)
	if err != nil {
		return err
	} else if !wanted {
		source = nil
	}
	existing, err := get(ctx, r, key)
	if wanted && existing == nil && err == nil { // but the cache holds only what is labelled as a copy
		existing, err = get(ctx, r.live, key)
	}
	if err != nil {
		return err
	}

	switch action, object, err := r.job.Plan(key, source, existing); action {
	case mirror.Create:
		return r.Create(ctx, object)
	case mirror.Update:
		return r.Update(ctx, object)
	case mirror.Delete:
		return client.IgnoreNotFound(r.Delete(ctx, object, client.Preconditions{UID: &object.UID, ResourceVersion: &object.ResourceVersion}))
	default:
		return err
	}
}

// get returns nil for a ConfigMap that does not exist.
func get(ctx context.Context, from client.Reader, key client.ObjectKey) (*corev1.ConfigMap, error) {
	configMap := &corev1.ConfigMap{}
	if err := from.Get(ctx, key, configMap); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return configMap, nil
}
