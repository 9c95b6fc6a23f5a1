package main

import (
	"context"
	"encoding/json"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/events"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

// A reconciler paints each Widget, and records an Event about it.
type reconciler struct {
	client.Client
	events events.EventRecorder
	kind   schema.GroupVersionKind
}

func (r *reconciler) blank() *unstructured.Unstructured {
	widget := &unstructured.Unstructured{}
	widget.SetGroupVersionKind(r.kind)
	return widget
}

func (r *reconciler) SetupWithManager(mgr ctrl.Manager) error {
	r.Client, r.events = mgr.GetClient(), mgr.GetEventRecorder("painter")
	return ctrl.NewControllerManagedBy(mgr).For(r.blank()).Complete(r)
}

func (r *reconciler) Reconcile(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
	widget := r.blank()
	if err := r.Get(ctx, req.NamespacedName, widget); err != nil || widget.GetAnnotations()["colour"] != "" {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	widget.SetAnnotations(map[string]string{"colour": "green"})
	r.events.Eventf(widget, nil, corev1.EventTypeNormal, "Painting", "Paint", "It is to be green")
	return ctrl.Result{}, r.Update(ctx, widget)
}

func setupWebhooksWithManager(mgr ctrl.Manager, convertPath string) {
	mgr.GetWebhookServer().Register(convertPath, http.HandlerFunc(convert))
	mgr.GetWebhookServer().Register("/validate", &admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, req admission.Request) admission.Response {
		return admission.ValidationResponse(req.Name != "ugly", "judged by its name")
	})})
}

// convert changes nothing but the version.
func convert(w http.ResponseWriter, req *http.Request) {
	var review apiextensionsv1.ConversionReview
	if err := json.NewDecoder(req.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	review.Response = &apiextensionsv1.ConversionResponse{UID: review.Request.UID}
	review.Response.Result.Status = "Success"
	for _, raw := range review.Request.Objects {
		widget := &unstructured.Unstructured{}
		if err := widget.UnmarshalJSON(raw.Raw); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		widget.SetAPIVersion(review.Request.DesiredAPIVersion)
		review.Response.ConvertedObjects = append(review.Response.ConvertedObjects, runtime.RawExtension{Object: widget})
	}
	_ = json.NewEncoder(w).Encode(review)
}
