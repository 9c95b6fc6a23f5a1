package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
)

const (
	sourceLabel  = "mirror.example.com/source"
	toAnnotation = "mirror.example.com/to"
	// fromKey marks a copy with its source's namespace.
	fromKey = "mirror.example.com/from"
)

// A reconciler keeps one copy at a time equal to its source. It knows nothing
// of stepdown.
type reconciler struct {
	client.Client
	live client.Reader
	// namespace holds the sources.
	namespace string
}

func (r *reconciler) SetupWithManager(mgr ctrl.Manager) error {
	return ctrl.NewControllerManagedBy(mgr).
		Named("mirror").
		Watches(&corev1.ConfigMap{}, handler.EnqueueRequestsFromMapFunc(r.affected)).
		WithOptions(controller.Options{
			MaxConcurrentReconciles: 4,
			RateLimiter:             workqueue.NewTypedItemExponentialFailureRateLimiter[ctrl.Request](10*time.Millisecond, 10*time.Second),
		}).
		Complete(r)
}

func (r *reconciler) Reconcile(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
	err := r.sync(ctx, req)
	if ctx.Err() != nil || apierrors.IsConflict(err) {
		// The next leader will do the work, or an event will queue the key again.
		return ctrl.Result{}, nil
	}
	return ctrl.Result{}, err
}

// affected returns the copies to reconcile after a change to a source or a copy.
func (r *reconciler) affected(_ context.Context, changed client.Object) (copies []ctrl.Request) {
	targets := []string{changed.GetNamespace()}
	if changed.GetNamespace() == r.namespace {
		targets = strings.Fields(strings.ReplaceAll(changed.GetAnnotations()[toAnnotation], ",", " "))
	}
	for _, target := range targets {
		if target != r.namespace {
			copies = append(copies, ctrl.Request{NamespacedName: client.ObjectKey{Namespace: target, Name: changed.GetName()}})
		}
	}
	return copies
}

func (r *reconciler) sync(ctx context.Context, req ctrl.Request) error {
	source, sourceErr := get(ctx, r, client.ObjectKey{Namespace: r.namespace, Name: req.Name})
	existing, existingErr := get(ctx, r, req.NamespacedName)
	err := errors.Join(sourceErr, existingErr)
	wanted := source != nil && slices.Contains(r.affected(ctx, source), req)
	if err == nil && wanted && existing == nil {
		// The cache holds only labelled copies, so ask the server.
		existing, err = get(ctx, r.live, req.NamespacedName)
	}

	switch {
	case err != nil || !wanted && existing == nil:
		return err
	case !wanted:
		return client.IgnoreNotFound(r.Delete(ctx, existing, client.Preconditions{UID: &existing.UID, ResourceVersion: &existing.ResourceVersion}))
	case existing == nil:
		from := map[string]string{fromKey: r.namespace}
		meta := metav1.ObjectMeta{Namespace: req.Namespace, Name: req.Name, Labels: from, Annotations: from}
		return r.Create(ctx, &corev1.ConfigMap{ObjectMeta: meta, Data: source.Data, BinaryData: source.BinaryData})
	case existing.Labels[fromKey] != r.namespace:
		return fmt.Errorf("%s is not a copy: remove it, or take its namespace out of %s", req, toAnnotation)
	case maps.Equal(existing.Data, source.Data) && maps.EqualFunc(existing.BinaryData, source.BinaryData, bytes.Equal):
		return nil
	}
	existing.Data, existing.BinaryData = source.Data, source.BinaryData
	return r.Update(ctx, existing)
}

// get returns nil for a ConfigMap that does not exist.
func get(ctx context.Context, from client.Reader, key client.ObjectKey) (*corev1.ConfigMap, error) {
	configMap := &corev1.ConfigMap{}
	if err := from.Get(ctx, key, configMap); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return configMap, nil
}
