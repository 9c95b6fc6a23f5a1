package harness

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
)

// serveWebhook serves reviews of one type over TLS, for the rest of the test.
// answer fills in the response.
func serveWebhook[Review any](s *Scenario, answer func(context.Context, *Review) error) (url *string, caBundle []byte, stop func()) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		var review Review
		// net/http notices that a client has gone only once the body has been read to its end.
		body, err := io.ReadAll(req.Body)
		if err = errors.Join(err, json.Unmarshal(body, &review)); err == nil {
			err = answer(req.Context(), &review)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		_ = json.NewEncoder(w).Encode(review)
	}))
	s.t.Cleanup(server.Close)
	return &server.URL, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), server.Close
}

// AdmitCopies puts an admission webhook in front of the ConfigMaps in Target, and
// waits until it is in force. admit returns nil to allow a create or an update, and
// may take its time: ctx ends if the API server gives up on it. After stop, the
// webhook's port is closed, and the writes fail.
func (s *Scenario) AdmitCopies(admit func(ctx context.Context, op admissionv1.Operation, object *corev1.ConfigMap) *metav1.Status) (stop func()) {
	s.t.Helper()
	const trialName = "webhook-trial"
	var consulted atomic.Bool
	url, caBundle, stop := serveWebhook(s, func(ctx context.Context, review *admissionv1.AdmissionReview) error {
		consulted.Store(true)
		var object corev1.ConfigMap
		if err := json.Unmarshal(review.Request.Object.Raw, &object); err != nil {
			return err
		}
		var refusal *metav1.Status
		if object.Name != trialName {
			refusal = admit(ctx, review.Request.Operation, &object)
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: refusal == nil, Result: refusal}
		return nil
	})

	admin := s.ControlPlane.Client()
	_, err := admin.AdmissionregistrationV1().ValidatingWebhookConfigurations().Create(s.Context(), &registrationv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: s.Target},
		Webhooks: []registrationv1.ValidatingWebhook{{
			Name:         "copies.example.com",
			ClientConfig: registrationv1.WebhookClientConfig{URL: url, CABundle: caBundle},
			Rules: []registrationv1.RuleWithOperations{{
				Operations: []registrationv1.OperationType{registrationv1.Create, registrationv1.Update},
				Rule:       registrationv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"configmaps"}},
			}},
			NamespaceSelector:       metav1.SetAsLabelSelector(map[string]string{corev1.LabelMetadataName: s.Target}),
			SideEffects:             new(registrationv1.SideEffectClassNone),
			TimeoutSeconds:          new(int32(30)),
			AdmissionReviewVersions: []string{"v1"},
		}},
	}, metav1.CreateOptions{})
	s.Must(err)
	s.Eventually(func(ctx context.Context) error {
		trial := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: trialName}}
		_, err := admin.CoreV1().ConfigMaps(s.Target).Create(ctx, trial, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if !consulted.Load() {
			return errors.Join(errors.New("the webhook is not in force"), err)
		}
		return nil
	})
	return stop
}

// ConvertWidgets gives a definition a conversion webhook that changes nothing but
// the version. Call it before Define. After stop, the webhook's port is closed.
func (s *Scenario) ConvertWidgets(crd *apiextensionsv1.CustomResourceDefinition) (stop func()) {
	url, caBundle, stop := serveWebhook(s, func(_ context.Context, review *apiextensionsv1.ConversionReview) error {
		review.Response = &apiextensionsv1.ConversionResponse{UID: review.Request.UID, Result: metav1.Status{Status: metav1.StatusSuccess}}
		for _, raw := range review.Request.Objects {
			object := &unstructured.Unstructured{}
			if err := object.UnmarshalJSON(raw.Raw); err != nil {
				return err
			}
			object.SetAPIVersion(review.Request.DesiredAPIVersion)
			review.Response.ConvertedObjects = append(review.Response.ConvertedObjects, runtime.RawExtension{Object: object})
		}
		return nil
	})
	crd.Spec.Conversion = &apiextensionsv1.CustomResourceConversion{Strategy: apiextensionsv1.WebhookConverter, Webhook: &apiextensionsv1.WebhookConversion{
		ConversionReviewVersions: []string{"v1"},
		ClientConfig:             &apiextensionsv1.WebhookClientConfig{URL: url, CABundle: caBundle},
	}}
	return stop
}
